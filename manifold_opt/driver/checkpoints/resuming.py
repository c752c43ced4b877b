"""Saving a run's state, and going on from it."""

import functools
import operator
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch import Tensor

from ...compiler import Run, Snapshot
from ...helpers.precision import relative_noise
from ...helpers.trees import Tree, leaves, map_leaves
from ...manifolds import Manifold
from ...manifolds.real_view import RealView, joined, split
from ...problem import Needs
from ..calls.call import Call, live_oracle
from ..history import History
from ..method import Method
from ..minibatches.stream import Place
from ..options import Options
from ..outer_loop import Progress, judged_anew, outputs_of
from ..result import Result
from ..running.ranks import Ranks
from ..safety.concessions import Concessions
from ..saved import Saved, named
from ..settings import Fixed
from ..task import Task
from . import files
from .random_state import random_state, set_random_state

# Relative. Back ends, devices and numbers of ranks differ in their roundoff.
_SAME_ORIGIN = {torch.float64: 1e-9, torch.float32: 1e-4}


def saver(task: Task, call: Call, run: Run, history: History) -> Callable[[], Saved]:
    """Most results are never resumed, so this only copies, and leaves the naming for later."""
    start = call.whole.inputs.start
    parts = {"start": start.clone() if type(start) is Tensor else map_leaves(torch.clone, start)}
    if Needs.NOISE in task.needs:
        parts["random"] = random_state(call.like.device)
    if call.stream:
        parts["epoch"], parts["position"] = call.stream.place_after_step
    if task.buffers:
        parts["buffers"] = [buffer.detach().clone() for buffer in task.buffers]
    parts["seed"] = call.limits.seed
    return functools.partial(_saved, _facts(task), run.snapshot(), history, parts)


def _facts(task: Task) -> Tree:
    """Not the task itself, since a result must not keep the user's data alive."""
    return task.solver, task.manifold, task.method, task.options.batch_size, task.options.is_batch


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


def _saved(facts: Tree, snapshot: Snapshot, history: History, parts: dict[str, Tree]) -> Saved:
    trees = parts | {"progress": snapshot.state, "history": history._rows}
    tensors = {n: x for root, tree in trees.items() for n, x in named(root, tree).items()}
    description = _description(facts) | {"settings": _settings(facts[2])}
    return Saved(description, {name: torch.as_tensor(x) for name, x in tensors.items()})


def saved_for(task: Task, options: Options, x0: Tree | None) -> Saved | None:
    """What `resume=` names. In a group only the first rank needs to have it."""
    if options.group is None:
        return _opened(task, options)

    def on_cpu() -> Saved | None:
        saved = _opened(task, options)
        return saved and saved._replace(tensors=map_leaves(Tensor.cpu, saved.tensors))

    # The start is not made yet, since it may be the saved one.
    devices = [leaf.device for leaf in leaves(x0) if isinstance(leaf, Tensor)]
    device = devices[0] if devices else torch.device(options.device or torch.get_default_device())
    return Ranks(options.group, device).from_first(on_cpu)


def _opened(task: Task, options: Options) -> Saved | None:
    if options.resume is None:
        return None
    if isinstance(options.resume, Result):
        if options.resume._saved is None:
            raise ValueError(
                "This result holds no state to resume. If it is one instance, resume the whole "
                "batch. Or pass its point as x0."
            )
        saved = options.resume._saved()
    else:
        path = files.as_path(options.resume)
        is_own = options.checkpoint is not None and path == files.as_path(options.checkpoint)
        if is_own and not path.exists():
            return None
        saved = files.read(path)
    saved.require_described_by(_description(_facts(task)))
    return saved


def saved_start(manifold: Manifold, saved: Saved, device: torch.device | str | None) -> Tree:
    M = manifold.complex if isinstance(manifold, RealView) else manifold
    start = saved.read("start", split(M._conform(M._example, "x0")))
    return joined(map_leaves(lambda leaf: leaf.to(device=device), start))


