"""Arithmetic, comparisons and elementary functions."""

import math
from collections.abc import Callable

import torch

from ...ir.program import LOGIC, REAL_FUNCTIONS
from ...ir.term import Scalar, Term, TermLike
from .table import formula, rule


def _primitive(op: str) -> Callable[..., Term | None]:
    def apply(x: Term, *others: Term, **options: object) -> Term | None:
        return None if any(options.values()) else x.apply(op, *others)

    return apply


for _op in REAL_FUNCTIONS - {"pow", "div"}:
    formula(_op)(_primitive(_op))
for _op in ("neg", "abs"):
    formula(_op, accepts="numbers")(_primitive(_op))


def _logic(op: str) -> Callable[..., Term | None]:
    def apply(x: Term, *others: Term) -> Term:
        if x.dtype == torch.bool:
            return x.apply(op, *others)
        return x.apply(op.replace("logical", "bitwise"), *others) if others else -1 - x

    return apply


def _on_masks(op: str) -> Callable[..., Term]:
    return lambda out, x, *others: x.to(torch.bool).apply(op, *others)


for _op in LOGIC:
    formula(_op.replace("logical", "bitwise"), accepts="numbers")(_logic(_op))
    rule(_op)(_on_masks(_op))


@rule("bitwise_right_shift")
def shift_right(out: Term, x: TermLike, count: TermLike) -> Term | None:
    # C leaves any other shift undefined.
    if isinstance(count, Scalar) and 0 <= count.recorded < 8 * out.dtype.itemsize:
        return out.coerce(x).apply("bitwise_right_shift", count.bake())
    return None


@formula("add", accepts="numbers")
def add(a: Term, b: Term, alpha: TermLike = 1) -> Term:
    return a + b * alpha


@formula("sub", accepts="numbers")
def subtract(a: Term, b: Term, alpha: TermLike = 1) -> Term:
    return a - b * alpha


@formula("rsub", accepts="numbers")
def subtract_from(a: Term, b: Term, alpha: TermLike = 1) -> Term:
    return b - a * alpha


@formula("mul", accepts="numbers")
def multiply(a: Term, b: Term) -> Term:
    return a * b


@formula("div")
def divide(a: Term, b: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return (a / b).apply("trunc") if rounding_mode else a / b


@formula("floor_divide")
def floor_divide(a: Term, b: Term) -> Term:
    # Not the floor of a / b, which may have been rounded up to a whole number.
    rest = a.apply("fmod", b)
    return (((a - rest) / b).apply("round") - _wraps(rest, b)).where(b.ne(0), a / b)


def _wraps(rest: Term, divisor: Term) -> Term:
    return rest.ne(0) & (rest < 0).apply("logical_xor", divisor < 0)


@formula("addcmul")
def add_product(x: Term, a: Term, b: Term, value: TermLike = 1) -> Term:
    return x + a * value * b


@formula("addcdiv")
def add_quotient(x: Term, a: Term, b: Term, value: TermLike = 1) -> Term:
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
def power(out: Term, base: TermLike, exponent: TermLike) -> Term:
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
    return (rest + b).where(_wraps(rest, b), rest)


@formula("deg2rad")
def radians(x: Term) -> Term:
    return x * math.radians(1)


@formula("rad2deg")
def degrees(x: Term) -> Term:
    return x * math.degrees(1)


@formula("sinc")
def sinc(x: Term) -> Term:
    return ((math.pi * x).apply("sin") / (math.pi * x)).where(x.ne(0), 1)


@formula("logaddexp")
def log_add_exp(a: Term, b: Term, exp: str = "exp", scale: float = 1) -> Term:
    total = a.apply("maximum", b) + (-abs(a - b)).apply(exp).apply("log1p") * scale
    return a.where(a.eq(b) & abs(a).eq(math.inf), total)


@formula("logaddexp2")
def log_add_exp2(a: Term, b: Term) -> Term:
    return log_add_exp(a, b, "exp2", math.log2(math.e))


@formula("xlogy")
def x_log_y(x: Term, y: Term, log: str = "log") -> Term:
    return (x * y.apply(log)).where(x.ne(0) | y.ne(y), 0)


@formula("special_xlog1py")
def x_log1p_y(x: Term, y: Term) -> Term:
    return x_log_y(x, y, "log1p")


@formula("special_entr")
def entropy(x: Term) -> Term:
    return x.coerce(-math.inf).where(x < 0, x_log_y(-x, x))


@formula("logit")
def logit(x: Term, margin: Term | None = None) -> Term:
    x = x if margin is None else maximum(minimum(x, 1 - margin), margin).where(margin >= 0, x)
    return (x / (1 - x)).apply("log")


@formula("logit_backward")
def logit_backward(grad: Term, x: Term, margin: Term | None = None) -> Term:
    margin = margin or x.coerce(-1)  # a negative one means none
    low, outside = margin.apply("maximum", 0), x.coerce(math.nan).where(margin < 0, 0)
    return outside.where((x < low) | (x > 1 - low), grad / (x * (1 - x)))


@formula("maximum", "clamp_min", accepts="numbers")
def maximum(a: Term, b: Term) -> Term:
    return a | b if a.dtype == torch.bool else a.apply("maximum", b)


@formula("minimum", "clamp_max", accepts="numbers")
def minimum(a: Term, b: Term) -> Term:
    return a & b if a.dtype == torch.bool else a.apply("minimum", b)


@formula("fmax")
def maximum_without_nan(a: Term, b: Term) -> Term:
    return a.where((a > b) | b.ne(b), b)


@formula("fmin")
def minimum_without_nan(a: Term, b: Term) -> Term:
    return a.where((a < b) | b.ne(b), b)


@formula("heaviside")
def step(x: Term, at_zero: Term) -> Term:
    return at_zero.where(x.eq(0), x > 0)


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


@rule("isposinf")
def is_plus_infinity(out: Term, x: Term) -> Term | None:
    return x.eq(math.inf) if x.dtype.is_floating_point else None


@rule("isneginf")
def is_minus_infinity(out: Term, x: Term) -> Term | None:
    return x.eq(-math.inf) if x.dtype.is_floating_point else None


@rule("signbit")
def sign_bit(out: Term, x: Term) -> Term | None:
    return x.coerce(1).apply("copysign", x) < 0 if x.dtype.is_floating_point else None


@rule("where")
def where(out: Term, mask: Term, a: Term, b: Term) -> Term:
    return out.coerce(a).where(mask, b)


@rule("masked_fill")
def masked_fill(out: Term, x: Term, mask: Term, value: TermLike) -> Term:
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
