"""What `explain()` reports."""

from dataclasses import dataclass, field

from .build import Build

_HOW_OFTEN = ("once per solve", "on each step", "on each inner step")


@dataclass(frozen=True)
class TorchCall:
    """An op that the solve leaves to torch."""

    op: str
    shape: tuple[int, ...] | None
    """Of its first result."""
    when: str
    """'once per solve', 'on each step' or 'on each inner step'."""
    line: str | None
    """The user's line that it, or the op whose derivative it is, comes from."""

    def __str__(self) -> str:
        shape = "" if self.shape is None else f" {self.shape}"
        return f"{self.op}{shape}, {self.when}{f', from {self.line}' if self.line else ''}"


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """How a compiled solve runs. Print it for a summary."""

    backend: str
    hessian: str
    """Where Hessian products come from."""
    kernels: int
    """Distinct generated kernels."""
    memory: int
    """Bytes that the back end holds for one solve, besides what torch allocates."""
    callbacks: tuple[TorchCall, ...]
    """Every op that goes back to torch. On `replay` all do; `eager` records none."""
    notes: tuple[str, ...]
    """The cause of each `SlowPathWarning`."""
    source: str | None = field(repr=False)
    """The generated code."""

    def __str__(self) -> str:
        lines = [f"back end: {self.backend}", f"Hessian: {self.hessian}"]
        if self.backend == "native":
            lines += [f"kernels: {self.kernels}", f"memory: {self.memory:,} bytes"]
        if self.backend != "eager":
            lines.append(f"calls into torch: {len(self.callbacks) or 'none'}")
        if self.backend == "native":
            lines += [f"  {call}" for call in self.callbacks]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def explain(build: Build) -> Explanation:
    summary = build.executable.summary()
    callbacks = []
    for node, loop_depth in summary.torch_calls:
        line = None if node.site is None else build.lines[node.site]
        shape = node.outputs[0].shape if node.outputs else None
        when = _HOW_OFTEN[min(loop_depth, len(_HOW_OFTEN) - 1)]
        callbacks.append(TorchCall(node.name, shape, when, str(line) if line else None))
    return Explanation(
        backend=build.executable.name,
        hessian=build.hessian.value,
        kernels=summary.kernels,
        memory=summary.workspace_bytes,
        callbacks=tuple(callbacks),
        notes=tuple(build.notes),
        source=summary.source,
    )
