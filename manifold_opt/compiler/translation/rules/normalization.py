"""Batch normalisation, which instance normalisation also uses. Channels are axis 1."""

import itertools
from collections.abc import Sequence

from ...ir.term import Term
from .reductions import mean
from .table import formula

MAX_ENTRIES = 2**20  # a larger input stays with torch, whose kernel has threads


def _other_axes(x: Term) -> list[int]:
    return [0, *range(2, len(x.shape))]


def _by_channel(x: Term, *vectors: Term | None) -> list[Term | None]:
    return [v and v.reshape(1, x.shape[1], *[1] * (len(x.shape) - 2)) for v in vectors]


@formula("native_batch_norm")
def batch_norm(
    x: Term,
    weight: Term | None,
    bias: Term | None,
    running_mean: Term | None,
    running_variance: Term | None,
    is_training: bool,
    momentum: Term,
    epsilon: Term,
) -> list[Term] | None:
    """Gives the new running statistics, if there are any, before the operator's own results."""
    if not 0 < x.value.size <= MAX_ENTRIES:
        return None
    axes = _other_axes(x)
    weight, bias, *running = _by_channel(x, weight, bias, running_mean, running_variance)
    if is_training:
        centre = mean(x, axes)
        variance = mean((x - centre) * (x - centre), axes)
        unbiased = variance * x.count(axes) / (x.count(axes) - 1)
        pairs = zip(running, (centre, unbiased), strict=True)
        running = [old and momentum * new + (1 - momentum) * old for old, new in pairs]
    elif running[0] and running[1]:
        centre, variance = running[0], running[1]
    else:
        return None
    scale = 1 / (variance + epsilon).apply("sqrt")
    y = (x - centre) * (scale * (weight or 1)) + (bias or 0)
    return [*filter(None, running), y, centre, scale]


@formula("native_batch_norm_backward")
def batch_norm_backward(
    grad: Term,
    x: Term,
    weight: Term | None,
    running_mean: Term | None,
    running_variance: Term | None,
    centre: Term | None,
    scale: Term | None,
    is_training: bool,
    epsilon: Term,
    wanted: Sequence[bool],
) -> list[Term] | None:
    if not is_training:
        centre = running_mean
        scale = running_variance and 1 / (running_variance + epsilon).apply("sqrt")
    weight, centre, scale = _by_channel(x, weight, centre, scale)
    if not (centre and scale and 0 < x.value.size <= MAX_ENTRIES):
        return None
    axes, centred = _other_axes(x), x - centre
    total, moment = grad.reduce("sum", axes), (grad * centred).reduce("sum", axes) * scale
    if is_training:
        grad = grad - total / x.count(axes) - centred * (moment * scale / x.count(axes))
    return list(itertools.compress((grad * (scale * (weight or 1)), moment, total), wanted))
