"""`batch=`: many instances of one problem in one solve.

solve.py makes a `BatchCall` in place of a `Call`. It has one instance staged as any single problem
is, and then spreads that plan over all instances. If each needs Python, they run one by one.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..compiler import Captures, Copied, Instances, Run
from ..helpers.diagnostics import Diagnostic
from ..helpers.stacks import repeated
from ..helpers.trees import Tree, as_tensor, leaves, map_leaves
from ..manifolds import Manifold
from ..manifolds.internal import conform_point, example_point
from ..manifolds.real_view import RealView
from ..method.outer_loop import Limits, Outcome, Outputs, Progress, outputs_of
from ..problem.bound import bound_to
from ..problem.functions import Arguments
from ..problem.live import Forgiving
from ..staging import cache
from ..staging.plan import Plan
from ..staging.task import Faults, Instance, require_on_manifold
from .call import Call, starting_point
from .options import Options
from .report import GO_ON, STATUS, Verdict, message
from .result import History, Result, Status, tally

_MAX_CANDIDATES = 1000  # for the instance that is recorded and verified


@dataclass(eq=False, kw_only=True)
class BatchCall(Call):
    """All of `instance` but its settings has a leading axis."""

    is_batched: tuple[bool, ...]  # for each entry of `args`
    _example: Instance | None = None

    @property
    def args(self) -> "BatchedArgs":
        return BatchedArgs(self.instance.arguments.values, self.is_batched)

    @property
    def size(self) -> int:
        return len(self.instance.like)

    def at(self, index: int) -> Instance:
        whole = self.instance.inputs
        stacks = whole.start, whole.given, whole.restriction
        start, given, restriction = map_leaves(lambda leaf: leaf[index].clone(), stacks)
        inputs = whole._replace(start=start, given=given, restriction=restriction)
        return Instance(inputs, Arguments(self.args.at(index)), self.instance.limits)

    @property
    def example(self) -> Instance:
        # Not a cached_property, whose lock in Python 3.11 all threads would wait for.
        self._example = self._example or self._finite_instance()
        return self._example

    def _finite_instance(self) -> Instance:
        """One that has failed would hide faults from verification, or stop the recording."""
        finite = _finite_instances(self.instance.inputs.start).nonzero()[:, 0]
        # Spread out, since failures may come in long stretches.
        candidates = finite[:: 1 + len(finite) // _MAX_CANDIDATES].tolist()
        for instance in map(self.at, candidates):
            with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
                if self.task.first_oracle(instance).cost(instance.inputs.start).isfinite():
                    return instance
        return self.at(candidates[0] if candidates else 0)

    @property
    def keeps_rows(self) -> bool:
        return self.options.keep_history or self.options.is_displayed

    def take_args(self, args: Sequence[Any]) -> None:
        super().take_args(args)
        self.is_batched, self._example = (*self.is_batched[: len(args) - 1], False), None

    def stage(self, faults: Faults, *, may_skip: bool) -> Plan:
        return self.spread(super().stage(faults, may_skip=may_skip))

    def spread(self, plan: Plan) -> Plan:
        """The plan of the whole batch, unless only a loop over the instances will do."""
        if plan.runs_python:  # whose slow path has been reported
            return plan
        assert plan.compiled is not None and plan.captures is not None
        compiled, (whole, arguments, _) = plan.compiled, self.instance
        inputs = [*leaves(whole), *plan.captures.inputs(arguments.tensors)]
        own = set(map(id, leaves([whole.start, whole.given, whole.restriction, self.args.own])))
        instances = Instances(
            self.size, tuple(id(tensor) in own for tensor in inputs), self.keeps_rows
        )
        held = compiled.held_bytes
        outcome = self._obstacle(plan.captures) or compiled.for_batch(instances, inputs)
        if isinstance(outcome, Diagnostic):
            plan = replace(plan, found=(*plan.found, outcome))
        else:
            plan = replace(plan, executable=outcome, instances=instances, found=plan.diagnostics)
        if compiled.held_bytes != held:
            cache.weigh_again(compiled)
        self.warner.warn(plan.diagnostics)
        return plan

    def _obstacle(self, captures: Captures) -> Diagnostic | None:
        own, tensors = set(map(id, self.args.own)), enumerate(self.instance.arguments.tensors)
        if not all(isinstance(x, Tensor) and x.layout is torch.strided for x in self.args.own):
            cause = "A batched entry of args is sparse, or is a NumPy array."
        elif any(index in captures.consulted and id(x) in own for index, x in tensors):
            cause = (
                "Python reads values that differ between instances, as an if or a boolean index "
                "does, and torch.distributions without validate_args=False."
            )
        else:
            return None
        remedy = "Keep each instance's data in dense tensors, and its values in torch."
        consequence = "the instances are solved one after another"
        return Diagnostic("batch_in_sequence", cause, remedy, consequence)

    def start(self, plan: Plan) -> Run:
        return plan.start(self.instance) if plan.instances else _OneByOne(self, plan)

    def kept(self, rows: Tensor) -> Tensor:
        return rows if self.options.keep_history else rows.new_empty(len(rows), 0, 3)

    def displayed(self, rows: Tensor) -> Tensor:
        """The median cost, and the largest gradient norm and step."""
        largest = rows[..., 1:].nan_to_num(-1, math.inf).amax(1)
        largest = largest.where(largest >= 0, math.nan)
        return torch.cat([rows[..., :1].nanmedian(1).values, largest], 1)

    def history(self, rows: list[Tensor], iterations: Tensor) -> History:
        if self.checkpoint is None:
            return History(rows)
        return History(rows, (self.checkpoint.tensors["progress.iterations"], iterations))

    def verdict(self, outputs: Outputs, on_host: Outcome | Tensor) -> Verdict:
        outcomes = torch.where(outputs.outcome == 0, on_host, outputs.outcome)
        # A NaN may be an earlier failure, but a finite start that is off is a mistake.
        if (is_off := outcomes == Outcome.OFF_MANIFOLD).any():
            is_off &= _finite_instances(self.instance.inputs.start)
            for index in is_off.nonzero()[:1, 0].tolist():
                start, name = self.at(index).inputs.start, f"Instance {index} of x0"
                require_on_manifold(self.task.manifold, start, name, is_off=True)
        status = outcomes.new_tensor([STATUS[outcome] for outcome in Outcome])[outcomes]
        # A result is pickled with these, so they hold nothing of the user's.
        numbers = outputs._replace(point=(), outcome=outcomes)
        limiting = Options(epochs=self.options.epochs, max_time=self.options.max_time)
        message_of = functools.partial(_message_at, numbers, self.instance.limits, limiting)
        return status, summary(status, message_of), message_of

    def suspect(self, result: Result) -> tuple[Instance, Result]:
        """One that has stalled, or else a finite one."""
        doubt = 2 * (result.status == Status.STALLED) + (result.status != Status.NONFINITE)
        index = int(doubt.argmax())
        return self.at(index), result.instance(index)


def _message_at(outputs: Outputs, limits: Limits, options: Options, index: int) -> str:
    own = map_leaves(operator.itemgetter(index), outputs)
    return message(Outcome(int(own.outcome)), own, limits, options, has_components=False)


def _message_of(outputs: Outputs, limits: Limits, options: Options, index: int) -> str:
    """Pickles of the first release name this, and keep the words that they were written with."""
    text = _message_at(outputs, limits, options, index)
    return text.replace(GO_ON, ", or go on with resume=result.")


def summary(statuses: Tensor, message_of: Callable[[int], str]) -> str:
    """With the message of the first instance of each kind that has not converged."""
    counts = tally(statuses)
    sentences = [f"{counts.pop(Status.CONVERGED, 0)} of {len(statuses)} instances converged."]
    for status in counts:
        index = int((statuses == status).nonzero()[0])
        sentences.append(f"Instance {index}: {message_of(index)}")
    return "\n".join(sentences)


class BatchedArgs(NamedTuple):
    """Which entries of `args` differ between the instances."""

    values: tuple[Any, ...]  # with the instances along the first axis
    is_batched: tuple[bool, ...]

    @classmethod
    def of(cls, args: Sequence[Any], axes: bool | Sequence[int | None]) -> "BatchedArgs":
        if not isinstance(axes, (tuple, list)):  # a number or a name has no axis to give
            axes = [0 if _arrays(arg) or isinstance(arg, (list, tuple)) else None for arg in args]
        if len(axes) != len(args):
            raise ValueError(
                f"batch must give an axis or None for each of the {len(args)} entries of args, "
                f"but is {axes}. It says nothing of x0."
            )
        values = map(_with_axis_first, args, axes, range(len(args)))
        return cls(tuple(values), tuple(axis is not None for axis in axes))

    def starts(self, M: Manifold, x0: Tree | None, options: Options, like: Tensor | None) -> Tree:
        """One for each instance, from a stack of points, a single one, or none."""
        sizes = {
            array.shape[0]: f"args[{position}]"
            for position, (value, is_batched) in enumerate(zip(*self, strict=True))
            for array in _arrays(value) * is_batched
        }
        if x0 is not None:
            if (size := leading_axis(M, x0)) is None:
                shared = starting_point(M, x0, options, like)
                return map_leaves(Tensor.contiguous, repeated(shared, _batch_size(sizes)))
            sizes[size] = "x0"
        return starting_point(M, x0, options, like, (_batch_size(sizes),))

    @property
    def own(self) -> list[Any]:
        """The tensors and arrays that have an axis for the instances."""
        return _arrays(list(itertools.compress(self.values, self.is_batched)))

    def with_own(self, own: Iterable[Any]) -> tuple[Any, ...]:
        """The values, with these in the places of `own`."""
        remaining = iter(own)

        def replaced(leaf: Any) -> Any:
            return next(remaining) if isinstance(leaf, (Tensor, numpy.ndarray)) else leaf

        pairs = zip(*self, strict=True)
        return tuple(map_leaves(replaced, value) if is_own else value for value, is_own in pairs)

    def at(self, index: int | Tensor) -> tuple[Any, ...]:
        # A view would bring the whole batch's memory into a recording.
        return self.with_own(
            x[index].clone() if isinstance(x, Tensor) else x[index] for x in self.own
        )


def _batch_size(sizes: dict[int, str]) -> int:
    """`sizes` has each number of instances that was found, and where."""
    if not sizes:
        raise ValueError(
            "batch needs a leading axis of instances on x0 or on a tensor in args, and neither has "
            "one. For many random starts on one problem, use mo.multistart."
        )
    if len(sizes) > 1 or 0 in sizes:
        found = " and ".join(f"{name} has {size}" for size, name in sizes.items())
        raise ValueError(
            f"A batch needs one positive number of instances, but {found}. Mark each entry of args "
            "that all instances share with None, as in batch=(0, None)."
        )
    return next(iter(sizes))


def _arrays(tree: Tree) -> list[Any]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, (Tensor, numpy.ndarray))]


def _with_axis_first(arg: Any, axis: int | None, position: int) -> Any:
    if axis is None:
        return arg
    arrays = _arrays(arg)
    if not arrays or not all(-array.ndim <= axis < array.ndim for array in arrays):
        raise ValueError(
            f"args[{position}] has no axis {axis} to hold the instances of the batch. Stack them "
            "in a tensor, or if they share it, mark it with None, as in batch=(0, None)."
        )

    def moved(leaf: Any) -> Any:
        if isinstance(leaf, numpy.ndarray):
            return numpy.moveaxis(leaf, axis, 0)
        return torch.movedim(leaf, axis, 0) if isinstance(leaf, Tensor) else leaf

    return map_leaves(moved, arg) if axis else arg


def leading_axis(manifold: Manifold, x0: Tree) -> int | None:
    with suppress(TypeError, ValueError):
        conform_point(manifold, x0, "x0")
        return None
    M = manifold.complex if isinstance(manifold, RealView) else manifold
    first = as_tensor(x0 if isinstance(example_point(M), Tensor) else next(iter(leaves(x0)), None))
    return len(first) if first is not None and first.ndim else None


def _finite_instances(points: Tree) -> Tensor:
    parts = [leaf.reshape(len(leaf), -1).isfinite().all(1) for leaf in leaves(points)]
    return torch.stack(parts).all(0)


class _OneByOne:
    """A run of instances that each need Python. Between advances each is only its state."""

    def __init__(self, call: BatchCall, plan: Plan) -> None:
        self._call, self._plan, self._size, self._logs = call, plan, call.size, call.keeps_rows
        self._states: list[Progress] = []
        self._undelivered: list[Tensor] = []

    def advance(self, steps: int) -> Tensor:
        if not self._states:
            self._states = [self._advanced(index, None, 0)[0] for index in range(self._size)]
            self._undelivered = [self.snapshot().state.log_row[None, : self._size * self._logs]]
        # A log needs all instances level with each other. Without one, half an advance counts.
        states, logs = list(self._states) if self._logs else self._states, []
        for index, state in enumerate(states):
            states[index], log = self._advanced(index, state, steps)
            logs.append(log)
        self._states, taken = states, max(map(len, logs))
        rows = [
            torch.cat([log, state.log_row.expand(taken - len(log), -1)])
            for state, log in zip(states, logs, strict=True)
        ]
        earlier, self._undelivered = self._undelivered, []
        return torch.cat([*earlier, torch.stack(rows, 1)[:, : self._size * self._logs]])

    def _advanced(self, index: int, state: Progress | None, steps: int) -> tuple[Progress, Tensor]:
        if state is not None and (state.outcome or not steps):
            return state, state.log_row[None][:0]
        with self._started(index) as run:
            log = run.advance(0)[:0]
            if state is not None:
                run.load(state, state.outcome == 0)
            while len(log) < steps and run.running():
                log = torch.cat([log, run.advance(steps - len(log))])
            return run.snapshot().state, log

    @contextmanager
    def _started(self, index: int) -> Iterator[Run]:
        call, plan, instance = self._call, self._plan, self._call.at(index)
        if not plan.suits(instance.arguments):
            # The start may be what has failed, and its values decide nothing that is recorded.
            plan = call.stage_for(instance._replace(inputs=call.example.inputs), plan)
            call.note(plan.diagnostics)
        oracle = Forgiving(call.task.oracle(instance, plan.faults))
        with bound_to(oracle, instance.inputs.start), closing(plan.start(instance)) as run:
            yield run

    def undelivered_rows(self) -> list[Tensor]:
        return self._undelivered

    def running(self) -> bool:
        return not all(state.outcome for state in self._states)

    def outputs(self) -> Tree:
        return outputs_of(self.snapshot().state, self._call.task.needs)

    def snapshot(self) -> Copied:
        return Copied(map_leaves(lambda *rows: torch.stack(rows), *self._states))

    def load(self, state: Tree, running: Tensor) -> None:
        self._states = [map_leaves(operator.itemgetter(i), state) for i in range(self._size)]

    def close(self) -> None:
        pass
