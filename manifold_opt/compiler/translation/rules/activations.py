"""Activations, and the operators that autograd uses for their derivatives."""

import math

from ...ir.term import Term, TermLike
from .arithmetic import clamp
from .structure import concatenate
from .table import formula

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@formula("sigmoid")
def sigmoid(x: Term) -> Term:
    return 1 / (1 + (-x).apply("exp"))


# In each derivative the factor that multiplies `grad` is formed first, so that it can be hoisted.
@formula("sigmoid_backward")
def sigmoid_backward(grad: Term, y: Term) -> Term:
    return grad * ((1 - y) * y)


@formula("tanh_backward")
def tanh_backward(grad: Term, y: Term) -> Term:
    return grad * (1 - y * y)


@formula("silu")
def silu(x: Term) -> Term:
    return x * sigmoid(x)


@formula("silu_backward")
def silu_backward(grad: Term, x: Term) -> Term:
    s = sigmoid(x)
    return grad * (s * (1 + x * (1 - s)))


@formula("relu")
def relu(x: Term) -> Term:
    return x.apply("maximum", 0)


@formula("threshold")
def threshold(x: Term, limit: Term, value: Term) -> Term:
    return value.where(x <= limit, x)


@formula("threshold_backward")
def threshold_backward(grad: Term, x: Term, limit: Term) -> Term:
    return x.coerce(0).where(x <= limit, grad)


@formula("leaky_relu")
def leaky_relu(x: Term, slope: TermLike = 0.01) -> Term:
    return x.where(x > 0, x * slope)


@formula("leaky_relu_backward")
def leaky_relu_backward(grad: Term, x: Term, slope: Term, _is_result: bool) -> Term:
    return grad * x.coerce(1).where(x > 0, slope)


@formula("hardtanh")
def hardtanh(x: Term, low: TermLike = -1, high: TermLike = 1) -> Term:
    return clamp(x, x.coerce(low), x.coerce(high))


@formula("hardtanh_backward")
def hardtanh_backward(grad: Term, x: Term, low: Term, high: Term) -> Term:
    return grad.where((x > low) & (x < high), 0)


@formula("elu")
def elu(x: Term, alpha: TermLike = 1, scale: TermLike = 1, input_scale: TermLike = 1) -> Term:
    return x.where(x > 0, (x * input_scale).apply("expm1") * alpha) * scale


@formula("elu_backward")
def elu_backward(
    grad: Term, alpha: Term, scale: Term, input_scale: Term, is_result: bool, x: Term
) -> Term:
    floor = alpha * scale
    slope = x + floor if is_result else floor * (x * input_scale).apply("exp")
    return grad * (input_scale * slope).where(x <= 0, scale)


@formula("celu")
def celu(x: Term, alpha: TermLike = 1) -> Term:
    return elu(x, alpha, 1, 1 / x.coerce(alpha))


@formula("_prelu_kernel")
def prelu(x: Term, slope: Term) -> Term:
    return leaky_relu(x, slope)


@formula("_prelu_kernel_backward")
def prelu_backward(grad: Term, x: Term, slope: Term) -> tuple[Term, Term]:
    return leaky_relu_backward(grad, x, slope, False), x.coerce(0).where(x > 0, x * grad)


@formula("hardsigmoid")
def hardsigmoid(x: Term) -> Term:
    return hardtanh(x + 3, 0, 6) / 6


@formula("hardswish")
def hardswish(x: Term) -> Term:
    return x * hardsigmoid(x)


@formula("hardswish_backward")
def hardswish_backward(grad: Term, x: Term) -> Term:
    return x.coerce(0).where(x <= -3, grad * (x / 3 + 0.5).where(x < 3, 1))


@formula("hardshrink")
def hardshrink(x: Term, limit: TermLike = 0.5) -> Term:
    return shrink_backward(x, x, limit)


@formula("softshrink")
def softshrink(x: Term, limit: TermLike = 0.5) -> Term:
    return x - hardtanh(x, -x.coerce(limit), limit)


@formula("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Term, x: Term, limit: TermLike) -> Term:
    return x.coerce(0).where(abs(x) <= limit, grad)


def _halves(x: Term, dim: int) -> tuple[Term, Term]:
    half = x.shape[dim] // 2
    return x.view(x.window.narrow(dim, 0, half)), x.view(x.window.narrow(dim, half, half))


@formula("glu")
def glu(x: Term, dim: int = -1) -> Term:
    signal, gate = _halves(x, dim)
    return signal * sigmoid(gate)


@formula("glu_backward")
def glu_backward(grad: Term, x: Term, dim: int) -> Term:
    signal, gate = _halves(x, dim)
    s = sigmoid(gate)
    return concatenate(x, [grad * s, grad * ((1 - s) * s * signal)], dim)


@formula("softplus")
def softplus(x: Term, beta: TermLike = 1, limit: TermLike = 20) -> Term:
    return x.where(x * beta > limit, (x * beta).apply("exp").apply("log1p") / beta)


@formula("softplus_backward")
def softplus_backward(grad: Term, x: Term, beta: Term, limit: Term) -> Term:
    return grad * x.coerce(1).where(x * beta > limit, sigmoid(x * beta))


def log_sigmoid(x: Term) -> Term:
    return x.apply("minimum", 0) - (-abs(x)).apply("exp").apply("log1p")


@formula("log_sigmoid_forward")
def log_sigmoid_forward(x: Term) -> tuple[Term, Term]:
    return log_sigmoid(x), (-abs(x)).apply("exp")


@formula("log_sigmoid_backward")
def log_sigmoid_backward(grad: Term, x: Term, _buffer: Term) -> Term:
    return grad * sigmoid(-x)


@formula("mish")
def mish(x: Term) -> Term:
    return x * x.apply("exp").apply("log1p").apply("tanh")


@formula("mish_backward")
def mish_backward(grad: Term, x: Term) -> Term:
    gate = x.apply("exp").apply("log1p").apply("tanh")
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


def _gelu_gate(x: Term, approximate: str) -> Term:
    """A function from -1 to 1."""
    if approximate == "tanh":
        return (_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x))).apply("tanh")
    return (x * math.sqrt(0.5)).apply("erf")


@formula("gelu")
def gelu(x: Term, approximate: str = "none") -> Term:
    return 0.5 * x * (1 + _gelu_gate(x, approximate))


@formula("gelu_backward")
def gelu_backward(grad: Term, x: Term, approximate: str = "none") -> Term:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = (1 - gate * gate) * (1 + 3 * _GELU_CUBIC * (x * x))
    else:
        slope = (-0.5 * (x * x)).apply("exp")
    return grad * (0.5 * (1 + gate + _GELU_SCALE * x * slope))
