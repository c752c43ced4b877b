"""Which of a program's ops have a kernel in C."""

import functools
from collections.abc import Callable, Container, Sequence

import torch

from ..ir.indexing import GATHERS, SCATTERS, scattered_in_place
from ..ir.program import Block, Node, Value
from ..loops.arrays import Array, Buffer, Literal
from ..loops.fuse import Group
from ..loops.steps import Kernel, Statement, Work
from ..windows import Shape
from . import c
from .cholesky import SPARSE_ANALYSIS, SPARSE_SOLVER, lower_analysis, lower_routine
from .cumulative import lower_cumsum
from .factorizations import lower_cholesky, lower_eigh, lower_triangular_solve
from .gathers import lower_gather, lower_scatter
from .layout import WORTH_A_COPY
from .matmul import lower_matmul
from .nests import lower_iota
from .pooling import lower_max_pool, lower_max_pool_backward
from .rows import put_row, stacked_axis, take_row
from .schedule import VectorSchedule
from .sparse import lower_sparse_matmul
from .strip_kernels import work_of
from .symmetric import is_symmetric

_LEAST_TABLE = 2**10  # entries; for fewer, a layout that suits vectors is worth more than the copy

KERNELS: dict[str, Callable[..., Sequence[Array] | None]] = {
    "iota": lower_iota,
    "cumsum": lower_cumsum,
    "max_pool2d_with_indices": lower_max_pool,
    "max_pool2d_with_indices_backward": lower_max_pool_backward,
    "matmul": lower_matmul,
    "sparse_matmul": lower_sparse_matmul,
    "linalg_cholesky_ex": lower_cholesky,
    "linalg_solve_triangular": lower_triangular_solve,
    "_linalg_eigh": lower_eigh,
    SPARSE_ANALYSIS: lower_analysis,
    SPARSE_SOLVER: lower_routine,
    **dict.fromkeys(GATHERS, lower_gather),
    **dict.fromkeys(SCATTERS, lower_scatter),
}
"""`lower(schedule, node, *inputs)` gives a node's outputs, or None to leave the node to torch."""


_WORTH_HOLDING = 2**12  # entries


class CpuSchedule(VectorSchedule):
    def hold_between_calls(self, body: Block) -> None:
        """What passes only from one call of torch to another stays torch's, and is not copied."""

        def is_torchs(node: Node) -> bool:
            # An op of the user's own may return its input, whose memory is then used again.
            return node.op == "call" and node.name not in KERNELS and not node.attribute.is_custom

        for block in body.blocks():
            calls = [node for node in block.nodes if is_torchs(node)]
            made = {v for node in calls for v in node.outputs if v.size >= _WORTH_HOLDING}
            others = (node.uses() for node in block.nodes if made and not is_torchs(node))
            self.held |= made.difference(block.results, *others)

    def compute(
        self,
        op: str,
        operands: Sequence[Array | Literal],
        result: Array,
        shape: Shape | None = None,
    ) -> None:
        """All of A == Aᵀ is found by a kernel of its own."""
        if op == "all" and result.window.size == 1 and operands[0] in self._symmetries:
            return super().compute("copy", [self._symmetries[operands[0]]], result)
        a = _beside_its_transpose(operands) if op == "eq" and self.scope is self.top else None
        if a and (flag := is_symmetric(self, a)):
            self._symmetries[result] = flag
            # Entry by entry, which needs no copy. It is dropped unless something else reads it.
            return self.add(Statement(op, list(operands), result, False, 0))
        return super().compute(op, operands, result, shape)

    @functools.cached_property
    def _symmetries(self) -> dict[Array | Literal, Array]:
        return {}

    def allocate_stack(self, shape: Shape, dtype: torch.dtype) -> Array:
        return self.allocate(shape, dtype, stacked_axis(shape))

    def tables_of(self, loop: Block) -> set[Value]:
        return {value for value in scattered_in_place(loop) if value.size >= _LEAST_TABLE}

    def copy_table(self, source: Array | Literal, table: Array) -> None:
        """A parameter may be the table itself, if a run is restarted."""
        is_given = isinstance(source, Array) and source.buffer.parameter is not None
        if not (isinstance(source, Array) and is_given and source.window == table.window):
            return self.copy(source, table)
        size = table.window.size
        copy = f"if (old != new) __builtin_memcpy(new, old, {size * table.dtype.itemsize}LL);"
        lines = [*c.pointers(old=source, new=table), copy]
        self.add(Kernel(lines, [source, table], [source], [table], size))
        self.tables.add(table)
        return None

    @functools.cached_property
    def tables(self) -> set[Array]:
        return set()

    def take(self, stack: Array, index: Array) -> Array:
        return take_row(self, stack, index)

    def put(self, stack: Array, index: Array, row: Array) -> None:
        put_row(self, stack, index, row)

    def kernel(self, node: Node, inputs: Sequence[Array | Value]) -> Sequence[Array] | None:
        return KERNELS[node.name](self, node, *inputs) if node.name in KERNELS else None

    def printed(self, group: Group, needed: Container[Buffer]) -> Sequence[Work]:
        return work_of(self.target, group, needed)


def _beside_its_transpose(operands: Sequence[Array | Literal]) -> Array | None:
    """A real matrix of moderate size. For a larger one a loop is better, which threads share."""
    a, b = operands
    if not (isinstance(a, Array) and len(a.shape) == 2 and a.dtype.is_floating_point):
        return None
    return a if b == a.transposed() and a.window.size in WORTH_A_COPY else None
