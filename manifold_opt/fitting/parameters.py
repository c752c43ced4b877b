"""A model's parameters as one point of a product manifold."""

import difflib
import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ..helpers.diagnostics import warn_user
from ..helpers.trees import Tree
from ..manifolds import Euclidean, Manifold, Product
from ..manifolds.foreign import converted
from ..manifolds.internal import conform_point

Name: TypeAlias = str | int
Model: TypeAlias = nn.Module | Tensor | Mapping[Any, Tensor] | Iterable[Tensor]


class Parameters:
    """The point is a list: each constrained parameter, then all free ones as one flat vector."""

    def __init__(self, model: Model, manifolds: Mapping[Name, Manifold]) -> None:
        named = _named_tensors(model)
        self._names: dict[Tensor, Name] = {}  # a tied parameter goes by its first name
        for name, tensor in named.items():
            if tensor.requires_grad and tensor.numel():
                self._names.setdefault(tensor, name)
        _require_trainable(self._names)
        self._constrained = _assign(manifolds, named)
        self._free = [tensor for tensor in self._names if tensor not in self._constrained]
        # Read now: a fingerprint would take a later read for data, and never match a recording.
        self._shapes = [tensor.shape for tensor in self._free]
        self._sizes = [tensor.numel() for tensor in self._free]
        flat = [Euclidean(sum(self._sizes))] if self._free else []
        self.manifold = Product([*self._constrained.values(), *flat])
        self.tensors = [*self._constrained, *self._free]

    def name_of(self, tensor: Tensor) -> str:
        return f"the parameter {self._names[tensor]!r}"

    def point_of(self, values: Sequence[Tensor]) -> Tree:
        """The inverse of `values`, as a copy."""
        count = len(self._constrained)
        point = [value.detach().clone() for value in values[:count]]
        flat = [value.detach().reshape(-1) for value in values[count:]]
        return [*point, torch.cat(flat)] if flat else point

    def start(self) -> Tree:
        point = []
        for tensor, manifold in self._constrained.items():
            name = f"The parameter {self._names[tensor]!r}"
            part = conform_point(manifold, tensor.detach().clone(), name)
            if part.isfinite().all() and not manifold.contains(part):
                warn_user(f"{name} is not on {manifold}, and is projected onto it.", UserWarning)
                part = manifold.project_point(part)
            point.append(part)
        return self.point_of([*point, *self._free])

    def values(self, point: Tree) -> list[Tensor]:
        """Those of `tensors`."""
        pieces = point[-1].split(self._sizes) if self._free else ()
        shaped = (piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True))
        return [*point[: len(self._constrained)], *shaped]

    def write(self, point: Tree) -> dict[Name, Tensor]:
        """Put `point` into the model, and give it by name."""
        values = dict(zip(self.tensors, self.values(point), strict=True))
        with torch.no_grad():
            for tensor, value in values.items():
                tensor.copy_(value)
        return {name: values[tensor] for tensor, name in self._names.items()}


def _named_tensors(model: Model) -> dict[Name, Tensor]:
    named: dict[Name, Tensor]
    if isinstance(model, nn.Module):
        named = dict(model.named_parameters(remove_duplicate=False))
    elif isinstance(model, Mapping):
        named = dict(model)
    else:
        items: list[Any] = [model] if isinstance(model, Tensor) else list(model)
        has_names = all(isinstance(item, tuple) for item in items)  # as from named_parameters()
        named = dict(items if has_names else enumerate(items))
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"fit takes a module, or a list or dict of tensors, but entry {name!r} is of type "
                f"{type(tensor).__name__}. Pass the tensors themselves, or an nn.ModuleList."
            )
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"The parameter {name!r} has no shape yet. Call the model once first.")
        if not tensor.is_leaf:
            raise ValueError(
                f"The parameter {name!r} is computed from others, so it cannot be set. Pass those, "
                "or make it with .detach().requires_grad_()."
            )
    return named


def _require_trainable(names: dict[Tensor, Name]) -> None:
    if not names:
        raise ValueError("No parameter requires grad. Call .requires_grad_() on those to fit.")
    first = next(iter(names))
    for tensor, name in names.items():
        if tensor.dtype not in (torch.float64, torch.float32):
            raise TypeError(
                f"The parameter {name!r} is {tensor.dtype}, and must be float64 or float32. "
                "Convert it, or keep real and imaginary parts apart."
            )
        if tensor.dtype != first.dtype or tensor.device != first.device:
            raise TypeError(
                f"The parameter {name!r} is {tensor.dtype} on {tensor.device}, but "
                f"{names[first]!r} is {first.dtype} on {first.device}. Convert them with .to()."
            )


def _assign(
    manifolds: Mapping[Name, Manifold], named: dict[Name, Tensor]
) -> dict[Tensor, Manifold]:
    """A name wins over a pattern, and an earlier pattern over a later one."""
    assigned: dict[Tensor, Manifold] = {}
    manifolds = {key: converted(manifold) for key, manifold in manifolds.items()}
    for key in sorted(manifolds, key=lambda key: key not in named):
        if not isinstance(manifolds[key], Manifold) or isinstance(manifolds[key], Product):
            raise TypeError(f"manifolds[{key!r}] must be a manifold of single tensors.")
        names = (
            [key] if key in named else [n for n in named if fnmatch.fnmatchcase(str(n), str(key))]
        )
        if not names:
            close = difflib.get_close_matches(str(key), list(map(str, named)), n=3, cutoff=0)
            raise ValueError(
                f"manifolds names {key!r}, which no parameter matches. Nearest: {close}."
            )
        for name in names:
            if named[name].requires_grad:
                assigned.setdefault(named[name], manifolds[key])
    return assigned
