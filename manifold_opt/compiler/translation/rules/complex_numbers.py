"""Complex arithmetic as real arithmetic on pairs, so that it fuses like any other."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from ...ir.term import Scalar, Term, TermLike
from .products import product
from .table import COMPLEX_RULES, Rule, call_converted

F = TypeVar("F", bound=Callable[..., Any])


class ComplexTerm(NamedTuple):
    re: Term
    im: Term | None  # None for a real number, which spares its products

    @property
    def imag(self) -> Term:
        return self.im or self.re.coerce(0)

    def map(self, linear: Callable[[Term], Term]) -> "ComplexTerm":
        return ComplexTerm(linear(self.re), self.im and linear(self.im))

    def conj(self) -> "ComplexTerm":
        return ComplexTerm(self.re, self.im and -self.im)


def _pair(out: Term, operand: TermLike) -> ComplexTerm:
    dtype = out.value.dtype
    if isinstance(operand, Term):
        is_complex = operand.value.dtype.is_complex
    else:
        is_complex = isinstance(getattr(operand, "recorded", operand), complex)
    if not is_complex:
        return ComplexTerm(out.coerce(operand, dtype.to_real()), None)
    builder = out.builder
    re, im = builder.parts(out.coerce(operand, dtype.to_real().to_complex()).value)
    return ComplexTerm(Term(builder, re), Term(builder, im))


def _joined(out: Term, result: ComplexTerm | Term | None) -> Term | None:
    if not isinstance(result, ComplexTerm):
        return result
    return out.wrap(out.builder.pair(result.re.value, result.imag.value))


def on_pairs(*names: str) -> Callable[[F], F]:
    """A rule whose tensors and numbers all arrive as pairs."""

    def register(function: F) -> F:
        def rule(out: Term, *args: Any, **kwargs: Any) -> Term | None:
            return _joined(out, call_converted(function, _pair, out, args, kwargs))

        COMPLEX_RULES.update(dict.fromkeys(names, Rule(rule, "any dtype")))
        return function

    return register


def _bilinear(times: Callable[[Term, Term], Any], a: ComplexTerm, b: ComplexTerm) -> ComplexTerm:
    if a.im is None:
        return b.map(lambda part: times(a.re, part))
    if b.im is None:
        return a.map(lambda part: times(part, b.re))
    return ComplexTerm(times(a.re, b.re) - times(a.im, b.im), times(a.re, b.im) + times(a.im, b.re))


@on_pairs("mul")
def multiply(a: ComplexTerm, b: ComplexTerm) -> ComplexTerm:
    return _bilinear(Term.__mul__, a, b)


@on_pairs("neg")
def negate(a: ComplexTerm) -> ComplexTerm:
    return a.map(Term.__neg__)


@on_pairs("add")
def add(a: ComplexTerm, b: ComplexTerm, alpha: ComplexTerm | None = None) -> ComplexTerm:
    b = multiply(b, alpha) if alpha else b
    return ComplexTerm(a.re + b.re, a.imag + b.imag)


@on_pairs("sub")
def subtract(a: ComplexTerm, b: ComplexTerm, alpha: ComplexTerm | None = None) -> ComplexTerm:
    b = multiply(b, alpha) if alpha else b
    return ComplexTerm(a.re - b.re, a.imag - b.imag)


@on_pairs("rsub")
def subtract_from(a: ComplexTerm, b: ComplexTerm, alpha: ComplexTerm | None = None) -> ComplexTerm:
    return subtract(b, a, alpha)


@on_pairs("reciprocal")
def reciprocal(a: ComplexTerm) -> ComplexTerm:
    # Scaled, so that no square overflows or vanishes.
    size = abs(a.re).apply("maximum", abs(a.imag))
    re, im = a.re / size, a.imag / size
    factor = 1 / (size * (re * re + im * im))
    return ComplexTerm(re * factor, -im * factor)


@on_pairs("div")
def divide(a: ComplexTerm, b: ComplexTerm, **options: Any) -> ComplexTerm:
    return a.map(lambda part: part / b.re) if b.im is None else multiply(a, reciprocal(b))


on_pairs("conj_physical", "_conj_physical")(ComplexTerm.conj)


@on_pairs("complex")
def from_parts(re: ComplexTerm, im: ComplexTerm) -> ComplexTerm:
    return ComplexTerm(re.re, im.re)


@on_pairs("polar")
def from_polar(size: ComplexTerm, angle: ComplexTerm) -> ComplexTerm:
    return ComplexTerm(size.re * angle.re.apply("cos"), size.re * angle.re.apply("sin"))


@on_pairs("exp")
def exponential(a: ComplexTerm) -> ComplexTerm:
    return from_polar(ComplexTerm(a.re.apply("exp"), None), ComplexTerm(a.imag, None))


@on_pairs("abs")
def modulus(a: ComplexTerm) -> Term:
    return a.re.apply("hypot", a.imag)


@on_pairs("angle")
def angle(a: ComplexTerm) -> Term:
    return a.imag.apply("atan2", a.re)


@on_pairs("sgn")
def phase(a: ComplexTerm) -> ComplexTerm:
    size = modulus(a)
    return a.map(lambda part: (part / size).where(size.ne(0), 0))


@on_pairs("sum")
def total(a: ComplexTerm, dim: Any = None, *_: Any, **__: Any) -> ComplexTerm:
    return a.map(lambda part: part.reduce("sum", dim))


@on_pairs("mean")
def mean(a: ComplexTerm, dim: Any = None, *_: Any, **__: Any) -> ComplexTerm:
    return total(a, dim).map(lambda part: part / a.re.count(dim))


@on_pairs("dot")
def dot(a: ComplexTerm, b: ComplexTerm) -> ComplexTerm:
    return total(multiply(a, b))


@on_pairs("vdot")
def hermitian_dot(a: ComplexTerm, b: ComplexTerm) -> ComplexTerm:
    return dot(a.conj(), b)


@on_pairs("mm", "bmm", "mv")
def matrix_product(a: ComplexTerm, b: ComplexTerm) -> ComplexTerm:
    return _bilinear(lambda x, y: product(x, x, y), a, b)


def _where(out: Term, mask: Term, a: TermLike, b: TermLike) -> Term | None:
    x, y = _pair(out, a), _pair(out, b)
    return _joined(out, ComplexTerm(x.re.where(mask, y.re), x.imag.where(mask, y.imag)))


def _power(out: Term, base: TermLike, exponent: TermLike) -> Term | None:
    if not (isinstance(exponent, Scalar) and exponent.recorded in (0, 1, 2, 3)):
        return None
    result, factor = _pair(out, 1), _pair(out, base)
    for _ in range(int(exponent.bake().real)):
        result = multiply(result, factor)
    return _joined(out, result)


def _equals(out: Term, a: Term, b: TermLike) -> Term:
    widest = out.wrap(out.value.like(dtype=torch.float64)) if isinstance(b, Term) else a
    x, y = _pair(widest, a), _pair(widest, b)
    return x.re.eq(y.re) & x.imag.eq(y.imag)


COMPLEX_RULES.update(
    where=Rule(_where, "any dtype"),
    masked_fill=Rule(lambda out, x, mask, value: _where(out, mask, value, x), "any dtype"),
    pow=Rule(_power, "any dtype"),
    eq=Rule(_equals, "any dtype"),
    ne=Rule(lambda out, a, b: ~_equals(out, a, b), "any dtype"),
)
