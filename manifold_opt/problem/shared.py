"""`SharedOracle`: a cost that is the sum of the costs of all ranks of a process group.

It wraps one rank's own oracle, and all-reduces each result. driver/groups.py names the group by
`summing_over`.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from ..compiler import COLLECTIVE, PythonCode, RecordedFunction
from ..helpers import control
from ..helpers.trees import Tree, from_vector, map_leaves, to_vector
from .functions import EVALUATE, PULL, PUSH, SCHEDULE, VALUES, Operator, Oracle


class Share(NamedTuple):
    """One rank's part in a problem."""

    is_first: bool
    residuals: tuple[int, int, int] | None = None  # on earlier ranks, on this one, on later ones


_group: ContextVar[distributed.ProcessGroup | None] = ContextVar("group", default=None)


@contextlib.contextmanager
def summing_over(group: distributed.ProcessGroup) -> Iterator[None]:
    """Sum over `group`. Outside this a program sees only its own share, for its rank's checks."""
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


@contextlib.contextmanager
def explaining_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        error.add_note(
            "Another rank has probably raised an error or been killed: see its output. With "
            "checkpoint= and resume=, a new launch goes on from the last saved state."
        )
        raise


class SharedOracle:
    def __init__(self, own: Oracle, share: Share) -> None:
        self._own, self._share = own, share

    def call(self, name: str, *arguments: Tree) -> Tree:
        if self._share.residuals and name in (VALUES, PUSH, PULL):
            return self._of_residuals(name, *arguments)
        result = self._own.call(name, *arguments)
        if name == SCHEDULE:
            return result
        # Constraints and preconditioners do not add up, so those of the first rank count.
        counts = name == EVALUATE or self._share.is_first
        return _total(result if counts else map_leaves(torch.zeros_like, result))

    def hessian_at(self, point: Tree) -> Operator:
        product = self._own.hessian_at(point)
        return lambda vector: _total(product(vector))

    def _of_residuals(self, name: str, point: Tree, *vector: Tree) -> Tree:
        """`call` for residuals, where the vectors of all ranks stand end to end."""
        assert self._share.residuals is not None
        before, own, after = self._share.residuals
        if name == PULL:
            weights = vector[0][before : before + own].clone()
            return _total(self._own.call(name, point, weights, *vector[1:]))

        def padded(part: Tensor) -> Tensor:
            return torch.cat([part.new_zeros(before), part, part.new_zeros(after)])

        return _total(map_leaves(padded, self._own.call(name, point, *vector)))


def _total(tree: Tree) -> Tree:
    """The sum of `tree` over the ranks. All its leaves travel as one message."""
    vector = to_vector(tree)
    if control.recording.get():
        (total,) = RecordedFunction(PythonCode(_all_reduce, COLLECTIVE), [vector])(vector)
    else:
        (total,) = _all_reduce(vector)
    return from_vector(tree, total)


def _all_reduce(vector: Tensor) -> list[Tensor]:
    total = vector.clone(memory_format=torch.contiguous_format)
    if (group := _group.get()) is not None:
        with explaining_lost_ranks():
            distributed.all_reduce(total, group=group)
    return [total]
