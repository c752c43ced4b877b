"""A cost that branches on its minibatch, with `batch_size=`: one recording for each outcome.

stage.py records such a cost by a `BranchingRecording`, which looks through the coming minibatches
for other outcomes. Its `BranchingOracle` makes the program test each minibatch, and play the tape
that is right for it. A minibatch that suits no tape goes to Python, which the driver then reports.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler import Condition, Conditions, RecordedFunction, SameDraws, Tape, default_generators
from ..helpers.control import branch
from ..helpers.diagnostics import Diagnostic, at
from ..helpers.trees import Tree, leaves
from ..problem.functions import EVALUATE, Hessian, Operator, Oracle
from ..problem.live import LiveOracle
from ..problem.recorded import RecordedOracle, Recording
from ..problem.training import Pass
from .task import Instance, Task

MAX_BRANCHES = 4
_LEAST_SEEN, _MOST_SEEN = 64, 1024  # minibatches; a compiled solve will go on to others
MAY_NEED_PYTHON = Diagnostic(
    "needs_host",
    "has an outcome that no row of the data leads to, and that would have to run in Python",
    "Use torch.where in its place, or leave out a mask that hides nothing.",
    "the CPU drives the loop",
    subject="The test of the minibatch",
)
_SOMETIMES = Diagnostic(
    "unfaithful_recording",
    "tests its minibatch in some calls and not in others",
    "Look for state that it keeps between calls.",
)


class Branch(NamedTuple):
    conditions: tuple[Condition, ...]
    function: RecordedFunction
    indices: Tensor  # of the minibatch that it was recorded on


class BranchingRecording(Recording):
    def __init__(self, task: Task, instance: Instance) -> None:
        super().__init__(instance.inputs.start, instance.arguments.tensors)
        self._task, self._instance = task, instance
        self.branches: list[Branch] = []
        """Empty if the cost does not branch on its minibatch, or has no tape."""

    def record(self, live: LiveOracle, names: Sequence[str], hessian: Hessian, batch: Tree) -> None:
        record, is_pass = super().record, isinstance(batch, Pass)

        def add_branch(indices: Tensor, names: Sequence[str] = (EVALUATE,)) -> None:
            self.recorder.expect(conditions := Conditions(indices, ()))
            record(live, names, hessian, batch._replace(indices=indices) if is_pass else indices)
            if EVALUATE in self.tapes:
                self.branches.append(Branch(conditions.found, self.tapes[EVALUATE], indices))

        add_branch(first := batch.indices if is_pass else batch, names)
        if self.branches and self.branches[0].conditions:
            generators = *default_generators(first.device), *self.recorder.draws.generators
            with SameDraws(generators):
                self._add_other_branches(add_branch)
            if EVALUATE in self.tapes and not all(each.conditions for each in self.branches):
                self.refuse(_SOMETIMES, EVALUATE)
        if EVALUATE not in self.tapes or not self.branches[0].conditions:
            self.branches = []

    @property
    def unforeseen(self) -> Diagnostic | None:
        """For a minibatch that takes none of the branches. None if there can be no such."""
        each = [found.conditions for found in self.branches]
        are_flags = all(type(read.value) is bool for reads in each for read in reads)
        # The leaves of a binary tree are all there if their shares add up to 1.
        if not each or (are_flags and sum(0.5 ** len(reads) for reads in each) == 1):
            return None
        line = each[0][0].line
        cause = f"A minibatch has taken a branch{at(line)} that none of the first minibatches took."
        remedy = "If that is rare, it costs little. torch.where in place of the if compiles both."
        return Diagnostic("reads_value", cause, remedy, "such minibatches run in Python", line)

    def _add_other_branches(self, add_branch: Callable[[Tensor], None]) -> None:
        first = self.branches[0].conditions[0]
        too_many = Diagnostic(
            "reads_value",
            f"reads values of the minibatch that lead to more than {MAX_BRANCHES} recordings",
            "Keep them in torch, with torch.where in place of an if, and with fixed shapes.",
            line=first.line,
        )
        if type(first.value) is int:  # this spares the recordings, where it is a length
            some = itertools.islice(self._coming_minibatches(), _LEAST_SEEN)
            if len({self._value(first, indices) for indices in some}) > MAX_BRANCHES:
                return self.refuse(too_many, EVALUATE)
        for indices in self._unmatched(self._coming_minibatches()):
            if len(self.branches) == MAX_BRANCHES:
                return self.refuse(too_many, EVALUATE)
            try:
                add_branch(indices)
            except Exception:  # Python will raise it again, if the solve gets that far
                return None
        if self._instance.like.is_cuda and type(first.value) is bool:
            # The mere chance of a call of Python would keep the loop off the device.
            for indices in self._unmatched(self._repeated_rows()):
                with contextlib.suppress(Exception):
                    add_branch(indices)
                break
        return None

    def _coming_minibatches(self) -> Iterator[Tensor]:
        batches, (_, _, limits), like = self._task.minibatches, self._instance, self._instance.like
        assert batches is not None
        seed = torch.tensor(limits.seed, device=like.device)
        count = min(max(limits.max_iterations + 1, _LEAST_SEEN), _MOST_SEEN)
        for steps in torch.arange(count, device=like.device).split(_LEAST_SEEN):
            yield from batches.at_step(seed, steps[:, None]).indices

    def _repeated_rows(self) -> Iterator[Tensor]:
        """What holds for all rows of a minibatch, or for none, is likeliest for such a one."""
        assert self._task.minibatches is not None
        for row in range(min(self._task.minibatches.total, _MOST_SEEN)):
            yield torch.full_like(self.branches[0].indices, row)

    def _unmatched(self, minibatches: Iterator[Tensor]) -> Iterator[Tensor]:
        """Those that take none of the branches so far."""
        for indices in minibatches:
            if EVALUATE not in self.tapes or not self.unforeseen:
                return
            if not any(
                all(self._value(read, indices) == read.value for read in each.conditions)
                for each in self.branches
            ):
                yield indices

    def _value(self, read: Condition, indices: Tensor) -> int | None:
        recorder = self.recorder
        memory = recorder.memory.captured_by_slot | {read.tape.inputs[0].slot: indices}
        try:
            return read.value_on(memory, recorder.numbers)
        except (RuntimeError, IndexError):  # so will the cost, on this minibatch
            return None


class BranchingOracle(RecordedOracle):
    def __init__(self, oracle: RecordedOracle, recording: BranchingRecording) -> None:
        vars(self).update(vars(oracle))
        self._plain, self._branches = oracle, recording.branches
        self._is_complete = recording.unforeseen is None
        reads = (read for each in self._branches for read in each.conditions)
        self._reads = {id(read): RecordedFunction(read.tape, _example(read)) for read in reads}

    @property
    def structure(self) -> Hashable:
        return self._plain.structure, *(
            (each.function.tape, *((read.tape, read.value) for read in each.conditions))
            for each in self._branches
        )

    def call(self, name: str, *arguments: Tree) -> Tree:
        if name != EVALUATE:
            return self._plain.call(name, *arguments)

        def by(function: RecordedFunction | None) -> Tree:
            """Without a tape, an oracle calls Python."""
            oracle = copy.copy(self._plain)
            oracle.tapes = {EVALUATE: function} if function else {}
            return oracle.call(name, *arguments)

        def first_of(branches: list[Branch]) -> Tree:
            if len(branches) <= self._is_complete:
                return by(branches[0].function if branches else None)
            (conditions, function, _), *others = branches
            assert isinstance(function.tape, Tape)
            indices = leaves(arguments)[function.tape.inputs.index(conditions[0].tape.inputs[0])]
            arms = functools.partial(by, function), functools.partial(first_of, others)
            return branch(self._all_hold(conditions, indices), *arms)

        return first_of(self._branches)

    def _all_hold(self, conditions: Sequence[Condition], indices: Tensor) -> Tensor:
        """As in Python, a value is computed only if the earlier tests have let it come to that."""
        read, *later = conditions
        value = self._reads[id(read)](indices).reshape(()).to(indices.device)
        holds: Tensor = value.long() == int(read.value)
        if not later:
            return holds
        return branch(holds, lambda: self._all_hold(later, indices), lambda: holds)


class Reporting:
    """The live oracle of a plan whose cost has tapes. It is asked only where none of them suits."""

    def __init__(self, live: Oracle, report: Callable[[], None]) -> None:
        self._live, self._report = live, report

    def call(self, name: str, *arguments: Tree) -> Tree:
        if name == EVALUATE:
            self._report()
        return self._live.call(name, *arguments)

    def hessian_at(self, point: Tree) -> Operator:
        return self._live.hessian_at(point)


def _example(read: Condition) -> Tensor:
    (place,) = read.tape.outputs
    return torch.zeros(place.shape, dtype=place.dtype, device=place.device)
