"""Activations and losses, and the operators that autograd uses for their derivatives."""

import math

from .arithmetic import clamp
from .table import formula
from .term import Operand, Term

_NO_REDUCTION, _MEAN = 0, 1  # torch's codes; the third is the sum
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
def leaky_relu(x: Term, slope: Operand = 0.01) -> Term:
    return x.where(x > 0, x * slope)


@formula("leaky_relu_backward")
def leaky_relu_backward(grad: Term, x: Term, slope: Term, _is_result: bool) -> Term:
    return grad * x.coerce(1).where(x > 0, slope)


@formula("hardtanh")
def hardtanh(x: Term, low: Operand = -1, high: Operand = 1) -> Term:
    return clamp(x, x.coerce(low), x.coerce(high))


@formula("hardtanh_backward")
def hardtanh_backward(grad: Term, x: Term, low: Term, high: Term) -> Term:
    return grad.where((x > low) & (x < high), 0)


@formula("elu")
def elu(x: Term, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Term:
    return x.where(x > 0, (x * input_scale).apply("expm1") * alpha) * scale


@formula("elu_backward")
def elu_backward(
    grad: Term, alpha: Term, scale: Term, input_scale: Term, is_result: bool, x: Term
) -> Term:
    floor = alpha * scale
    slope = x + floor if is_result else floor * (x * input_scale).apply("exp")
    return grad * (input_scale * slope).where(x <= 0, scale)


@formula("softplus")
def softplus(x: Term, beta: Operand = 1, limit: Operand = 20) -> Term:
    return x.where(x * beta > limit, (x * beta).apply("exp").apply("log1p") / beta)


@formula("softplus_backward")
def softplus_backward(grad: Term, x: Term, beta: Term, limit: Term) -> Term:
    return grad * x.coerce(1).where(x * beta > limit, sigmoid(x * beta))


def _log_sigmoid(x: Term) -> Term:
    return x.apply("minimum", 0) - (-abs(x)).apply("exp").apply("log1p")


@formula("log_sigmoid_forward")
def log_sigmoid(x: Term) -> tuple[Term, Term]:
    return _log_sigmoid(x), (-abs(x)).apply("exp")


@formula("log_sigmoid_backward")
def log_sigmoid_backward(grad: Term, x: Term, _buffer: Term) -> Term:
    return grad * sigmoid(-x)


@formula("mish")
def mish(x: Term) -> Term:
    return x * x.apply("exp").apply("log1p").apply("tanh")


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


def _reduced(losses: Term, reduction: int) -> Term:
    if reduction == _NO_REDUCTION:
        return losses
    return losses.reduce("sum", None) / (losses.count(None) if reduction == _MEAN else 1)


def _share(grad: Term, x: Term, reduction: int) -> Term:
    return grad / x.count(None) if reduction == _MEAN else grad


@formula("mse_loss")
def mse_loss(x: Term, target: Term, reduction: int = _MEAN) -> Term:
    error = x - target
    return _reduced(error * error, reduction)


@formula("mse_loss_backward")
def mse_loss_backward(grad: Term, x: Term, target: Term, reduction: int) -> Term:
    return 2 * _share(grad, x, reduction) * (x - target)


@formula("huber_loss")
def huber_loss(x: Term, target: Term, reduction: int = _MEAN, delta: Operand = 1.0) -> Term:
    error, delta = abs(x - target), x.coerce(delta)
    losses = (0.5 * error * error).where(error < delta, delta * (error - 0.5 * delta))
    return _reduced(losses, reduction)


@formula("huber_loss_backward")
def huber_loss_backward(grad: Term, x: Term, target: Term, reduction: int, delta: Term) -> Term:
    return _share(grad, x, reduction) * clamp(x - target, -delta, delta)


@formula("smooth_l1_loss")
def smooth_l1_loss(x: Term, target: Term, reduction: int = _MEAN, beta: Operand = 1.0) -> Term:
    error, beta = abs(x - target), x.coerce(beta)
    return _reduced((0.5 * error * error / beta).where(error < beta, error - 0.5 * beta), reduction)


@formula("smooth_l1_loss_backward")
def smooth_l1_loss_backward(grad: Term, x: Term, target: Term, reduction: int, beta: Term) -> Term:
    one = x.coerce(1)
    return _share(grad, x, reduction) * clamp((x - target) / beta, -one, one)


@formula("binary_cross_entropy_with_logits")
def logistic_loss(
    x: Term,
    target: Term,
    weight: Term | None = None,
    positive_weight: Term | None = None,
    reduction: int = _MEAN,
) -> Term:
    log_weight = 1 if positive_weight is None else (positive_weight - 1) * target + 1
    return _reduced(((1 - target) * x - _log_sigmoid(x) * log_weight) * (weight or 1), reduction)
