"""Strided windows into flat memory. Every view that torch has is one."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]


class Window(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The count of elements from the first that it touches to the last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((length - 1) * stride for length, stride in steps) if self.size else 0

    def canonical(self) -> "Window":
        """With stride 0 on axes of length 1, so that equal windows compare equal."""
        if 1 not in self.shape and 0 not in self.shape:
            return self
        strides = _canonical_strides(self.shape, self.strides)
        return self if strides == self.strides else Window(self.shape, strides, self.offset)

    def moved(self, distance: int) -> "Window":
        return Window(self.shape, self.strides, self.offset + distance) if distance else self

    def permute(self, axes: Sequence[int]) -> "Window":
        shape, strides, offset = self
        return Window(tuple([shape[a] for a in axes]), tuple([strides[a] for a in axes]), offset)

    def expand(self, shape: Shape) -> "Window":
        return Window(
            shape, (0,) * (len(shape) - len(self.shape)) + self.canonical().strides, self.offset
        )

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "Window":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return Window(tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def diagonal(self, offset: int, axis_a: int, axis_b: int) -> "Window":
        """As `torch.diagonal`: the two axes give way to a new last one."""
        a, b = axis_a % len(self.shape), axis_b % len(self.shape)
        skip_a, skip_b = max(-offset, 0), max(offset, 0)
        length = max(min(self.shape[a] - skip_a, self.shape[b] - skip_b), 0)
        rest = self.permute([axis for axis in range(len(self.shape)) if axis not in (a, b)])
        return Window(
            (*rest.shape, length),
            (*rest.strides, self.strides[a] + self.strides[b]),
            self.offset + skip_a * self.strides[a] + skip_b * self.strides[b],
        )

    def without_repeats(self) -> "Window":
        """With each broadcast axis cut to length 1."""
        return Window(_distinct_shape(self.shape, self.strides), self.strides, self.offset)


@functools.lru_cache(maxsize=4096)
def whole(shape: Shape) -> Window:
    """All of a row-major array."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Window(shape, strides).canonical()


@functools.lru_cache(maxsize=4096)
def _canonical_strides(shape: Shape, strides: Shape) -> Shape:
    return tuple(s if n > 1 else 0 for n, s in zip(shape, strides, strict=True))


@functools.lru_cache(maxsize=4096)
def _distinct_shape(shape: Shape, strides: Shape) -> Shape:
    return tuple(n if s else min(n, 1) for n, s in zip(shape, strides, strict=True))


@functools.lru_cache(maxsize=4096)
def memory_order(window: Window) -> Shape | None:
    """The axes from slowest to fastest, or None if the window has gaps or overlaps."""
    axes = list(range(len(window.shape)))
    if window.size and window.canonical().strides != whole(window.shape).strides:
        axes.sort(key=lambda axis: -window.strides[axis])
    ordered = window.permute(axes).canonical()
    return (
        tuple(axes) if ordered.strides == whole(ordered.shape).strides or not window.size else None
    )


def compose(inner: Window, outer: Window) -> Window | None:
    """`inner`, which indexes the row-major flattening of `outer`, as a window on outer's memory.

    None if no strides can say that, as when a transposed matrix is flattened.
    """
    if outer.strides == (1,) and 0 not in inner.shape:  # as for each parameter in a flat vector
        return inner.moved(outer.offset).canonical()
    return _compose(inner, outer)


@functools.lru_cache(maxsize=4096)
def _compose(inner: Window, outer: Window) -> Window | None:
    if inner.size == 0:
        return Window(inner.shape, (0,) * len(inner.shape))
    runs: list[tuple[int, int]] = []  # (length, stride) of outer's contiguous runs, fastest first
    for length, stride in zip(reversed(outer.shape), reversed(outer.strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * length, runs[-1][1])
        elif length > 1:
            runs.append((length, stride))
    reached = [0] * len(runs)

    def place(flat: int, times: int) -> int:
        address = 0
        for run, (length, stride) in enumerate(runs):
            flat, digit = divmod(flat, length)
            reached[run] += digit * times
            address += digit * stride
        return address

    offset = outer.offset + place(inner.offset, 1)
    strides = tuple(place(s, n - 1) for n, s in zip(inner.shape, inner.strides, strict=True))
    # An index that carries from one run into the next is not linear in memory.
    if any(last >= length for last, (length, _) in zip(reached, runs, strict=True)):
        return None
    return Window(inner.shape, strides, offset).canonical()


@functools.lru_cache(maxsize=4096)
def broadcast_shapes(*shapes: Shape) -> Shape:
    # torch's function of this name imports sympy.
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(0 if 0 in lengths else max(lengths) for lengths in zip(*padded, strict=True))
