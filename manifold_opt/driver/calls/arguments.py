"""The data that a solve reads besides its start: `args`, and the tensors that functions capture."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...compiler.fingerprint import layout_of
from ...compiler.recorder import Recorder
from ...compiler.translate import numbers_device
from ...helpers.trees import leaves, map_leaves

_IMMUTABLE = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)


class Arguments:
    """`args`, with each tensor in it replaced by a contiguous alias that autograd ignores."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.given = args
        self.tensors: list[Tensor] = []
        self._others: list[Any] = []
        self._outline = list(map(_outline, args))
        self.values = tuple(map(self._with_aliases, args))

    def _with_aliases(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return self._alias(arg)
        count = len(self.tensors)
        aliased = map_leaves(self._alias, arg)
        return aliased if len(self.tensors) > count else arg

    def _alias(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            self._others.append(leaf)
            return leaf
        if leaf.is_inference():  # which autograd would refuse
            with torch.inference_mode(False):
                leaf = leaf.clone()
        leaf = leaf.detach()
        if leaf.layout is torch.strided:
            leaf = leaf.resolve_conj().resolve_neg().contiguous()
        self.tensors.append(leaf)
        return leaf

    def require_same_shapes(self, compiled: "Arguments") -> None:
        if len(self.values) != len(compiled.values):
            raise TypeError(
                f"The solve was compiled with {len(compiled.values)} args, but got "
                f"{len(self.values)}. Call it as solve(x0, *args), or as solve(x0) to keep them."
            )
        for index, (new, old) in enumerate(zip(self._outline, compiled._outline, strict=True)):
            if old is True and isinstance(new, tuple):
                raise TypeError(
                    f"args[{index}] is a {new[0].__name__}, but the solve was compiled for a "
                    "tensor. Pass each argument by itself, as in solve(x0, A, B)."
                )
        for new, old in zip(self.tensors, compiled.tensors, strict=False):
            if new.shape != old.shape or new.dtype != old.dtype or new.device != old.device:
                index = next(i for i, v in enumerate(self.values) if id(new) in map(id, leaves(v)))
                raise ValueError(
                    f"args[{index}] has {describe(new)}, but the solve was compiled for "
                    f"{describe(old)}. Call mo.compile again for the new kind of data."
                )

    def differs_only_in_tensors_from(self, other: "Arguments") -> bool:
        """An object that may have changed inside counts as different."""
        return (
            self._outline == other._outline
            and all(isinstance(leaf, _IMMUTABLE) for leaf in self._others)
            and repr(self._others) == repr(other._others)
        )


def _outline(tree: Any) -> Any:
    """The containers, with their keys in order, and which of the leaves are tensors."""
    if isinstance(tree, dict):
        return [(key, _outline(branch)) for key, branch in tree.items()]
    if isinstance(tree, (list, tuple)):
        return type(tree), *map(_outline, tree)
    return isinstance(tree, Tensor)


def describe(tensor: Tensor) -> str:
    return f"shape {tuple(tensor.shape)} and {tensor.dtype} on {tensor.device}"


@dataclass(frozen=True)
class Captures:
    """What a recording has read from outside, and what it assumed of that."""

    numbers: Tensor
    tensors: list[Tensor]  # besides the arguments
    layouts: Sequence[Hashable] = ()
    # Python has branched on these, or has read numbers or shapes from them.
    consulted: Mapping[int, Tensor] = field(default_factory=dict)
    literals: frozenset[int] = frozenset()  # the ids of those that the functions made themselves
    # Arguments that are also captured, as through nn.Parameter(argument), and their addresses.
    pinned: Mapping[int, int] = field(default_factory=dict)
    is_self_contained: bool = False  # whether the functions neither read data nor wrote to any

    @classmethod
    def of(cls, recorder: Recorder, arguments: Arguments, device: torch.device) -> "Captures":
        captured = recorder.memory.captured
        consulted = {
            index: tensor.detach().clone()
            for index, tensor in enumerate(captured)
            if recorder.memory.consulted >> (index + 1) & 1
        }
        others = captured[len(arguments.tensors) :]
        shared = {t.untyped_storage().data_ptr() for t in others if t.layout is torch.strided}
        pinned = {
            index: tensor.data_ptr()
            for index, tensor in enumerate(arguments.tensors)
            if tensor.layout is torch.strided and tensor.untyped_storage().data_ptr() in shared
        }
        return cls(
            torch.tensor(recorder.numbers, dtype=torch.float64, device=numbers_device(device)),
            others,
            list(map(layout_of, captured)),
            consulted,
            frozenset(map(id, recorder.literals)),
            pinned,
            not (consulted or pinned or recorder.undoing_writes.tensors or recorder.cut),
        )

    def still_hold(self, arguments: Arguments) -> bool:
        tensors = arguments.tensors + self.tensors
        if list(map(layout_of, tensors)) != self.layouts:
            return False
        if any(tensors[index].data_ptr() != address for index, address in self.pinned.items()):
            return False
        return all(
            old.layout is torch.strided and torch.equal(tensors[index], old)
            for index, old in self.consulted.items()
        )

    def inputs(self, arguments: Arguments) -> list[Tensor]:
        return [self.numbers, *arguments.tensors, *self.tensors]
