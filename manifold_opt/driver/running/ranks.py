"""How the processes of a group come to the same decisions."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import distributed

from ...helpers.trees import Tree, to_vector
from ...problem.shared import explaining_lost_ranks

T = TypeVar("T")


class Ranks:
    """Every rank must call the same methods in the same order."""

    def __init__(self, group: distributed.ProcessGroup, device: torch.device) -> None:
        """`device` is that of x0."""
        self._group, self.rank, self._device = group, group.rank(), device

    def _on_own_device(self) -> contextlib.AbstractContextManager[object]:
        """NCCL sends objects by the current device, which is GPU 0 on all ranks by default."""
        is_cuda = self._device.type == "cuda"
        return torch.cuda.device(self._device) if is_cuda else contextlib.nullcontext()

    def from_first(self, function: Callable[[], T]) -> T:
        """What `function` gives on rank 0. What it raises there, all raise."""
        message: list[Any] = [None, None]
        if self.rank == 0:
            try:
                message[0] = function()
            except (OSError, ValueError, TypeError) as error:
                message[1] = error
        with self._on_own_device():
            distributed.broadcast_object_list(message, group=self._group, group_src=0)
        if message[1] is not None:
            raise message[1]
        return message[0]

    def gathered(self, value: T) -> list[T]:
        values: list[Any] = [None] * self._group.size()
        with self._on_own_device():
            distributed.all_gather_object(values, value, self._group)
        return values

    def require_same(self, facts: dict[str, Any]) -> None:
        first, *others = self.gathered(facts)
        for rank, other in enumerate(others, 1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise ValueError(
                        f"All ranks must solve alike, but the {name} is {first.get(name)} on rank "
                        f"0 and {other.get(name)} on rank {rank}. Give them the same options, and "
                        "the same kind of machine."
                    )

    def least(self, numbers: list[int], point: Tree) -> list[int]:
        """Each number's least value on any rank. Raises unless all are at the same `point`."""
        vector = to_vector(point)
        mark = vector.view(torch.int32).sum()
        tensor = torch.cat([mark.new_tensor(numbers), torch.stack([mark, -mark])])
        with explaining_lost_ranks():
            distributed.all_reduce(tensor, distributed.ReduceOp.MIN, self._group)
        *least, lowest, negated_highest = tensor.tolist()
        if lowest != -negated_highest:
            raise RuntimeError(
                "The ranks have come to different points. Give them the same schedule and the "
                "same manifold, with the same data in it, and the same number of threads."
            )
        return least
