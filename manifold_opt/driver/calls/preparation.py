"""From what a user passes to a `Call`."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...helpers.trees import Tree, leaves, map_leaves
from ...manifolds.real_view import joined, real_view
from ...problem import Needs
from ...problem.conversions import as_solvers_call
from ...problem.shared import Share
from ..batches.axes import BatchedArgs
from ..checkpoints.resuming import saved_for, saved_start
from ..limits import Limits
from ..minibatches.stream import Stream
from ..options import Options
from ..outer_loop import Inputs
from ..running.ranks import Ranks
from ..safety.concessions import Concessions
from ..settings import pack
from ..task import Task
from .arguments import Arguments
from .call import Call, Many, first_minibatch, live_oracle
from .starting_point import finite_instances, is_numpy, starting_point, starting_points

_MAX_CANDIDATES = 1000  # for the instance of a batch that is recorded and checked


def first_call(task: Task, x0: Tree | None) -> tuple[Task, Call]:
    """Also gives the task with all that only a start can tell."""
    M, call = task.manifold, new_call(task, x0, task.options)
    takes_numpy = call.gives_numpy and (task.functions.has_derivative or _needs_arrays(task, call))
    if (functions := as_solvers_call(task.functions, M, takes_numpy)) is not task.functions:
        task = dataclasses.replace(
            task, manifold=real_view(M), functions=functions, takes_numpy=takes_numpy
        )
    if task.options.group is not None:
        ranks = Ranks(task.options.group, call.like.device)
        task = dataclasses.replace(task, share=_share(task, call, ranks))
    return task, at_sound_instance(task, call)


def new_call(
    task: Task,
    x0: Tree | None,
    options: Options,
    first: Call | None = None,
    new_args: Sequence[Any] = (),
    given: Tree = (),
) -> Call:
    """`first` is the call that a solve was compiled for. `given` is as in `Inputs`."""
    if new_args and (options.is_batch or options.data is not None):
        options = dataclasses.replace(options, args=new_args)
    M, gives_numpy, like = task.manifold, is_numpy(x0), first.like if first else None
    saved = saved_for(task, options, x0 if like is None else like)
    if saved and x0 is None:
        x0 = saved_start(M, saved, options.device if like is None else like.device)
    args = BatchedArgs.of(options) if options.is_batch else None
    if args:
        start = starting_points(M, x0, options, like, args.sizes)
    else:
        start = starting_point(M, x0, options, like)
    if saved:
        start = saved.read_as("start", start)
    if first and options is first.options and not (task.is_random or options.group):
        limits, settings = first.limits, first.inputs.settings
    else:
        like = leaves(start)[0]
        limits = Limits.of(task, options, like.dtype)
        if saved:
            limits = limits._replace(seed=int(saved.tensors["seed"]))
        if options.group is not None:
            ranks = Ranks(options.group, like.device)
            start, limits = _as_on_first_rank(task, start, limits, ranks)
        settings = pack((limits, task.method), like)
    inputs, stream = Inputs(start, settings, (), given), None
    if options.data is not None:
        stream = Stream(options.data, options.args, leaves(start)[0].device)
    values = args.values if args else new_args or options.args
    arguments = stream.next() if stream else Arguments(values)
    call = Call(inputs, arguments, options, limits, gives_numpy, stream, None, saved)
    if not args:
        return call
    many = Many(len(leaves(start)[0]), inputs, arguments, args._replace(values=arguments.values))
    return call._replace(many=many).at_instance(0)


def at_sound_instance(task: Task, call: Call) -> Call:
    """One that has failed would hide faults from the safety nets, or stop the recording."""
    if call.many is None:
        return call
    finite = finite_instances(call.many.inputs.start).nonzero()[:, 0]
    # Spread out, since failures may come in long stretches.
    candidates = finite[:: 1 + len(finite) // _MAX_CANDIDATES].tolist()
    for index in candidates:
        instance = call.at_instance(index)
        live = live_oracle(task, instance, Concessions())
        if (batch := first_minibatch(task, instance)) is not None:
            live = live.on_batch(batch)
        with contextlib.suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            if live.cost(instance.inputs.start).isfinite():
                return instance
    return call.at_instance(candidates[0]) if candidates else call


def _needs_arrays(task: Task, call: Call) -> bool:
    """With no use for autodiff, a cost may as well be written for NumPy."""
    if Needs.GRADIENT in task.needs:
        return False
    start = map_leaves(torch.clone, joined(call.inputs.start))
    try:
        task.functions.cost(start, *call.arguments.values)
    except (TypeError, AttributeError):
        return True
    return False


def _as_on_first_rank(task: Task, start: Tree, limits: Limits, ranks: Ranks) -> tuple[Tree, Limits]:
    like = leaves(start)[0]
    facts = {"solver": task.solver, "manifold": repr(task.manifold), "dtype": like.dtype}
    ranks.require_same(facts | {"stop": limits.stop})
    start, limits = ranks.from_first(lambda: (map_leaves(Tensor.cpu, start), limits))
    return map_leaves(lambda leaf: leaf.to(like.device), start), limits


def _share(task: Task, call: Call, ranks: Ranks) -> Share:
    rank = ranks.rank
    if not task.needs & (Needs.RESIDUALS | Needs.CONSTRAINTS):
        return Share(rank == 0)
    counts = list(map(len, live_oracle(task, call, Concessions()).values(call.inputs.start)))
    if Needs.CONSTRAINTS in task.needs:
        ranks.require_same({"number of equalities and inequalities": counts})
        return Share(rank == 0)
    counts = ranks.gathered(counts[0])
    return Share(rank == 0, (sum(counts[:rank]), counts[rank], sum(counts[rank + 1 :])))
