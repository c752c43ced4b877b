"""The tensors and numbers that recorded functions read from outside."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...compiler import Recorder, layout_of, numbers_device
from ..calls.arguments import Arguments


@dataclass(frozen=True)
class Captures:
    """What a recording has read from outside, and what it assumed of that."""

    numbers: Tensor
    tensors: list[Tensor]  # besides the arguments
    layouts: Sequence[Hashable] = ()
    # Python has branched on these, or has read numbers or shapes from them.
    consulted: Mapping[int, Tensor] = field(default_factory=dict)
    literals: frozenset[int] = frozenset()  # the ids of those that the functions made themselves
    # Arguments that are also captured, as through nn.Parameter(argument), and their addresses.
    pinned: Mapping[int, int] = field(default_factory=dict)
    is_self_contained: bool = False  # whether the functions neither read data nor wrote to any

    @classmethod
    def of(cls, recorder: Recorder, arguments: Arguments, device: torch.device) -> "Captures":
        captured = recorder.memory.captured
        consulted = {
            index: tensor.detach().clone()
            for index, tensor in enumerate(captured)
            if recorder.memory.consulted >> (index + 1) & 1
        }
        others = captured[len(arguments.tensors) :]
        shared = {t.untyped_storage().data_ptr() for t in others if t.layout is torch.strided}
        pinned = {
            index: tensor.data_ptr()
            for index, tensor in enumerate(arguments.tensors)
            if tensor.layout is torch.strided and tensor.untyped_storage().data_ptr() in shared
        }
        return cls(
            torch.tensor(recorder.numbers, dtype=torch.float64, device=numbers_device(device)),
            others,
            list(map(layout_of, captured)),
            consulted,
            frozenset(map(id, recorder.literals)),
            pinned,
            not (consulted or pinned or recorder.undoing_writes.tensors or recorder.cut),
        )

    def still_hold(self, arguments: Arguments) -> bool:
        tensors = arguments.tensors + self.tensors
        if list(map(layout_of, tensors)) != self.layouts:
            return False
        if any(tensors[index].data_ptr() != address for index, address in self.pinned.items()):
            return False
        return all(
            old.layout is torch.strided and torch.equal(tensors[index], old)
            for index, old in self.consulted.items()
        )

    def inputs(self, arguments: Arguments) -> list[Tensor]:
        return [self.numbers, *arguments.tensors, *self.tensors]
