"""The buffers of one solve's cells, and the running of a block on them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..ir.evaluate import as_parameter
from ..ir.program import Program, Value
from ..torch_private import copy_all
from .blocks import Blocks, Work, works
from .functions import BlockFunction


class SparsityChanged(Exception):
    """A captured block holds the addresses of a sparse matrix of another size."""


class Memory:
    def __init__(
        self, program: Program, blocks: Blocks, functions: dict[Work, BlockFunction]
    ) -> None:
        self._program, self._blocks, self._functions = program, blocks, functions
        all_works = list(works(blocks.start + blocks.advance))
        self._read = {value for work in all_works for value in work.inputs}
        self._read_on_device = {v for work in all_works if not work.on_host for v in work.inputs}
        cells = {blocks.cell(v) for work in all_works for v in (*work.inputs, *work.assignments)}
        self._buffers = {
            cell: torch.zeros(cell.shape, dtype=cell.dtype, device=cell.device)
            for cell in cells
            if cell.layout is torch.strided
        }
        self.is_captured = False

    def __getitem__(self, value: Value) -> Tensor:
        return self._buffers[self._blocks.cell(value)]

    @property
    def bytes(self) -> int:
        return sum(t.nbytes for t in self._buffers.values() if t.layout is torch.strided)

    def load(self, inputs: Sequence[Tensor]) -> None:
        parameters, tensors = self._program.body.parameters, [*inputs, *self._program.constants]
        pairs = zip(parameters, tensors, strict=True)
        self._store({cell: as_parameter(t, cell) for cell, t in pairs if cell in self._read})

    def run(self, work: Work, only_if: Value | None = None) -> None:
        """With `only_if`, the block computes as ever, but changes nothing unless that holds."""
        results = self._functions[work](*[self[value] for value in work.inputs])
        new = dict(zip(work.assignments, results, strict=True))
        if only_if is not None:
            new = {cell: tensor.where(self[only_if], self[cell]) for cell, tensor in new.items()}
        self._store(new)

    def _store(self, new: dict[Value, Tensor]) -> None:
        dense = {cell: tensor for cell, tensor in new.items() if cell.layout is torch.strided}
        for cell in new.keys() - dense.keys():
            self._store_sparse(cell, new[cell])
        overwritten = {self[cell].untyped_storage().data_ptr() for cell in dense}
        # One kernel copies all that is contiguous and of one dtype.
        batches: dict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for cell, tensor in dense.items():
            if tensor is self[cell] or not cell.size:
                continue
            if tensor.untyped_storage().data_ptr() in overwritten:
                tensor = tensor.clone()
            batches[cell.dtype, cell.device, tensor.is_contiguous()].append((self[cell], tensor))
        try:
            _copy(batches.values())
        except (KeyboardInterrupt, SystemExit):  # or a checkpoint would hold half a step
            _copy(batches.values())
            raise

    def _store_sparse(self, cell: Value, tensor: Tensor) -> None:
        if cell not in self._read_on_device:
            self._buffers[cell] = tensor
        elif not self.is_captured:
            self._buffers[cell] = tensor.clone()
        else:
            for part in (Tensor.crow_indices, Tensor.col_indices, Tensor.values):
                if part(tensor).shape != part(self[cell]).shape:
                    raise SparsityChanged
                part(self[cell]).copy_(part(tensor))


def _copy(batches: Iterable[list[tuple[Tensor, Tensor]]]) -> None:
    for batch in batches:
        copy_all(*zip(*batch, strict=True))
