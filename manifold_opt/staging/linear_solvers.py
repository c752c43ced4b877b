"""Chooses the linear solver of a method that asks for a sparse one.

stage.py passes the recording of the residuals, and gets the task that it is to compile. The driver
calls `retreat` if a run then shows that the sparse solver does not suit its data.
"""

import contextlib
from dataclasses import replace
from typing import Any

from ..compiler import NotSparse, Tape, ToolchainError, TooMuchFill
from ..helpers.diagnostics import Diagnostic
from ..helpers.trees import leaves
from ..problem import Needs
from ..problem.functions import PUSH, VALUES
from ..problem.recorded import Recording, example_values
from ..problem.sparsity import Analysis, Sparsity, blocks_of
from .task import Instance, Task

_THREADS = 8  # that share a batch, typically. The true number would make results depend on it.


def choose_linear_solver(
    task: Task, instance: Instance, recording: Recording, taped: list[str], runs_python: bool
) -> tuple[Task, Sparsity | None]:
    """Also gives what the program needs to analyse a pattern, if the residuals have a tape."""
    if Needs.SPARSITY not in task.needs:
        return task, None
    try:
        with recording.recorder.undoing_writes:
            if task.linear_solver == "sparse" and _is_serial(task, instance):
                try:
                    return task, _sparsity(task, instance, recording, taped, runs_python)
                except TooMuchFill as why:
                    task = retreat(task, why)
            elif task.linear_solver == "sparse":
                task = as_on_a_gpu(task, instance, recording)
            if Needs.SPARSITY not in task.needs:
                return task, None
            return task, _sparsity(task, instance, recording, taped, runs_python)
    except ToolchainError as error:
        cause = NotSparse(f"it needs a C compiler ({str(error).rstrip('.')})")
    except NotSparse as why:
        cause = why
    return _without_sparsity(task, cause, _size_of(task, instance, recording)), None


def _sparsity(
    task: Task, instance: Instance, recording: Recording, taped: list[str], runs_python: bool
) -> Sparsity | None:
    """Raises `NotSparse` unless the pattern of this instance suits the task's linear solver."""
    method: Any = task.method
    if task.share:
        raise NotSparse("it takes no group=")
    blocks, recorder = blocks_of(task.manifold, start := instance.inputs.start), recording.recorder

    def accepted(analysis: Analysis) -> None:
        if not method.requires_sparsity and 2 * analysis.colours.max() >= task.manifold.dim:
            raise NotSparse("their Jacobian is dense")
        if task.linear_solver == "sparse":
            analysis.require_little_fill(takes_any=method.requires_sparsity)

    def checked(sparsity: Sparsity) -> Sparsity:
        accepted(sparsity.analysis(sparsity.dependence.indices_in(recorder)))
        return sparsity._replace(takes_any_fill=method.requires_sparsity)

    if PUSH in taped and task.linear_solver == "sparse":
        try:
            return checked(Sparsity.of_push(recording.tapes[PUSH], recorder, blocks))
        except TooMuchFill:
            raise
        except NotSparse:  # the ops of the values may be better known than those of derivatives
            pass
    if VALUES in taped and isinstance(tape := recording.tapes[VALUES].tape, Tape):
        return checked(Sparsity.of_values(tape, recorder, blocks))
    live = task.oracle(instance)
    if runs_python and live.vector_function.sparse_jacobian(start) is None:
        raise NotSparse("they run in Python, and have no sparse jacobian=")
    accepted(live.sparsity.analysis(start))
    return None


def _is_serial(task: Task, instance: Instance) -> bool:
    """Whether one instance runs at a time, on the CPU, as the sparse factorisation needs."""
    takes_turns = not task.is_batch or task.backend in ("auto", "native", "eager")
    return instance.like.is_cpu and takes_turns


def as_on_a_gpu(task: Task, instance: Instance, recording: Recording | None = None) -> Task:
    method: Any = task.method
    return replace(task, method=method.by_blocks(_size_of(task, instance, recording)))


def _size_of(task: Task, instance: Instance, recording: Recording | None) -> tuple[int, int, int]:
    """The entries of x, the residuals, and the instances that are solved at one time.

    Without a recording they are those on a GPU.
    """
    start, count = instance.inputs.start, task.instances
    if recording and _is_serial(task, instance):
        count = min(count, _THREADS)
    if task.share and task.share.residuals:
        rows = sum(task.share.residuals)
    else:
        with recording.recorder.undoing_writes if recording else contextlib.nullcontext():
            tapes = recording.tapes if recording else {}
            rows = len(example_values(tapes, task.oracle(instance), start)[0])
    return sum(leaf.numel() for leaf in leaves(start)), rows, count


def retreat(task: Task, why: NotSparse) -> Task:
    """A dense factorisation would fail where the sparse one has."""
    method: Any = task.method
    if isinstance(why, TooMuchFill):
        return replace(task, method=method.by_blocks(), is_provisional=True)
    return replace(_without_sparsity(task, why, None), is_provisional=True)


def doubts_about(why: NotSparse) -> list[Diagnostic]:
    if isinstance(why, TooMuchFill):  # then conjugate gradients are the better solver
        return []
    cause = f"The sparse solver gave up ({why}), so the solve began again by conjugate gradients."
    remedy = "If that is slow, bring the weights of the residuals closer together."
    return [Diagnostic("sparse_solver_failed", cause, remedy)]


def _without_sparsity(task: Task, why: NotSparse, size: tuple[int, int, int] | None) -> Task:
    method: Any = task.method
    if method.requires_sparsity:
        raise ValueError(
            f"The sparse solver cannot take these residuals: {why}. Pass linear_solver='auto'."
        ) from None
    return replace(task, method=method.without_sparsity(size))
