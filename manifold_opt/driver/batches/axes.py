"""Which parts of `x0` and `args` differ between the instances of a batch."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ...helpers.trees import Tree, leaves, map_leaves
from ..options import Options


class BatchedArgs(NamedTuple):
    values: tuple[Any, ...]  # with the instances along the first axis
    is_batched: tuple[bool, ...]

    @classmethod
    def of(cls, options: Options) -> "BatchedArgs":
        args, axes = options.args, options.batch
        if not isinstance(axes, (tuple, list)):  # a number or a name has no axis to give
            axes = [0 if _arrays(arg) or isinstance(arg, (list, tuple)) else None for arg in args]
        if len(axes) != len(args):
            raise ValueError(
                f"batch must give an axis or None for each of the {len(args)} entries of args, "
                f"but is {options.batch}. It says nothing of x0."
            )
        values = map(_with_axis_first, args, axes, range(len(args)))
        return cls(tuple(values), tuple(axis is not None for axis in axes))

    @property
    def sizes(self) -> dict[int, str]:
        """Each number of instances, with an entry that has it."""
        return {
            array.shape[0]: f"args[{position}]"
            for position, (value, is_batched) in enumerate(zip(*self, strict=True))
            for array in _arrays(value) * is_batched
        }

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


def batch_size(sizes: dict[int, str]) -> int:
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
