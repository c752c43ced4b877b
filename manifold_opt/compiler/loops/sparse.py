"""How a kernel finds a CSR matrix: by the addresses of its three arrays."""

import torch
from torch import Tensor

from ..ir.program import Node, Value
from .arrays import Array
from .schedule import Schedule
from .steps import Callback


def csr_addresses(schedule: Schedule, matrix: Value) -> Array:
    """Where the matrix's three arrays lie. Their length is no part of the compiled code."""
    home = schedule.home.get(matrix, schedule.top)
    if matrix not in home.derived:
        with schedule.inside(home):
            addresses = home.derived[matrix] = schedule.allocate((3,), torch.int64)
            node = Node("check_csr", [], [], site=matrix.node.site if matrix.node else None)
            schedule.add(Callback(node, _checked_parts, [matrix], [matrix.like(), addresses]))
    return home.derived[matrix]


def _checked_parts(matrix: Tensor) -> tuple[list[Tensor], Tensor]:
    """The arrays, which the caller keeps alive, and their addresses."""
    starts, columns = matrix.crow_indices().long(), matrix.col_indices().long()
    parts = [part.contiguous() for part in (starts, columns, matrix.values())]
    # torch does not check a sparse tensor's indices unless it is asked to.
    if (
        len(starts) != matrix.shape[0] + 1
        or len(parts[2]) != len(columns)
        or not 0 <= starts.min() <= starts.max() <= len(columns)
        or (len(columns) and not 0 <= columns.min() <= columns.max() < matrix.shape[1])
    ):
        raise IndexError(
            f"A sparse matrix of shape {tuple(matrix.shape)} has an index out of range. "
            "Indices count from 0; build it with check_invariants=True to find the fault."
        )
    return parts, torch.tensor([part.data_ptr() for part in parts], device="cpu")
