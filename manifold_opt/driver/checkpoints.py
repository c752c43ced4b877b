"""`checkpoint=` and `resume=`: saving the state of a run, and continuing from it.

solve.py opens a checkpoint as it prepares a call, loads it into the run that it has begun, and
gives the host's loop a `saver` and a `CheckpointWriter`.
"""

import contextlib
import dataclasses
import functools
import math
import operator
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler import Run, Snapshot
from ..helpers.diagnostics import Diagnostic, warn_of_doubt, warn_user
from ..helpers.precision import relative_noise
from ..helpers.trees import Tree, map_leaves, select
from ..manifolds import Manifold
from ..manifolds.internal import conform_point, example_point
from ..manifolds.real_view import RealView, joined, split
from ..method import Method
from ..method.curvature import Curvature
from ..method.outer_loop import Outcome, Progress, judged_anew, outputs_of, without_own_tests
from ..method.settings import Fixed
from ..method.training import with_all_slots
from ..method.underflow import Underflow, is_lost
from ..problem import Needs
from ..staging.plan import Plan
from . import checkpoint_format as files
from .call import Call
from .checkpoint_format import Checkpoint, named
from .options import Request
from .report import STATUS
from .result import History, Result, Status
from .run import Observer

# Relative. Back ends, devices and numbers of ranks differ in their roundoff.
_SAME_ORIGIN = {torch.float64: 1e-9, torch.float32: 1e-4}

_ADDED_LATER = (
    "progress.scale.",
    "progress.state.units.",
    "progress.state.last.",
    "progress.state.minor_steps.",
    "progress.state.least_curvature.",
)

_LEAST_SECONDS = 1.0  # between two writes, by default
_WRITING_SHARE = 0.02  # of a solve's time, at most, by default


def saver(call: Call, run: Run, history: History) -> Callable[[], Checkpoint]:
    """Most results are never resumed, so this only copies, and leaves the naming for later."""
    start, buffers = call.instance.inputs.start, call.request.buffers
    parts = {"start": start.clone() if type(start) is Tensor else map_leaves(torch.clone, start)}
    if Needs.NOISE in call.task.needs:
        parts["random"] = random_state(call.instance.like.device)
    parts |= call.position()
    if buffers:
        parts["buffers"] = [buffer.detach().clone() for buffer in buffers]
    parts["restriction"] = call.instance.inputs.restriction
    parts["seed"] = call.instance.limits.seed
    return functools.partial(
        checkpoint_from, facts_of(call.request), run.snapshot(), history, parts
    )


def facts_of(request: Request) -> Tree:
    """Not the request itself, since a result must not keep the user's data alive."""
    options = request.options
    return request.solver, request.manifold, request.method, options.batch_size, options.is_batch


def _description(facts: Tree) -> dict[str, str]:
    solver, M, method, batch_size, is_batch = facts
    choices = {n: x for n, x in named("", method).items() if isinstance(x, (str, bool, Fixed))}
    return {
        "solver": solver,
        "manifold": repr(M),
        "form": "a batch" if is_batch else "a single solve",
        "batch_size": str(batch_size),
    } | {f"option {name[1:]}": str(choice) for name, choice in choices.items()}


def _settings(method: Method) -> str:
    return ", ".join(f"{name[1:]}={value}" for name, value in named("", method).items())


def checkpoint_from(
    facts: Tree, snapshot: Snapshot, history: History, parts: dict[str, Tree]
) -> Checkpoint:
    trees = parts | {"progress": snapshot.state, "history": history._rows}
    tensors = {n: x for root, tree in trees.items() for n, x in named(root, tree).items()}
    description = _description(facts) | {"settings": _settings(facts[2])}
    return Checkpoint(description, {name: torch.as_tensor(x) for name, x in tensors.items()})


