"""Arithmetic, comparisons and elementary functions."""

import math
from collections.abc import Callable

import torch

from ..program import LOGIC, REAL_FUNCTIONS
from .table import formula, rule
from .term import Operand, Scalar, Term


def _primitive(op: str) -> Callable[..., Term | None]:
    def apply(x: Term, *others: Term, **options: object) -> Term | None:
        return None if any(options.values()) else x.apply(op, *others)

    return apply


for _op in REAL_FUNCTIONS - {"pow"}:
    formula(_op)(_primitive(_op))
for _op in ("neg", "abs"):
    formula(_op, accepts="numbers")(_primitive(_op))


def _logic(op: str) -> Callable[..., Term | None]:
    return lambda x, *others: x.apply(op, *others) if x.dtype == torch.bool else None


for _op in LOGIC:
    formula(_op, _op.replace("logical", "bitwise"), accepts="numbers")(_logic(_op))


@formula("add", accepts="numbers")
def add(a: Term, b: Term, alpha: Operand = 1) -> Term:
    return a + b * alpha


@formula("sub", accepts="numbers")
def subtract(a: Term, b: Term, alpha: Operand = 1) -> Term:
    return a - b * alpha


@formula("rsub", accepts="numbers")
def subtract_from(a: Term, b: Term, alpha: Operand = 1) -> Term:
    return b - a * alpha


@formula("mul", accepts="numbers")
def multiply(a: Term, b: Term) -> Term:
    return a * b


@formula("addcmul")
def add_product(x: Term, a: Term, b: Term, value: Operand = 1) -> Term:
    return x + a * value * b


@formula("addcdiv")
def add_quotient(x: Term, a: Term, b: Term, value: Operand = 1) -> Term:
    return x + a * value / b


@formula("lerp")
def interpolate(start: Term, end: Term, weight: Term) -> Term:
    gap = end - start
    return (start + weight * gap).where(abs(weight) < 0.5, end - gap * (1 - weight))


@formula("reciprocal")
def reciprocal(x: Term) -> Term:
    return 1 / x


@formula("rsqrt")
def reciprocal_root(x: Term) -> Term:
    return 1 / x.apply("sqrt")


# Any other exponent is an input, so that a sweep over it compiles once.
_LITERAL_POWERS: dict[float, Callable[[Term], Term]] = {
    0: lambda x: x.filled(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply("sqrt"),
    -0.5: reciprocal_root,
    -1: reciprocal,
}


@rule("pow", accepts="floats")
def power(out: Term, base: Operand, exponent: Operand) -> Term:
    if isinstance(exponent, Scalar) and exponent.recorded in _LITERAL_POWERS:
        return _LITERAL_POWERS[exponent.bake()](out.coerce(base))
    return out.coerce(base).apply("pow", exponent)


@formula("sign", "sgn")
def sign(x: Term) -> Term:
    return x.coerce(x > 0) - (x < 0)


@formula("frac")
def fraction(x: Term) -> Term:
    return x - x.apply("trunc")


@formula("remainder")
def remainder(a: Term, b: Term) -> Term:
    rest = a.apply("fmod", b)
    return (rest + b).where(rest.ne(0) & (rest < 0).apply("logical_xor", b < 0), rest)


@formula("sinc")
def sinc(x: Term) -> Term:
    return ((math.pi * x).apply("sin") / (math.pi * x)).where(x.ne(0), 1)


@formula("logaddexp")
def log_add_exp(a: Term, b: Term) -> Term:
    total = a.apply("maximum", b) + (-abs(a - b)).apply("exp").apply("log1p")
    return a.where(a.eq(b) & abs(a).eq(math.inf), total)


@formula("xlogy")
def x_log_y(x: Term, y: Term) -> Term:
    return (x * y.apply("log")).where(x.ne(0) | y.ne(y), 0)


@formula("maximum", "clamp_min", accepts="numbers")
def maximum(a: Term, b: Term) -> Term:
    return a | b if a.dtype == torch.bool else a.apply("maximum", b)


@formula("minimum", "clamp_max", accepts="numbers")
def minimum(a: Term, b: Term) -> Term:
    return a & b if a.dtype == torch.bool else a.apply("minimum", b)


@formula("clamp", accepts="numbers")
def clamp(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@formula("nan_to_num")
def make_finite(
    x: Term, nan: Term | None = None, high: Term | None = None, low: Term | None = None
) -> Term:
    largest = torch.finfo(x.dtype).max
    finite = x.where(x.eq(x), nan or 0).where(x.ne(math.inf), high or largest)
    return finite.where(x.ne(-math.inf), low or -largest)


@rule("isnan")
def is_nan(out: Term, x: Term) -> Term:
    return compare(out, x, x, "ne")


@rule("isinf")
def is_infinite(out: Term, x: Term) -> Term | None:
    return abs(x).eq(math.inf) if x.dtype.is_floating_point else None


@rule("where")
def where(out: Term, mask: Term, a: Term, b: Term) -> Term:
    return out.coerce(a).where(mask, b)


@rule("masked_fill")
def masked_fill(out: Term, x: Term, mask: Term, value: Operand) -> Term:
    return out.coerce(value).where(mask, x)


def compare(out: Term, a: Term, b: Term | Scalar, op: str) -> Term:
    def example(x: Term | Scalar) -> torch.Tensor:
        if isinstance(x, Scalar):
            return x.recorded
        return torch.empty((1,) if x.shape else (), dtype=x.dtype)

    dtype = torch.result_type(example(a), example(b))
    dtype = torch.int64 if dtype == torch.bool else dtype
    left, right = out.coerce(a, dtype), out.coerce(b, dtype)
    if op in ("gt", "ge"):
        return right.apply(op.replace("g", "l"), left)
    return left.apply(op, right)


def _comparison(op: str) -> Callable[..., Term]:
    return lambda out, a, b: compare(out, a, b, op)


for _op in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(_op)(_comparison(_op))
