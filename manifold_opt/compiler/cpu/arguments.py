"""The arrays that one C function reads and writes."""

import itertools
from collections.abc import Container, Sequence

from ..loops.arrays import Array, Buffer, round_up
from ..loops.steps import Kernel
from ..loops.target import Target
from . import c

LANE = "n"
"""The index of the loop that the groups of a strip share."""

_MOST_VARIABLES = 10  # for addresses. More would not fit in registers, and so only be copied.


class KernelArguments:
    def __init__(
        self, target: Target, local: Container[Buffer] = (), *, by_rows: bool = False
    ) -> None:
        """Of a `local` buffer the function holds only what one trip of `LANE` touches.

        That loop runs along the last axis of each array in vectors, or `by_rows` along the first.
        """
        self.target, self._local, self._by_rows = target, local, by_rows
        self._pointers: dict[Array, str] = {}
        self._named: list[str] = []  # the declarations of those that are variables
        self._variables: dict[Buffer, str] = {}
        self._declarations: list[str] = []
        self._temporaries = itertools.count()

    def temporary(self) -> str:
        return f"t{next(self._temporaries)}"

    def indices(self, rank: int) -> list[str]:
        own, shared = [f"i{axis}" for axis in range(rank - 1)], [LANE][:rank]
        return shared + own if self._by_rows else own + shared

    def address(self, array: Array, indices: Sequence[str]) -> str:
        if array.buffer not in self._local:
            pointer = self._pointers.get(array) or self._new_pointer(array)
            return c.address(pointer, indices, array.window.strides[: len(indices)])
        lanes = self.target.lanes(array.dtype)
        vectors = round_up(array.shape[0 if self._by_rows else -1], lanes) // lanes
        if array.buffer not in self._variables:
            name = self._variables[array.buffer] = self.temporary()
            size = round_up(-(-array.buffer.size // vectors), lanes)
            self._declarations.append(f"{c.TYPES[array.dtype]} {name}[{size}] ALIGNED;")
        if self._by_rows:
            return c.address(self._variables[array.buffer], indices[1:], array.strides[1:])
        offset, *strides = (s // vectors for s in (array.window.offset, *array.strides[:-1]))
        return c.address(self._variables[array.buffer], indices[:-1], strides, offset)

    def _new_pointer(self, array: Array) -> str:
        scalar, position = c.TYPES[array.buffer.dtype], len(self._pointers)
        pointer = f"({scalar} *)p[{position}]"
        if len(self._named) < _MOST_VARIABLES and any(array.window.strides):
            pointer = f"a{position}"
            self._named.append(f"{scalar} *{pointer} = p[{position}];")
        self._pointers[array] = pointer
        return pointer

    def kernel(
        self, lines: list[str], reads: list[Array], writes: list[Array], work: int, parts: int
    ) -> Kernel:
        lines = [*self._named, *self._declarations, *lines]
        return Kernel(lines, [*self._pointers], reads, writes, work, parts=parts)
