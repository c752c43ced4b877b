"""The `args` of a call, and how they may differ from those that a solve was compiled for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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
