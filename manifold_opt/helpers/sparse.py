"""Users' sparse matrices, torch's or SciPy's, in one form."""

import warnings
from typing import Any

import numpy
import torch
from torch import Tensor


def is_sparse(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.layout is not torch.strided
    return type(value).__module__.startswith("scipy.sparse") and hasattr(value, "tocoo")


def as_coo(matrix: Any) -> Tensor:
    """Coalesced, and with no part in autograd."""
    if isinstance(matrix, Tensor):
        return matrix.detach().to_sparse_coo().coalesce()
    entries = matrix.tocoo()
    return from_entries(entries.row, entries.col, entries.data, entries.shape)


def from_entries(rows: Any, columns: Any, values: Any, shape: tuple[int, ...]) -> Tensor:
    """From NumPy arrays. Entries in one place add up."""
    indices = torch.from_numpy(numpy.stack([rows, columns]).astype(numpy.int64))
    entries = torch.from_numpy(numpy.array(values))
    return torch.sparse_coo_tensor(
        indices, entries, shape, device="cpu", check_invariants=False
    ).coalesce()


def as_csr(matrix: Tensor, transpose: bool = False) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch calls CSR a beta; the user chose none
        if matrix.layout is not torch.sparse_csr or transpose:
            matrix = matrix.to_sparse_coo()
        return (matrix.t() if transpose else matrix).to_sparse_csr()
