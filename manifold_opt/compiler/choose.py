"""Which back end runs a program."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..helpers.diagnostics import Diagnostic
from .cpu import Native, NativeBatch, ToolchainError
from .ir.copying import copy_program
from .ir.guards import drop_repeated_checks, guard_indices
from .ir.passes import optimize
from .ir.program import Program
from .ir.subroutines import inlined
from .ir.vectorize import vectorize, why_not_vectorized
from .runtime.fallback import Alternative, FallbackChain
from .runtime.inductor import Inductor
from .runtime.interface import Executable, Instances, Summary
from .runtime.masked import Masked
from .runtime.replay import Replay

BACKENDS = ("auto", "native", "cuda_kernel", "cuda_graph", "inductor", "replay", "eager")
_ON_CUDA = "cuda_kernel", "cuda_graph"
_ON_REPLAY = "the solve runs on the replay back end"


def runs_natively(name: str, device: torch.device) -> bool:
    return name == "native" or (name == "auto" and device.type == "cpu")


def back_end(name: str, program: Program, inputs: Sequence[Tensor], *, fuse: bool) -> Executable:
    """`inputs` are examples, on which generated code for a GPU is checked."""
    values = (*program.body.parameters, *(v for node in program.body.walk() for v in node.outputs))
    foreign = next((value.device for value in values if value.device.type != "cpu"), None)
    if name == "native" and foreign:
        raise ValueError(
            f"The native back end runs on the CPU, but the problem has a tensor on {foreign}. "
            "Leave backend at 'auto'."
        )
    if name not in ("auto", "native") or program.device.type == "cuda":
        return _on_a_device(name, program, None, inputs, fuse)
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
    unavailable = Diagnostic("backend_unavailable", cause, consequence=_ON_REPLAY)
    return Replay(inlined(program), [unavailable])


def batch_back_end(
    name: str,
    program: Program,
    single: Executable,
    instances: Instances,
    inputs: Sequence[Tensor],
    *,
    fuse: bool,
) -> Executable | Diagnostic:
    """`single` runs `program`, on native or on replay. Gives the reason if it has no batch."""
    if isinstance(single, Native):
        return NativeBatch(single, instances)
    program = inlined(program)
    if reason := why_not_vectorized(program, instances):
        return Diagnostic(
            "batch_in_sequence",
            f"The solve {reason}, which only the native back end can do in a batch.",
            consequence="the instances are solved one after another",
        )
    if name in ("auto", "native") and program.device.type != "cuda":
        vectorized = vectorize(program, instances)
        chosen = back_end("replay" if single.diagnostics else name, vectorized, inputs, fuse=fuse)
        return Masked(chosen, instances, program.log_row)
    return _on_a_device(name, program, instances, inputs, fuse)


def plan_for_cuda(
    program: Program, instances: Instances | None, *, is_batch: bool
) -> tuple[str, Summary]:
    """The back end that 'auto' would choose on a GPU, and its plan. This needs no GPU.

    A batch has no `instances` if each needs Python of its own.
    """
    from .cuda.choice import choose  # here, so that a solve on the CPU never waits for it

    program = inlined(program)
    if is_batch and (instances is None or why_not_vectorized(program, instances)):
        return Replay.name, Summary(reason="Its instances must be solved one after another.")
    choice = choose("auto", program, instances)
    return choice.plan.name, choice.summary()


def _on_a_device(
    name: str, program: Program, instances: Instances | None, inputs: Sequence[Tensor], fuse: bool
) -> Executable:
    if name in _ON_CUDA and program.device.type != "cuda":
        raise ValueError(
            f"The {name} back end needs x0 on a CUDA device, but it is on {program.device}. "
            "Move x0 and your data with .cuda(), or leave backend at 'auto'."
        )

    def by_host(kind: type[Replay]) -> Executable:
        if instances is None:
            return kind(_guarded(program))
        return Masked(kind(_guarded(vectorize(program, instances))), instances, program.log_row)

    replay = Alternative(lambda: by_host(Replay), "Replay", _ON_REPLAY)
    if name == "replay":
        return replay.build()
    if name == "inductor":
        first = Alternative(lambda: by_host(Inductor), "Inductor's code", "")
        return FallbackChain([first, replay], _guarded(program), instances, inputs)
    from .cuda.choice import alternatives_of, choose

    choice = choose(name, program, instances)
    alternatives = [*alternatives_of(choice.plan, program, instances, fuse=fuse), replay]
    is_refused = name == "cuda_kernel" and choice.plan.name != name
    refusal = Diagnostic(
        "backend_unavailable",
        f"{choice.reason} Leave backend at 'auto'.",
        consequence=alternatives[0].consequence,
    )
    return FallbackChain(
        alternatives, _guarded(program), instances, inputs, choice.reason, [refusal] * is_refused
    )


def _guarded(program: Program) -> Program:
    """On a GPU torch does not raise on a bad index, but fails all later work of the process."""
    if program.device.type == "cpu":
        return program
    guard_indices(program := copy_program(program))
    drop_repeated_checks(optimize(program).body)
    return program
