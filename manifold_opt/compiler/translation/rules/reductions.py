"""Reductions, and what is built from them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from ...ir.term import Scalar, Term, literal
from .arithmetic import maximum, minimum
from .table import formula, rule

Dim: TypeAlias = int | Sequence[int] | None

_ON_MASKS = {"sum": "any", "amax": "any", "any": "any", "prod": "all", "amin": "all", "all": "all"}


def _plain(op: str) -> Callable[..., Term]:
    def reduce(x: Term, dim: Dim = None, *_: Any, **__: Any) -> Term:
        if op in ("any", "all") and dim == ():  # for these two alone, () means no axis
            return x
        return x.reduce(_ON_MASKS[op] if x.dtype == torch.bool else op, dim)

    return reduce


for _op in _ON_MASKS:
    formula(_op, accepts="numbers")(_plain(_op))


@formula("aminmax", accepts="numbers")
def both_extremes(x: Term, dim: Dim = None, **_: Any) -> tuple[Term, Term]:
    return _plain("amin")(x, dim), _plain("amax")(x, dim)


@rule("count_nonzero")
def count_nonzero(out: Term, x: Term, dim: Dim = None) -> Term:
    return out.coerce(x.to(torch.bool)).reduce("sum", dim)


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


@formula("var_mean")
def variance_and_mean(x: Term, dim: Dim = None, **options: Any) -> tuple[Term, Term]:
    return variance(x, dim, **options), mean(x, dim)


@formula("std_mean")
def deviation_and_mean(x: Term, dim: Dim = None, **options: Any) -> tuple[Term, Term]:
    return deviation(x, dim, **options), mean(x, dim)


@formula("native_layer_norm")
def layer_norm(
    x: Term, shape: Sequence[int], weight: Term | None, bias: Term | None, epsilon: Term
) -> tuple[Term, Term, Term]:
    dim = range(-len(shape), 0)
    centre = mean(x, dim)
    centred = x - centre
    scale = 1 / (mean(centred * centred, dim) + epsilon).apply("sqrt")
    return centred * scale * (weight or 1) + (bias or 0), centre, scale


@formula("native_layer_norm_backward")
def layer_norm_backward(
    grad: Term,
    x: Term,
    shape: Sequence[int],
    centre: Term,
    scale: Term,
    weight: Term | None,
    _bias: Term | None,
    wanted: Sequence[bool],
) -> list[Term]:
    dim, batch = range(-len(shape), 0), range(len(x.shape) - len(shape))
    unit, weighted = (x - centre) * scale, grad * (weight or 1)
    gradients = (
        (weighted - mean(weighted, dim) - unit * mean(weighted * unit, dim)) * scale,
        (grad * unit).reduce("sum", batch),
        grad.reduce("sum", batch),
    )
    return list(itertools.compress(gradients, wanted))


_SPECIAL_NORMS: dict[float, Callable[[Term, Dim], Term]] = {
    0: lambda x, dim: x.coerce(x.ne(0)).reduce("sum", dim),
    1: lambda x, dim: abs(x).reduce("sum", dim),
    2: lambda x, dim: (x * x).reduce("sum", dim).apply("sqrt"),
    math.inf: lambda x, dim: abs(x).reduce("amax", dim),
    -math.inf: lambda x, dim: abs(x).reduce("amin", dim),
}


@rule("linalg_vector_norm", "norm", accepts="floats")
def norm(
    out: Term, x: Term, order: Scalar | float | None = 2, dim: Dim = None, *_: Any, **__: Any
) -> Term:
    x, order = out.coerce(x), 2 if order is None else order
    if not isinstance(order, Scalar) or order.recorded in _SPECIAL_NORMS:
        return _SPECIAL_NORMS[literal(order)](x, dim)
    p = x.coerce(order)
    result = abs(x).apply("pow", p).reduce("sum", dim).apply("pow", 1 / p)
    # The order is an input, so a later run may bring one at which this formula fails.
    for limit in (0, math.inf, -math.inf):
        result = result.where(p.ne(limit), _SPECIAL_NORMS[limit](x, dim))
    return result


@rule("dist", accepts="floats")
def distance(out: Term, a: Term, b: Term, order: Scalar | float = 2) -> Term:
    return norm(out, out.coerce(a) - b, order)


@formula("logsumexp")
def log_sum_exp(x: Term, dim: Dim, *_: Any) -> Term:
    peak = x.reduce("amax", dim)
    peak = peak.where(abs(peak).ne(math.inf), 0)
    return (x - peak).apply("exp").reduce("sum", dim).apply("log") + peak


@formula("_softmax")
def softmax(x: Term, dim: int, _half_to_float: bool) -> Term:
    weights = (x - x.reduce("amax", dim)).apply("exp")
    return weights / weights.reduce("sum", dim)


@formula("_safe_softmax")
def safe_softmax(x: Term, dim: int, dtype: torch.dtype | None = None) -> Term | None:
    """That of attention, which gives zeros where a mask has left nothing."""
    if dtype not in (None, x.value.dtype):
        return None
    return softmax(x, dim, False).where(x.reduce("amax", dim).ne(-math.inf), 0)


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
