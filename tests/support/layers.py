"""Ordinary layers with their options, as cases for `programs.check` on any device."""

import itertools
from functools import partial

import torch
from torch.nn import functional as F

from .programs import INTEGERS, Case, Draw, closely, special_values, with_derivatives


def _cases(forms, *args):
    return [Case(name, with_derivatives(f), args, closely) for name, f in forms.items()]


def losses_on_labels(draw):
    weights, labels = draw.uniform(1, 2, 3), torch.tensor([2, 0, 1, 1, 2, 0, 0, 2])
    forms = {
        "one sample": lambda x: F.nll_loss(x[0], labels[0], weights, reduction="none"),
        "unlabelled": partial(F.cross_entropy, target=labels.where(labels > 0, -100)),
        "smoothed": partial(F.cross_entropy, target=labels, weight=weights, label_smoothing=0.2),
        "sequence": lambda x: F.cross_entropy(x.view(2, 4, 3).mT, labels.view(2, 4)),
    }
    for how, weight in ("none", weights), ("mean", weights), ("sum", None):
        loss = partial(F.cross_entropy, weight=weight, reduction=how, ignore_index=1)
        forms[how] = partial(loss, target=labels)
        forms[how, "image"] = lambda x, loss=loss: loss(x.view(2, 3, 2, 2), labels.view(2, 2, 2))
    x = draw.normal(8, 3)
    # Only the labelled score of a sample that counts may reach the loss.
    masked = x.where(F.one_hot(labels).bool() & (labels != 1)[:, None], torch.nan)
    return [
        *_cases(forms, x),
        Case("masked", lambda x: F.nll_loss(x, labels, ignore_index=1), [masked], closely),
        *_cases({"all ignored": lambda x: F.nll_loss(x, 0 * labels, ignore_index=0)}, x),
    ]


def embeddings(draw):
    tokens = Draw(torch.int64).whole(4, 9, limit=5).abs()
    forms = {
        "plain": lambda x: F.embedding(tokens, x),
        "padded": lambda x: F.embedding(tokens.T.int(), x, padding_idx=-2),
        "one token": lambda x: F.embedding(tokens[0, 0], x),
    }
    return _cases(forms, draw.normal(6, 3))


def batch_norms(draw):
    mean, variance = draw.normal(3), draw.uniform(1, 2, 3)

    def tracked(x, weight, bias, *, training, layer=F.batch_norm):
        running = mean.clone(), variance.clone()
        return layer(x, *running, weight, bias, training, 0.3, 0.1), *running

    forms = {
        "training": partial(tracked, training=True),
        "eval": partial(tracked, training=False),
        "matrix": lambda x, w, b: tracked(x[:, :, 0, 0], w, b, training=True),
        "not affine": lambda x, w, b: tracked(x.flatten(2), None, None, training=True),
        "untracked": lambda x, w, b: F.batch_norm(x.mT, None, None, w, None, True),
        "first layer": lambda x, w, b: tracked(x.detach(), w, b, training=True),
        "instance": partial(tracked, training=True, layer=F.instance_norm),
    }
    x, weight, bias = draw.normal(5, 3, 2, 4), draw.normal(3), draw.normal(3)
    return _cases(forms, x, weight, bias)


def flips(draw):
    forms = {dims: partial(torch.flip, dims=dims) for dims in [(0,), (-1,), (2, 0, 1), ()]}
    forms["scalar"] = lambda x: x[0, 0, 0].flip(0)
    others = [Draw(dtype).whole(3, 5) for dtype in (*INTEGERS, torch.bool)]
    return _cases(forms, draw.normal(19, 1, 3)) + [Case(x.dtype, torch.fliplr, [x]) for x in others]


def cumulative_sums(draw):
    forms = {dim: partial(torch.cumsum, dim=dim) for dim in (0, 1, -1)}
    forms["strided"] = lambda x: x[::2, 0].expand(2, -1, -1).mT.cumsum(2)
    others = [Draw(dtype).whole(3, 5) for dtype in (*INTEGERS, torch.bool)]
    others += [special_values(draw.dtype)[None], draw.normal(2, 3000)]
    exact = itertools.product(others, (0, 1))
    cases = [Case((x.dtype, x.shape, dim), torch.cumsum, [x, dim]) for x, dim in exact]
    return cases + _cases(forms, draw.normal(19, 2, 3))