class CheckpointWriter(Observer):
    def __init__(
        self, path: str | os.PathLike[str], interval: float | None, now: Callable[[], Result]
    ) -> None:
        """Writes at once: a path that cannot be written is an error now, and not after hours."""
        self._path, self._interval, self._now = files.as_path(path), interval, now
        self._due, self._has_warned = -math.inf, False
        now()  # which refuses a bad start, before it can replace a good checkpoint
        files.require_replaceable(self._path)
        try:
            self._write()
        except OSError as error:
            cause = f"The checkpoint cannot be written ({error.strerror}). Pass another path"
            raise OSError(error.errno, cause, str(self._path)) from None

    def seconds_left(self) -> float:
        return self._due - time.perf_counter()

    def pause(self) -> None:
        if self.seconds_left() <= 0:
            self._update("the solve will try again")

    def finish(self) -> None:
        self._has_warned = False
        self._update("pass the result as resume=")

    def _update(self, remedy: str) -> None:
        try:
            self._write()
        except OSError as error:
            if not self._has_warned:
                warn_user(
                    f"The checkpoint {self._path} cannot be written ({error.strerror}), so it is "
                    f"out of date. Make room or mend its folder, and {remedy}.",
                    RuntimeWarning,
                )
            self._has_warned = True

    def _write(self) -> None:
        began = time.perf_counter()
        try:
            with contextlib.suppress(FileExistsError):  # the write tells better what is wrong
                self._path.parent.mkdir(parents=True)
            files.write(self._path, _checkpoint_of(self._now()))
        finally:
            now = time.perf_counter()
            default = max(_LEAST_SECONDS, (now - began) / _WRITING_SHARE)
            self._due = now + (default if self._interval is None else self._interval)


def _checkpoint_of(result: Result) -> Checkpoint:
    if result._saved is None:
        raise ValueError(
            "This result holds no state to resume. If it is one instance, resume the whole batch. "
            "Or pass its point as x0."
        )
    return result._saved()


def opened(request: Request) -> Checkpoint | None:
    """What `resume=` names, if anything."""
    options = request.options
    if options.resume is None:
        return None
    if isinstance(options.resume, Result):
        saved = _checkpoint_of(options.resume)
    else:
        path = files.as_path(options.resume)
        is_own = options.checkpoint is not None and path == files.as_path(options.checkpoint)
        if is_own and not path.exists():
            return None
        saved = files.read(path)
    saved.require_described_by(_description(facts_of(request)))
    if options.group is None:
        return saved
    return saved._replace(tensors=map_leaves(Tensor.cpu, saved.tensors))  # for the other ranks


def saved_start(manifold: Manifold, saved: Checkpoint, device: torch.device | str | None) -> Tree:
    M = manifold.complex if isinstance(manifold, RealView) else manifold
    start = saved.read("start", split(conform_point(M, example_point(M), "x0")))
    return joined(map_leaves(lambda leaf: leaf.to(device=device), start))


class Before(NamedTuple):
    """What is found before the run begins."""

    random: dict[str, Tensor]  # the generators' states, which tell whether the cost draws from them
    at_last_point: Tensor | None  # the cost and the gradient's norm, if they can be compared
    noise: float  # in those


def before_resuming(call: Call, plan: Plan, saved: Checkpoint) -> Before:
    task, like = call.task, call.instance.like
    _require_same_restriction(saved, call.instance.inputs.restriction)
    states, values = random_state(like.device), None
    if task.check and call.options.data is None and not call.request.buffers:
        values = _at_last_point(call, plan, saved)
        set_random_state(states, like.device)
    # The plan knows the magnitude of only one instance, and of one rank's share.
    magnitude = 1 if task.is_batch or task.share else min(plan.magnitude or 1, 1)
    return Before(states, values, relative_noise(like.dtype) * magnitude)


def _require_same_restriction(saved: Checkpoint, restriction: Tree) -> None:
    """A state holds gradients and past steps of only those parts that were free."""
    then, now = saved.entries("restriction"), Checkpoint({}, named("r", restriction)).entries("r")
    if then.keys() != now.keys() or not all(torch.equal(then[n].cpu(), now[n].cpu()) for n in now):
        raise ValueError(
            f"{saved.source} is from a solve with other fixed= or bounds=. Resume with the same "
            "ones. To change them, pass the result's point as x0, and leave out resume=."
        )


