"""Which back end runs a program."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .cpu import Native, NativeBatch, ToolchainError
from .cuda import card
from .cuda.ladder import Ladder
from .ir.program import Program
from .ir.vectorize import vectorize, why_not_vectorized
from .runtime.interface import Executable, Instances, StepDown
from .runtime.masked import Masked
from .runtime.replay import Replay

BACKENDS = ("auto", "native", "cuda_graph", "inductor", "replay", "eager")


def takes_routines(name: str, device: torch.device) -> bool:
    """The device back ends cut a program into blocks of plain ops."""
    return name in ("auto", "native", "replay") and not card.is_cuda(device)


def runs_natively(name: str, device: torch.device) -> bool:
    return name == "native" or (
        name == "auto" and device.type == "cpu" and not card.is_cuda(device)
    )


def batch_back_end(
    name: str, single: Executable, instances: Instances, inputs: Sequence[Tensor], *, fuse: bool
) -> Executable | str:
    """`single` is one instance on native or on replay. Gives the reason if it has no batch."""
    if isinstance(single, Native):
        return NativeBatch(single, instances)
    assert isinstance(single, Replay)
    if reason := why_not_vectorized(single.program, instances):
        return reason
    program, name = vectorize(single.program, instances), "replay" if single.step_downs else name
    return Masked(back_end(name, program, inputs, fuse=fuse), instances, single.program.log_row)


def back_end(name: str, program: Program, inputs: Sequence[Tensor], *, fuse: bool) -> Executable:
    """`inputs` are examples, on which a CUDA graph is warmed up and checked."""
    values = (*program.body.parameters, *(v for node in program.body.walk() for v in node.outputs))
    foreign = next((value.device for value in values if value.device.type != "cpu"), None)
    on_cuda = card.is_cuda(program.device)
    if name == "native" and foreign:
        raise ValueError(
            f"The native back end runs on the CPU, but the problem has a tensor on {foreign}. "
            "Leave backend at 'auto'."
        )
    if name == "cuda_graph" and not on_cuda:
        raise ValueError(
            f"The cuda_graph back end needs x0 on a CUDA device, but it is on {program.device}. "
            "Move x0 and your data with .cuda(), or leave backend at 'auto'."
        )
    if name == "replay":
        return Replay(program)
    if name == "inductor":
        return Ladder(program, inputs, graphs=False, fuse=True)
    if on_cuda and name != "native":
        return Ladder(program, inputs, graphs=True, fuse=fuse)
    try:
        if not foreign:
            return Native(program)
        cause = (
            f"Whole solves compile with all tensors on the CPU, or with x0 on a CUDA device, but "
            f"x0 is on {program.device} and a tensor on {foreign}. Move the problem, or pass "
            "backend='replay'."
        )
    except ToolchainError as error:
        cause = str(error)
    return Replay(program, [StepDown(cause, "the solve runs on the replay back end")])
