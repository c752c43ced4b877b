"""Functions that are recorded as equal ones whose derivatives compile better."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...helpers.hints import Hint, hinted
from .recurrences import functional_gru, small_lstm

_LONG_SEQUENCE = 64
_ATTENTIONS = F.scaled_dot_product_attention, F.multi_head_attention_forward


def _trace(input: Tensor) -> Tensor:
    # The derivative of trace scatters by an index, where that of a diagonal is a view.
    return input.diagonal().sum() if input.ndim == 2 else torch.trace(input)


def _prod(input: Tensor, dim: int | None = None, keepdim: bool = False, **options: Any) -> Tensor:
    # The derivative of prod runs on cumulative products, to be safe at zeros. Halving is as safe.
    if options or not input.requires_grad or input.numel() < 2:
        return torch.prod(input, *(() if dim is None else (dim, keepdim)), **options)
    x, axis = (input.flatten(), 0) if dim is None else (input, dim)
    while (length := x.shape[axis]) > 1:
        half = length // 2
        pairs = x.narrow(axis, 0, half) * x.narrow(axis, half, half)
        x = torch.cat([pairs, x.narrow(axis, -1, 1)], axis) if length % 2 else pairs
    return (x if keepdim else x.squeeze(axis)).clone()


def _with_second_derivative(det: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """While it is recorded, torch differentiates det by a formula whose own derivative is wrong."""

    def substitute(*args: Any, **kwargs: Any) -> Tensor:
        value = det(*args, **kwargs)
        if not value.requires_grad:
            return value
        A = (*args, *kwargs.values())[0]
        if not A.numel():
            return value
        # The derivative of slogdet inverts, so a singular matrix is nudged by roundoff.
        n, is_singular = A.shape[-1], torch.linalg.slogdet(A.detach()).sign == 0
        size = A.detach().abs().amax((-2, -1))
        nudge = is_singular * size.where(size > 0, 1) * (n * torch.finfo(A.dtype).eps)
        sign, log = torch.linalg.slogdet(A + nudge[..., None, None] * torch.eye(n, device=A.device))
        smooth = sign * log.exp()
        return value.detach() + (smooth - smooth.detach())

    return substitute


def _with_masked_derivative(extreme: Callable[..., Any]) -> Callable[..., Any]:
    """The derivative of max or min along an axis scatters by an index, where a mask will do."""

    def substitute(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = extreme(input, *args, **kwargs)
        dim = args[0] if args else kwargs.get("dim")
        if not (isinstance(dim, int) and input.requires_grad and input.ndim):
            return result
        x, shape = input.movedim(dim, -1), result.values.shape
        chosen = torch.arange(x.shape[-1], device=x.device) == result.indices.view(*x.shape[:-1], 1)
        return type(result)((x.where(chosen, 0).sum(-1).view(shape), result.indices))

    return substitute


def _unfused(attention: Callable[..., Any]) -> Callable[..., Any]:
    """The fused kernels of attention have no second derivative."""

    def substitute(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):
            return attention(*args, **kwargs)

    return substitute


def _fused_if_large(attention: Callable[..., Any]) -> Callable[..., Any]:
    """On the CPU. The fused kernel never holds all scores, and those grow as the length squared."""

    def substitute(*args: Any, **kwargs: Any) -> Any:
        query, key = (*args, *(kwargs[name] for name in ("query", "key") if name in kwargs))[:2]
        length = key.shape[-2 if attention is F.scaled_dot_product_attention else 0]
        is_large = query.is_cpu and length >= _LONG_SEQUENCE
        return (attention if is_large else _unfused(attention))(*args, **kwargs)

    return substitute


def _without_cudnn(function: Callable[..., Any]) -> Callable[..., Any]:
    """cuDNN's ops give scratch space as a result, and its size follows their inputs' strides."""

    def substitute(*args: Any, **kwargs: Any) -> Any:
        was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            return function(*args, **kwargs)
        finally:
            torch.backends.cudnn.enabled = was_enabled

    return substitute


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    # torch's own reads the labels on the host, to check them. The scatter checks them too.
    if num_classes < 1 or tensor.dtype != torch.int64:
        return F.one_hot(tensor, num_classes)
    zeros, labels = tensor.new_zeros(*tensor.shape, num_classes), tensor[..., None]
    return zeros.scatter_add(-1, labels, torch.ones_like(labels))


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    # torch's has no second derivative. Its slope, which this one keeps, is 1/6 in float32.
    if inplace or not input.requires_grad:
        return F.hardsigmoid(input, inplace)
    ramp = F.hardtanh(input, -3, 3)
    return F.hardsigmoid(input.detach()) + (ramp - ramp.detach()) * 0.1666666716337204


def _eigvalsh(*args: Any, **kwargs: Any) -> Tensor:
    # Its derivative uses each eigenvector twice, so their signs cancel.
    with hinted(Hint.ANY_SIGNS):
        return torch.linalg.eigvalsh(*args, **kwargs)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([torch.linalg.eigvalsh], _eigvalsh),
    **dict.fromkeys([torch.gru], functional_gru),
    **dict.fromkeys([torch.lstm], small_lstm),
    **dict.fromkeys([F.one_hot], _one_hot),
    **dict.fromkeys([F.hardsigmoid], _hardsigmoid),
    **dict.fromkeys([torch.trace, Tensor.trace], _trace),
    **dict.fromkeys([torch.prod, Tensor.prod], _prod),
    **{f: _with_second_derivative(f) for f in (torch.det, Tensor.det, torch.linalg.det)},
    **{f: _with_masked_derivative(f) for f in (torch.max, Tensor.max, torch.min, Tensor.min)},
    **{f: _unfused(f) for f in _ATTENTIONS},
    **{f: _without_cudnn(f) for f in (F.batch_norm, F.instance_norm, F.ctc_loss)},
    **{f: _without_cudnn(f) for f in (torch.batch_norm, torch.instance_norm, torch.ctc_loss)},
}

FOR_FIRST_ORDER = SUBSTITUTES | {f: _fused_if_large(f) for f in _ATTENTIONS}
"""Where no second derivative will be taken."""