def _at_last_point(call: Call, plan: Plan, saved: Checkpoint) -> Tensor | None:
    """Two problems may agree at the start, as all ridge regressions do at 0."""
    inputs = call.instance.inputs
    point = saved.read_as("progress.state.iterate.point", inputs.start)
    point = map_leaves(Tensor.contiguous, point)
    if call.task.share and call.options.batch_size:  # which may exceed one rank's share alone
        return None
    if call.task.minibatches:
        return _on_last_minibatch(call, plan, saved, point)
    there = call.instance._replace(inputs=inputs._replace(start=point))
    try:  # by the program itself, which has every instance and every rank
        first = dataclasses.replace(call, instance=there).first_state(plan).iterate
    except ValueError:  # roundoff has carried the point off the manifold
        return None
    return torch.stack([first.cost, first.gradient_norm], -1)


def _on_last_minibatch(call: Call, plan: Plan, saved: Checkpoint, point: Tree) -> Tensor | None:
    """Only of the first instance, and only if its last step was taken."""
    indices = saved.tensors["progress.state.batch.indices"].to(call.instance.like.device)
    if not saved.tensors["progress.state.is_accepted"].flatten()[0]:
        return None
    if call.task.is_batch:
        point, indices = map_leaves(operator.itemgetter(0), (point, indices))
    live = call.task.oracle(call.at(0), plan.faults).on_batch(indices)
    with plan.undoing_writes:
        return live.cost(point).detach()[None]


def resume(call: Call, saved: Checkpoint, run: Run, before: Before) -> Tensor:
    """Put the saved state into a run that has only begun, and give the log so far."""
    task, device, buffers = call.task, call.instance.like.device, call.request.buffers
    first_rows = run.advance(0)
    fresh: Progress = run.snapshot().state
    if not task.may_underflow and is_lost(fresh).any():
        raise Underflow
    progress = _with_scale(_progress(call, saved, fresh), fresh)
    now = random_state(device)
    has_drawn = not all(torch.equal(before.random[name], now[name]) for name in now)
    is_random = has_drawn or call.options.data is not None
    if task.check and not (is_random or buffers):
        _require_same_values(call, saved, progress, fresh.origin, before)
    values = saved.read_as("buffers", list(buffers))
    if saved.description.get("settings", settings := _settings(task.method)) != settings:
        progress = without_own_tests(progress, task.needs)
    progress = judged_anew(progress, call.instance.limits, task.needs)
    _warn_if_over(call, progress)
    run.load(progress, progress.outcome == 0)
    for buffer, value in zip(buffers, values, strict=True):
        buffer.data.copy_(value)
    call.seek(saved)
    if is_random and (states := saved.entries("random")):
        set_random_state(states, device)
    return _history(saved.tensors["history"].to(device), first_rows, progress)


def _progress(call: Call, saved: Checkpoint, fresh: Progress) -> Progress:
    # Earlier releases kept none of these, which are measured at the first start.
    added = {n: x for n, x in named("progress", fresh).items() if n.startswith(_ADDED_LATER)}
    if Needs.CURVATURE in call.task.needs:  # the first solve may not have looked for saddles
        unknown = Curvature.unknown(fresh.state.iterate)
        added |= named("progress.state.curvature", unknown)
    saved = saved._replace(tensors=added | saved.tensors)
    if training := call.task.training:
        saved = saved._replace(tensors=with_all_slots(saved.tensors, training))
    if call.options.group is None or not call.task.minibatches:
        return saved.read_as("progress", fresh)
    # The first rank has saved its place in its own share of the data.
    seed, steps = torch.tensor(call.instance.limits.seed), saved.tensors["progress.iterations"]
    batch = named("progress.state.batch", call.task.minibatches.at_step(seed, steps))
    return saved._replace(tensors=saved.tensors | batch).read_as("progress", fresh)


def _with_scale(progress: Progress, fresh: Progress) -> Progress:
    """A solve that a loose tolerance has ended at its start never measured the cost's scale."""
    state: Any = progress.state
    own = progress.scale, state.evaluations
    scale, evaluations = select(
        progress.iterations == 0, (fresh.scale, fresh.state.evaluations), own
    )
    return progress._replace(state=state._replace(evaluations=evaluations), scale=scale)


