"""Operators that make tensors or move their entries."""

from collections.abc import Sequence
from typing import Any

import torch

from ...ir.term import Scalar, Term, TermLike
from ...windows import Window
from .table import rule


@rule(
    *("zeros", "zeros_like", "new_zeros", "zero"),
    *("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"),
    accepts="any dtype",
)
def zeros(out: Term, *_: Any, **__: Any) -> Term:
    return out.filled(0)


@rule("ones", "ones_like", "new_ones", accepts="any dtype")
def ones(out: Term, *_: Any, **__: Any) -> Term:
    return out.filled(1)


@rule("full", "full_like", "new_full", "fill", "scalar_tensor", accepts="any dtype")
def full(out: Term, *args: TermLike, **_: Any) -> Term:
    return out.filled(args[-1])


@rule("clone", "_to_copy", "lift_fresh_copy", accepts="any dtype")
def same(out: Term, x: Term, **_: Any) -> Term:
    return x


@rule("copy", accepts="any dtype")
def copy(out: Term, _destination: Term, source: TermLike, *_: Any) -> Term:
    return out.filled(source)


@rule("arange")
def arange(out: Term, *bounds: Scalar, **_: Any) -> Term:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    exact = torch.float64 if out.dtype.is_floating_point else torch.int64
    return out.positions(0).to(exact) * step + start


@rule("eye")
def eye(out: Term, *_: Any, **__: Any) -> Term:
    return out.positions(0).eq(out.positions(1))


@rule("tril")
def lower_triangle(out: Term, x: Term, diagonal: int = 0) -> Term:
    return x.where(x.positions(-1) - x.positions(-2) <= diagonal, 0)


@rule("triu")
def upper_triangle(out: Term, x: Term, diagonal: int = 0) -> Term:
    return x.where(x.positions(-1) - x.positions(-2) >= diagonal, 0)


@rule("cat", accepts="any dtype")
def concatenate(out: Term, parts: Sequence[Term], dim: int = 0) -> Term:
    return _joined(out, dim, [(part, part.shape[dim]) for part in parts if part.count(None)])


@rule("stack", accepts="any dtype")
def stack(out: Term, parts: Sequence[Term], dim: int = 0) -> Term:
    return _joined(out, dim, [(part, 1) for part in parts])


def _joined(out: Term, axis: int, parts: Sequence[tuple[Term, int]]) -> Term:
    pieces, start = [], 0
    for part, length in parts:
        pieces.append((part, out.window.narrow(axis, start, length)))
        start += length
    return out.filled(0).put(pieces)


def _padded(out: Term, piece: Term, window: Window) -> Term:
    # As a sum, so that the gradients of several slices merge into one node.
    return out.filled(0).put([(piece, window)], accumulate=True)


@rule("slice_backward", accepts="any dtype")
def slice_backward(
    out: Term, grad: Term, _shape: Any, dim: int, start: int, end: int, step: int
) -> Term:
    start = slice(start, end, step).indices(out.shape[dim])[0]
    return _padded(out, grad, out.window.narrow(dim, start, grad.shape[dim], step))


@rule("select_backward", accepts="any dtype")
def select_backward(out: Term, grad: Term, _shape: Any, dim: int, index: int) -> Term:
    return _padded(out, grad, out.window.narrow(dim, index % out.shape[dim], 1))


@rule("diagonal_backward", accepts="any dtype")
def diagonal_backward(out: Term, grad: Term, _shape: Any, offset: int, a: int, b: int) -> Term:
    return _padded(out, grad, out.window.diagonal(offset, a, b))


@rule("diag_embed", accepts="any dtype")
def diagonal_matrix(out: Term, x: Term, offset: int = 0, a: int = -2, b: int = -1) -> Term:
    return _padded(out, x, out.window.diagonal(offset, a, b))


@rule("diagonal_copy")
def diagonal(out: Term, x: Term, offset: int = 0, a: int = 0, b: int = 1) -> Term:
    return x.view(x.window.diagonal(offset, a, b))


@rule("slice_scatter")
def with_slice(
    out: Term,
    x: Term,
    piece: Term,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Term:
    start = slice(start, end, step).indices(x.shape[dim])[0]
    return x.put([(piece, x.window.narrow(dim, start, piece.shape[dim], step))])


@rule("select_scatter")
def with_selection(out: Term, x: Term, piece: Term, dim: int, index: int) -> Term:
    return x.put([(piece, x.window.narrow(dim, index % x.shape[dim], 1))])


@rule("diagonal_scatter")
def with_diagonal(out: Term, x: Term, piece: Term, offset: int = 0, a: int = 0, b: int = 1) -> Term:
    return x.put([(piece, x.window.diagonal(offset, a, b))])


@rule("block_diag")
def block_diagonal(out: Term, blocks: Sequence[Term]) -> Term:
    pieces, top, left = [], 0, 0
    for block in blocks:
        rows, columns = (1, 1, *block.shape)[-2:]
        pieces.append((block, out.window.narrow(0, top, rows).narrow(1, left, columns)))
        top, left = top + rows, left + columns
    return out.filled(0).put(pieces)


@rule("unfold_backward")
def unfold_backward(out: Term, grad: Term, _shape: Any, dim: int, size: int, step: int) -> Any:
    if not out.shape:
        return None
    dim %= len(out.shape)
    pieces = [
        (grad.view(grad.window.narrow(-1, i, 1)), out.window.narrow(dim, i, grad.shape[dim], step))
        for i in range(size)
    ]
    return out.filled(0).put(pieces, accumulate=True)


@rule("constant_pad_nd", accepts="any dtype")
def pad(out: Term, x: Term, widths: Sequence[int], value: TermLike = 0) -> Term:
    source, target = x.window, out.window
    for count, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        length = max(x.shape[-count] + min(before, 0) + min(after, 0), 0)  # a negative width cuts
        source = source.narrow(-count, max(-before, 0), length)
        target = target.narrow(-count, max(before, 0), length)
    return out.filled(value).put([(x.view(source), target)])


@rule("roll", accepts="any dtype")
def roll(out: Term, x: Term, shifts: Sequence[int], dims: Sequence[int] = ()) -> Term:
    if not dims:
        x, dims = x.reshape(x.count(None)), (0,)
    for shift, dim in zip(shifts, dims, strict=True):
        length = x.shape[dim]
        tail = shift % max(length, 1)
        parts = (length - tail, tail), (0, length - tail)
        x = _joined(x, dim, [(x.view(x.window.narrow(dim, at, n)), n) for at, n in parts])
    return x


@rule("repeat", accepts="any dtype")
def repeat(out: Term, x: Term, counts: Sequence[int]) -> Term:
    window = x.window.expand((1,) * (len(counts) - len(x.shape)) + x.shape)
    shape = tuple(n for pair in zip(counts, window.shape, strict=True) for n in pair)
    return x.view(Window(shape, tuple(s for stride in window.strides for s in (0, stride))))


@rule("linspace", accepts="floats")
def linspace(out: Term, start: TermLike, end: TermLike, steps: int, **_: Any) -> Term:
    first, last, i = out.coerce(start), out.coerce(end), out.coerce(out.positions(0))
    step = (last - first) / max(steps - 1, 1)
    return (first + step * i).where(i < max(steps // 2, 1), last - step * (steps - 1 - i))
