"""Reductions, and what is built from them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from .arithmetic import maximum, minimum
from .table import formula, rule
from .term import Scalar, Term, literal

Dim: TypeAlias = int | Sequence[int] | None


def _plain(op: str) -> Callable[..., Term | None]:
    def reduce(x: Term, dim: Dim = None, *_: Any, **__: Any) -> Term | None:
        is_logic = op in ("any", "all")
        if is_logic and dim == ():  # for these two alone, () means no axis
            return x
        return x.reduce(op, dim) if is_logic == (x.dtype == torch.bool) else None

    return reduce


for _op in ("sum", "prod", "amax", "amin", "any", "all"):
    formula(_op, accepts="numbers")(_plain(_op))


@formula("mean")
def mean(x: Term, dim: Dim = None, *_: Any, **__: Any) -> Term:
    return x.reduce("sum", dim) / x.count(dim)


@formula("nansum")
def sum_without_nan(x: Term, dim: Dim = None, *_: Any, **__: Any) -> Term:
    return x.where(x.eq(x), 0).reduce("sum", dim)


@formula("dot", "vdot", accepts="numbers")
def dot(a: Term, b: Term) -> Term:
    return (a * b).reduce("sum", None)


@formula("trace", accepts="numbers")
def trace(x: Term) -> Term:
    return x.view(x.window.diagonal(0, 0, 1)).reduce("sum", None)


@formula("var")
def variance(x: Term, dim: Dim = None, *, correction: Term | None = None, **_: Any) -> Term:
    centred = x - mean(x, dim)
    freedom = x.coerce(x.count(dim)) - (correction or 1)
    return (centred * centred).reduce("sum", dim) / freedom.apply("maximum", 0)


@formula("std")
def deviation(x: Term, dim: Dim = None, **options: Any) -> Term:
    return variance(x, dim, **options).apply("sqrt")


@rule("linalg_vector_norm", accepts="floats")
def norm(
    out: Term, x: Term, order: Scalar | float = 2, dim: Dim = None, *_: Any, **__: Any
) -> Term:
    x = out.coerce(x)
    recorded = order.recorded if isinstance(order, Scalar) else order
    if recorded not in (0, 1, 2, math.inf, -math.inf):
        return abs(x).apply("pow", order).reduce("sum", dim).apply("pow", 1 / x.coerce(order))
    if literal(order) == 2:
        return (x * x).reduce("sum", dim).apply("sqrt")
    if math.isinf(recorded):
        return abs(x).reduce("amax" if recorded > 0 else "amin", dim)
    return (abs(x) if recorded == 1 else x.coerce(x.ne(0))).reduce("sum", dim)


@formula("logsumexp")
def log_sum_exp(x: Term, dim: Dim, *_: Any) -> Term | None:
    if not x.count(None):
        return None
    peak = x.reduce("amax", dim)
    peak = peak.where(abs(peak).ne(math.inf), 0)
    return (x - peak).apply("exp").reduce("sum", dim).apply("log") + peak


@formula("_softmax")
def softmax(x: Term, dim: int, _half_to_float: bool) -> Term:
    weights = (x - x.reduce("amax", dim)).apply("exp")
    return weights / weights.reduce("sum", dim)


@formula("_log_softmax")
def log_softmax(x: Term, dim: int, _half_to_float: bool) -> Term:
    shifted = x - x.reduce("amax", dim)
    return shifted - shifted.apply("exp").reduce("sum", dim).apply("log")


@formula("_softmax_backward_data")
def softmax_backward(grad: Term, y: Term, dim: int, _dtype: torch.dtype) -> Term:
    return y * (grad - (grad * y).reduce("sum", dim))


@formula("_log_softmax_backward_data")
def log_softmax_backward(grad: Term, y: Term, dim: int, _dtype: torch.dtype) -> Term:
    return grad - y.apply("exp") * grad.reduce("sum", dim)


def _first_extreme(op: str, x: Term, dim: int | None) -> tuple[Term, Term]:
    if dim is None or not x.shape:
        x, dim = x.reshape(x.count(None)), 0
    extreme = x.reduce(op, dim)
    reached = x.eq(extreme) | x.ne(x)
    return extreme, x.positions(dim).where(reached, x.shape[dim]).reduce("amin", dim)


def _register_extreme(name: str, of_two: Callable[[Term, Term], Term]) -> None:
    @rule(name)
    def extreme(out: Term, x: Term, other: Term | int | None = None, *_: Any) -> Any:
        if isinstance(other, Term):
            return of_two(out.coerce(x), out.coerce(other))
        if x.dtype == torch.bool:
            return None
        return x.reduce(f"a{name}", None) if other is None else _first_extreme(f"a{name}", x, other)

    @rule(f"arg{name}")
    def position(out: Term, x: Term, dim: int | None = None, *_: Any) -> Term:
        return _first_extreme(f"a{name}", x, dim)[1]


_register_extreme("max", maximum)
_register_extreme("min", minimum)