def _require_same_values(
    call: Call, saved: Checkpoint, progress: Progress, origin: Tensor, before: Before
) -> None:
    """Functions and data cannot be stored, but another problem has other values."""
    first, last = (row.reshape(-1, 3)[:, :2] for row in (progress.origin, progress.log_row))

    def require(place: str, then: Tensor, now: Tensor) -> None:
        sizes = torch.cat([first[: len(then)], then], 1).nan_to_num(0, 0, 0).abs()
        allowed = _SAME_ORIGIN[now.dtype] * sizes.amax(1, keepdim=True) + before.noise
        is_same = ((then - now).abs() <= allowed) | (then == now)
        if len(differences := (~(is_same | (then.isnan() & now.isnan()))).nonzero()):
            row, column = differences[0].tolist()
            value = ("cost", "gradient norm")[column] + f" of instance {row}" * (len(first) > 1)
            raise saved.another_problem(
                f"at its {place} the {value} was {then[row, column]:.12g}, and is now "
                f"{now[row, column]:.12g} (check=False goes on regardless)"
            )

    require("start", first, origin.reshape(-1, 3)[:, :2])
    if Needs.CONSTRAINTS in call.task.needs:  # in a group, only the first rank's count
        call.processes.from_first(lambda: _require_same_constraints(call, saved, progress))
    if before.at_last_point is not None:
        now = torch.atleast_2d(before.at_last_point)
        if call.task.needs & (Needs.CONSTRAINTS | Needs.NONSMOOTH):  # the norm rests on multipliers
            now = now[:, :1]
        require("last point", last[: len(now), : now.shape[1]], now)


def _warn_if_over(call: Call, progress: Progress) -> None:
    """A solve that has converged says so itself, but any other was resumed to go further."""
    statuses = {STATUS[Outcome(value)] for value in progress.outcome.unique().tolist()}
    if Status.RUNNING in statuses or statuses == {Status.CONVERGED}:
        return
    steps = int(progress.iterations.max())
    cause = f"The resumed solve takes no step, since it had ended after {steps:,} iterations."
    remedy = "Change what the result's message names, or pass its point as x0 to start afresh."
    if Status.MAX_ITERATIONS in statuses:
        remedy = "max_iterations, epochs and stop count from the first start, so raise the limit."
    warn_of_doubt(doubt := Diagnostic("nothing_to_resume", cause, remedy))
    call.note([doubt])


def _require_same_constraints(call: Call, saved: Checkpoint, progress: Progress) -> None:
    """Or else the saved state could pass for converged, at a point that violates them."""
    outputs = outputs_of(progress, call.task.needs)
    point, then = outputs.point, outputs.constraints["violation"]
    index = int((then.isfinite() & outputs.cost.isfinite()).int().argmax())
    if then.ndim:  # one instance stands for its batch
        point, then = map_leaves(operator.itemgetter(index), (point, then))
    live = call.task.oracle(instance := call.at(index))
    now = live.violation(point)
    size = torch.cat([*live.values(instance.inputs.start), then.new_ones(1)]).abs().max()
    if (then - now).abs() > _SAME_ORIGIN[now.dtype] * size:
        raise saved.another_problem(
            f"at its last point the constraints' violation was {then:.6g}, and is now {now:.6g} "
            "(check=False goes on regardless)"
        )


def _history(rows: Tensor, like: Tensor, progress: Progress) -> Tensor:
    """With NaN for the steps of a batch that kept none."""
    if len(rows) and rows.shape[1:] == like.shape[1:]:
        return rows
    return like.new_full((int(progress.iterations.max()) + 1, *like.shape[1:]), torch.nan)


def random_state(device: torch.device, own: torch.Generator | None = None) -> dict[str, Tensor]:
    """Of the generators that a cost or a DataLoader draws from."""
    states = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
    return states if own is None else states | {"own": own.get_state()}


def set_random_state(
    states: dict[str, Tensor], device: torch.device, own: torch.Generator | None = None
) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)
    if own is not None and "own" in states:
        own.set_state(states["own"])
