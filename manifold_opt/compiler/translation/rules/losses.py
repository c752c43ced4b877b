"""Losses, and the operators that autograd uses for their derivatives."""

from ...ir.term import Term, TermLike
from .activations import log_sigmoid, sigmoid
from .arithmetic import clamp
from .table import formula

_NO_REDUCTION, _MEAN = 0, 1  # torch's codes; the third is the sum
# torch's bounds in the binary cross entropy. It writes the second as 1e-12 in single precision.
_LEAST_LOG, _LEAST_VARIANCE = -100, 9.999999960041972e-13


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
def huber_loss(x: Term, target: Term, reduction: int = _MEAN, delta: TermLike = 1.0) -> Term:
    error, delta = abs(x - target), x.coerce(delta)
    losses = (0.5 * error * error).where(error < delta, delta * (error - 0.5 * delta))
    return _reduced(losses, reduction)


@formula("huber_loss_backward")
def huber_loss_backward(grad: Term, x: Term, target: Term, reduction: int, delta: Term) -> Term:
    return _share(grad, x, reduction) * clamp(x - target, -delta, delta)


@formula("smooth_l1_loss")
def smooth_l1_loss(x: Term, target: Term, reduction: int = _MEAN, beta: TermLike = 1.0) -> Term:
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
    return _reduced(((1 - target) * x - log_sigmoid(x) * log_weight) * (weight or 1), reduction)


@formula("binary_cross_entropy")
def cross_entropy(
    p: Term, target: Term, weight: Term | None = None, reduction: int = _MEAN
) -> Term:
    hit, miss = (log.apply("maximum", _LEAST_LOG) for log in (p.apply("log"), (-p).apply("log1p")))
    return _reduced(((target - 1) * miss - target * hit) * (weight or 1), reduction)


@formula("binary_cross_entropy_backward")
def cross_entropy_backward(
    grad: Term, p: Term, target: Term, weight: Term | None = None, reduction: int = _MEAN
) -> Term:
    slope = (p - target) / ((1 - p) * p).apply("maximum", _LEAST_VARIANCE)
    return _share(grad, p, reduction) * (slope * (weight or 1))


@formula("soft_margin_loss")
def soft_margin_loss(x: Term, target: Term, reduction: int = _MEAN) -> Term:
    return _reduced((-x * target).apply("exp").apply("log1p"), reduction)


@formula("soft_margin_loss_backward")
def soft_margin_loss_backward(grad: Term, x: Term, target: Term, reduction: int) -> Term:
    return _share(grad, x, reduction) * (-target * sigmoid(-x * target))