def resume(task: Task, call: Call, run: Run, has_drawn: Callable[[], bool]) -> Tensor:
    """Put the saved state into a run that has only begun, and give the log so far.

    `has_drawn` tells whether beginning it has drawn random numbers.
    """
    saved, device = call.saved, call.like.device
    assert saved is not None
    first_rows = run.advance(0)
    fresh: Progress = run.snapshot().state
    progress = _progress(task, call, saved, fresh)
    is_random = has_drawn() or call.stream is not None
    if call.options.check and not (is_random or task.buffers):
        _require_same_origin(saved, progress.origin, fresh.origin)
        if Needs.CONSTRAINTS in task.needs:
            check = functools.partial(_require_same_constraints, task, call, saved, progress)
            if call.options.group is None:
                check()
            else:  # only the first rank's count
                Ranks(call.options.group, device).from_first(check)
    buffers = saved.read_as("buffers", list(task.buffers))
    if saved.description.get("settings", settings := _settings(task.method)) != settings:
        progress = _without_verdicts(progress)
    progress = judged_anew(progress, call.limits, task.needs)
    run.load(progress, progress.outcome == 0)
    for buffer, value in zip(task.buffers, buffers, strict=True):
        buffer.data.copy_(value)
    if call.stream:
        call.stream.seek(Place(saved.entries("epoch"), _position(call.options, saved)))
    if is_random and (states := saved.entries("random")):
        set_random_state(states, device)
    return _history(saved.tensors["history"].to(device), first_rows, progress)


def _progress(task: Task, call: Call, saved: Saved, fresh: Progress) -> Progress:
    if call.options.group is None or not task.minibatches:
        return saved.read_as("progress", fresh)
    # The first rank has saved its place in its own share of the data.
    seed, steps = torch.tensor(call.limits.seed), saved.tensors["progress.iterations"]
    batch = named("progress.state.batch", task.minibatches.at_step(seed, steps))
    return saved._replace(tensors=saved.tensors | batch).read_as("progress", fresh)


def _without_verdicts(progress: Progress) -> Progress:
    """A method's own tests were made with its old tolerances, and only a step makes them anew."""
    state: Any = progress.state
    names = {"is_solved", "may_converge"}.intersection(state._fields)
    undecided = {name: torch.zeros_like(getattr(state, name)) for name in names}
    return progress._replace(state=state._replace(**undecided))


def _position(options: Options, saved: Saved) -> int:
    """In a group the first rank has saved its own, and the others' epochs may differ in length."""
    if options.group is not None and options.group.rank() and isinstance(options.data, Sized):
        return int(saved.tensors["progress.iterations"]) % len(options.data) + 1
    return int(saved.read("position", None))


def _require_same_origin(saved: Saved, then: Tensor, now: Tensor) -> None:
    """Functions and data cannot be stored, but another problem has other values at the start."""
    then, now = then.reshape(-1, 3)[:, :2], now.reshape(-1, 3)[:, :2]
    size = then.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    allowed = _SAME_ORIGIN[now.dtype] * size + relative_noise(now.dtype)
    is_same = ((then - now).abs() <= allowed) | (then == now)
    if len(differences := (~(is_same | (then.isnan() & now.isnan()))).nonzero()):
        instance, column = differences[0].tolist()
        value = ("cost", "gradient norm")[column] + f" of instance {instance}" * (len(now) > 1)
        raise saved.another_problem(
            f"at its start the {value} was {then[instance, column]:.12g}, and is now "
            f"{now[instance, column]:.12g} (check=False goes on regardless)"
        )


def _require_same_constraints(task: Task, call: Call, saved: Saved, progress: Progress) -> None:
    """Or else the saved state could pass for converged, at a point that violates them."""
    outputs = outputs_of(progress)
    point, then = outputs.point, outputs.report["violation"]
    if call.many:
        index = int((then.isfinite() & outputs.cost.isfinite()).int().argmax())
        call = call.at_instance(index)
        point, then = map_leaves(operator.itemgetter(index), (point, then))
    live = live_oracle(task, call, Concessions())
    h, g = live.values(point)
    now = torch.cat([h.abs(), g, then.new_zeros(1)]).max()
    size = torch.cat([*live.values(call.inputs.start), then.new_ones(1)]).abs().max()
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
