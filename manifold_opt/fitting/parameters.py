"""A model's parameters as one point of a product manifold."""

import difflib
import fnmatch
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from ..helpers.trees import Tree
from ..manifolds import Euclidean, Product
from ..manifolds.layout import layout_for
from ..manifolds.real_view import joined, real_view, split
from ..method.penalties import Penalty
from ..optim.constraints import manifold_of, mark_again, on_manifold, require_apart
from ..problem.training import Table

Name: TypeAlias = str | int
Model: TypeAlias = nn.Module | Tensor | Mapping[Any, Tensor] | Iterable[Tensor]


class Parameters:
    """The point is a list: each constrained parameter, then the free ones as flat real vectors.

    There is one such vector for each key of `rates`, and one for the parameters that none matches.
    """

    def __init__(
        self,
        model: Model,
        manifolds: Mapping[Name, Any],
        rates: Mapping[Name, Any] = {},
        tables: Collection[Tensor] = frozenset(),
        idle: Collection[Tensor] = frozenset(),
    ) -> None:
        """Each of `tables` is a factor of its own, even if it is free. `idle` ones stay apart."""
        named = _named_tensors(model)
        self._given, self._tables, self._idle = (named, manifolds, rates), tables, idle
        self._names: dict[Tensor, Name] = {}  # a tied parameter goes by its first name
        for name, tensor in named.items():
            if tensor.requires_grad and tensor.numel():
                self._names.setdefault(tensor, name)
        _require_trainable(self._names)
        require_apart({tensor: repr(name) for tensor, name in self._names.items()})
        mark_again()
        given = {x: manifolds[key] for x, key in _matched("manifolds", manifolds, named).items()}
        given |= {x: M for x in self._names if x not in given and (M := manifold_of(x)) is not None}
        given |= {table: Euclidean for table in tables if table not in given}
        self._layouts = {x: layout_for(M, x, self._subject(x)) for x, M in given.items()}
        for layout in self._layouts.values():
            for tensor in filter(layout.holds, self._names):
                raise ValueError(
                    f"{self._subject(tensor)} shapes {layout.manifold}, so fit cannot change it "
                    "while it keeps another parameter on that manifold. Freeze it, or use mo.optim."
                )
        keys, groups = _matched("learning_rate", rates, named), defaultdict(list)
        for tensor in (tensor for tensor in self._names if tensor not in given):
            groups[keys.get(tensor), tensor in idle].append(tensor)
        # Read now: a fingerprint would take a later read for data, and never match a recording.
        self._vectors = [[*map(_Entries.of, tensors)] for tensors in groups.values()]
        flat = [Euclidean(sum(each.size for each in vector)) for vector in self._vectors]
        self.manifold = Product([*(real_view(x.manifold) for x in self._layouts.values()), *flat])
        self.tensors = [*given, *(tensor for tensors in groups.values() for tensor in tensors)]
        factors = [*((keys.get(x), x in idle and x not in tables) for x in given), *groups]
        self.rate_keys: list[Name | None] = [key for key, _ in factors]
        self.is_idle = [is_idle for _, is_idle in factors]

    def with_tables(self, tables: Iterable[Tensor]) -> "Parameters":
        return Parameters(*self._given, dict.fromkeys([*self._tables, *tables]), self._idle)

    def with_idle(self, idle: Iterable[Tensor]) -> "Parameters":
        return Parameters(*self._given, self._tables, set(idle))

    def with_penalty(self, penalty: Any) -> tuple["Parameters", list[Any]]:
        """Each parameter that has one is a factor of its own. Also gives that of each factor."""
        by_name = penalty if isinstance(penalty, Mapping) else {"*": penalty}
        own = {x: by_name[key] for x, key in _matched("penalty", by_name, self._given[0]).items()}
        own = {x: each for x, each in own.items() if each is not None and x in self._names}
        new = self.with_tables(own)
        for x, each in own.items():
            layout = new._layouts[x]
            has_axes = isinstance(each, Penalty) and (each.dim or each.weight.ndim)
            if has_axes and (layout.is_transposed or layout.point_shape != layout.weight_shape):
                raise ValueError(
                    f"{self._subject(x)} is reshaped to lie on {layout.manifold}, so fit cannot "
                    f"give it {each}. Use mo.penalties.l1 with a number, or call the solver itself."
                )
        return new, [*map(own.get, new._layouts), *[None] * len(new._vectors)]

    def has_free_rows(self, tensor: Tensor) -> bool:
        """Whether each can move without the others."""
        layout = self._layouts.get(tensor)
        return not tensor.is_complex() and (layout is None or layout.of_rows(2) is not None)

    def table(self, tensor: Tensor, slots: int) -> Table:
        rows = self._layouts[tensor].of_rows(slots)
        assert rows is not None
        return Table([*map(id, self._layouts)].index(id(tensor)), slots, rows.manifold)

    def name_of(self, tensor: Tensor) -> str:
        return f"the parameter {self._names[tensor]!r}"

    def _subject(self, tensor: Tensor) -> str:
        return f"The parameter {self._names[tensor]!r}"

    def point_of(self, values: Sequence[Tensor]) -> Tree:
        """The inverse of `values`, as a copy."""
        remaining = (value.detach().as_subclass(Tensor) for value in values)
        point = [split(x.point(next(remaining)).clone()) for x in self._layouts.values()]
        flat = [torch.cat([x.flat(next(remaining)) for x in vector]) for vector in self._vectors]
        return [*point, *flat]

    def start(self) -> Tree:
        layouts = self._layouts.items()
        placed = [on_manifold(x, tensor, self._subject(tensor)) for tensor, x in layouts]
        return self.point_of([*placed, *self.tensors[len(placed) :]])

    def values(self, point: Tree) -> list[Tensor]:
        """Those of `tensors`."""
        layouts = self._layouts.values()
        values = [x.weight(joined(part)) for x, part in zip(layouts, point, strict=False)]
        for vector, flat in zip(self._vectors, point[len(values) :], strict=True):
            values += map(_Entries.shaped, vector, flat.split([each.size for each in vector]))
        return values

    def write(self, point: Tree) -> dict[Name, Tensor]:
        """Put `point` into the model, and give it by name."""
        values = dict(zip(self.tensors, self.values(point), strict=True))
        with torch.no_grad():
            for tensor, value in values.items():
                tensor.copy_(value)
        return {name: values[tensor] for tensor, name in self._names.items()}


