"""`Rows`: the rows that a sparse gradient touches, each with the sum of its gradients.

optimizer.py reads those rows of the weight and the moments, takes a dense step on them, and writes
them back. `Tensor.coalesce` is not used: it is slow on the CPU, and waits for a GPU.
"""

import numpy
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import increment_version

_FEWEST, _MANY = 64, 2048


class Rows:
    """The last row is repeated up to a round number of rows, so that few sizes are compiled."""

    def __init__(self, indices: Tensor, values: Tensor) -> None:
        """`indices` may repeat, and `values` has a row for each."""
        real = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        matrix = real.reshape(len(real), -1).to(torch.promote_types(real.dtype, torch.float32))
        add_up = _sums_on_the_host if indices.is_cpu else _sums_on_the_device
        self._indices, sums, self._count = add_up(indices, matrix)
        sums = sums.view(-1, *real.shape[1:])
        self.gradients = torch.view_as_complex(sums) if values.is_complex() else sums

    def read(self, table: Tensor) -> Tensor:
        return table.index_select(0, self._indices).as_subclass(Tensor)

    def write(self, table: Tensor, new: Tensor) -> None:
        if table.is_cpu and table.is_contiguous():  # torch would copy entry by entry
            indices = self._indices.numpy()[: self._count]
            _records(table).put(indices, _records(new.contiguous())[: self._count])
            increment_version(table)
        else:
            table.index_copy_(0, self._indices[: self._count], new[: self._count])


def _round(count: int) -> int:
    """A power of two, or from 2,048 on also three quarters of one."""
    size = max(_FEWEST, 1 << (count - 1).bit_length())
    return size * 3 // 4 if size > _MANY and count <= size * 3 // 4 else size


def _sums_on_the_host(indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor, int]:
    """The padded indices, their sums, and how many are not padding."""
    # With its position in the low bits of each index, any sort is stable.
    bits = len(indices).bit_length()
    keys = numpy.sort(indices.numpy() << bits | numpy.arange(len(indices)))
    rows, order = keys >> bits, keys & ((1 << bits) - 1)
    starts = numpy.flatnonzero(numpy.concatenate([[True], rows[1:] != rows[:-1]]))
    padded = numpy.concatenate([starts, numpy.full(_round(len(starts)) - len(starts), len(rows))])
    sums = F.embedding_bag(torch.from_numpy(order), values, torch.from_numpy(padded), mode="sum")
    return torch.from_numpy(rows.take(padded, mode="clip")), sums, len(starts)


def _sums_on_the_device(indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor, int]:
    """The host must not learn how many rows differ, so a row that repeats stays repeated.

    Each repeat gets the whole sum, and so takes the same step and writes the same values.
    """
    rows, order = indices.sort(stable=True)
    # Of the bags of one row, all but the last are empty.
    sums = F.embedding_bag(order, values, torch.searchsorted(rows, rows), mode="sum")
    padded = torch.cat([rows, rows[-1:].expand(_round(len(rows)) - len(rows))])
    lasts = torch.searchsorted(rows, padded, right=True) - 1
    return padded, sums.index_select(0, lasts), len(rows)


def _records(table: Tensor) -> NDArray[numpy.void]:
    """The same memory, with each row as one item."""
    data = table.detach().view(len(table), -1).view(torch.uint8).numpy()
    return data.view(f"V{data.shape[1]}")[:, 0]
