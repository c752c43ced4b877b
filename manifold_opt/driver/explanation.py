"""What `explain()` reports: a plan goes in, and an `Explanation` in the user's terms comes out."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..compiler import PYTHON, SPARSE_REFUSAL, SPARSE_SOLVER, audit, plan_for_cuda
from ..helpers.diagnostics import Diagnostic, at, text_of
from ..staging.plan import Plan

# The first has blockers of its own, and a GPU takes conjugate gradients in place of the others.
_NEVER_ON_A_GPU = PYTHON, SPARSE_SOLVER, SPARSE_REFUSAL
_HOW_OFTEN = ("once per solve", "on each step", "on each inner step")


@dataclass(frozen=True)
class Blocker:
    """An op that would make a GPU wait for the host on each step."""

    op: str
    """Its name."""
    reason: str
    """Why it needs the host."""
    rewrite: str
    """What to write in its place."""
    line: str | None
    """The user's line that it, or the op whose derivative it is, comes from."""

    def __str__(self) -> str:
        return f"{self.op}{at(self.line)} {self.reason}. {self.rewrite}"


@dataclass(frozen=True)
class TorchCall:
    """An op that the solve leaves to torch."""

    op: str
    """Its name."""
    shape: tuple[int, ...] | None
    """Of its first result."""
    when: str
    """'once per solve', 'on each step', 'on each inner step' or 'on failure'."""
    line: str | None
    """The user's line that it, or the op whose derivative it is, comes from."""

    def __str__(self) -> str:
        shape = "" if self.shape is None else f" {self.shape}"
        return f"{self.op}{shape}, {self.when}{f', from {self.line}' if self.line else ''}"


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """How a compiled solve runs. Print it for a summary."""

    backend: str
    """The back end that runs it."""
    hessian: str
    """Where Hessian products come from."""
    kernels: int
    """Distinct generated kernels, or blocks that inductor has fused."""
    memory: int
    """Bytes that the back end holds for one solve, besides what torch allocates."""
    callbacks: tuple[TorchCall, ...]
    """Every op that goes back to torch. On `replay` all do; `eager` records none."""
    blockers: tuple[Blocker, ...]
    """Every op that would keep the solve from staying on a GPU. Finding them needs none."""
    notes: tuple[str, ...]
    """The cause of each `SlowPathWarning`."""
    source: str | None = field(repr=False)
    """The generated code: C, or one CUDA C text with every kernel."""
    launches: int | None = None
    """On a GPU: the kernels, library calls and copies in one trip of the innermost loop that holds
    the Hessian product, or else the cost. It is 0 if that loop lies within one kernel."""
    reason: str | None = None
    """On a GPU: why this back end was chosen."""
    linear_solver: str | None = None
    """For `levenberg_marquardt`: "dense", "sparse" or "iterative"."""

    @property
    def device_resident(self) -> bool:
        """Whether nothing in the problem needs the host between one step and the next."""
        return not self.blockers

    def __str__(self) -> str:
        lines = [f"back end: {self.backend}", f"Hessian: {self.hessian}"]
        if self.linear_solver:
            lines.append(f"linear solver: {self.linear_solver}")
        if self.reason:
            lines.insert(1, f"reason: {self.reason}")
        if self.backend not in ("eager", "replay"):
            lines += [f"kernels: {self.kernels}", f"memory: {self.memory:,} bytes"]
            if self.launches is not None:
                lines.append(f"launches in the innermost loop: {self.launches}")
            lines.append(f"calls into torch: {len(self.callbacks) or 'none'}")
            lines += [f"  {call}" for call in self.callbacks]
        lines.append(f"can stay on a GPU: {'yes' if self.device_resident else 'no'}")
        lines += [f"  {blocker}" for blocker in self.blockers]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def explain(
    plan: Plan, of_runs: Iterable[Diagnostic], *, for_cuda: bool = False, is_batch: bool = False
) -> Explanation:
    """With `for_cuda`, of the plan that 'auto' would choose for the same program on a GPU."""
    backend, summary = plan.executable.name, plan.executable.summary()
    if for_cuda and plan.compiled is not None:
        backend, summary = plan_for_cuda(plan.compiled.program, plan.instances, is_batch=is_batch)
    callbacks = []
    for node, loop_depth in summary.torch_calls:
        shape = node.outputs[0].shape if node.outputs else None
        is_failure = node.op == "check" or node.name == SPARSE_REFUSAL
        when = "on failure" if is_failure else _HOW_OFTEN[min(loop_depth, 2)]
        line = None if node.site is None else text_of(plan.lines[node.site])
        callbacks.append(TorchCall(node.name, shape, when, line))
    notes = [each.message for each in (*plan.diagnostics, *of_runs) if each.is_slow_path]
    blockers = [Blocker("Python", each.reason, each.remedy, each.line) for each in plan.in_python]
    if plan.compiled is not None:
        known = summary.blockers
        found = audit(plan.compiled.program).values() if known is None else known
        ops = [each.located(plan.lines) for each in found if each.subject not in _NEVER_ON_A_GPU]
        blockers += [Blocker(each.subject, each.reason, each.remedy, each.line) for each in ops]
    elif not blockers:
        remedy = "See the note." if notes else "Leave backend at 'auto'."
        blockers = [Blocker("Python", "drives each step", remedy, None)]
    return Explanation(
        backend=backend,
        hessian=plan.hessian.value,
        kernels=summary.kernels,
        memory=summary.workspace_bytes,
        callbacks=tuple(callbacks),
        blockers=tuple(dict.fromkeys(blockers)),
        notes=tuple(dict.fromkeys(notes)),
        source=summary.source,
        launches=summary.launches,
        reason=summary.reason,
        linear_solver=plan.linear_solver,
    )