class _Entries(NamedTuple):
    """Those of a free parameter. As in torch.optim, a complex one counts as two real ones."""

    shape: tuple[int, ...]
    size: int
    is_complex: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Entries":
        return cls(tensor.shape, tensor.numel() * (1 + tensor.is_complex()), tensor.is_complex())

    def flat(self, value: Tensor) -> Tensor:
        return (torch.stack([value.real, value.imag]) if self.is_complex else value).reshape(-1)

    def shaped(self, piece: Tensor) -> Tensor:
        if self.is_complex:
            return torch.complex(*piece.view(2, *self.shape))
        return piece if len(self.shape) == 1 else piece.view(self.shape)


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
        if tensor.dtype.to_real() not in (torch.float64, torch.float32):
            raise TypeError(
                f"The parameter {name!r} is {tensor.dtype}, and must be float64 or float32, or "
                "complex with such parts. Convert it, or train it with mo.optim."
            )
        if tensor.dtype.to_real() != first.dtype.to_real() or tensor.device != first.device:
            raise TypeError(
                f"The parameter {name!r} is {tensor.dtype} on {tensor.device}, but "
                f"{names[first]!r} is {first.dtype} on {first.device}. Convert them with .to()."
            )


def _matched(option: str, keys: Iterable[Name], named: dict[Name, Tensor]) -> dict[Tensor, Name]:
    """A name wins over a pattern, and an earlier pattern over a later one."""
    matched: dict[Tensor, Name] = {}
    for key in sorted(keys, key=lambda key: key not in named):
        names = (
            [key] if key in named else [n for n in named if fnmatch.fnmatchcase(str(n), str(key))]
        )
        if not names:
            close = difflib.get_close_matches(str(key), list(map(str, named)), n=3, cutoff=0)
            raise ValueError(
                f"{option} names {key!r}, which no parameter matches. Nearest: {close}."
            )
        for name in names:
            if named[name].requires_grad:
                matched.setdefault(named[name], key)
    return matched
