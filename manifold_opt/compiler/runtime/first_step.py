"""Compares the first step of generated code with that of plain torch, for fallback.py.

Roundoff grows along an inner loop, and near a solution it is all that is left. A fault in generated
code is gross. So a difference counts only if it is large, and also far larger than what a change
in the last bits of the inputs does to torch's own step.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...helpers.matmul_precision import in_either_precision
from ...helpers.trees import leaves
from ..ir.program import Program
from .interface import Executable, Instances
from .replay import Replay

_MARGIN = 100  # over the roundoff that one nudge has shown


class WrongFirstStep(Exception):
    pass


class _Figures(NamedTuple):
    tables: list[Tensor]  # the log's rows before and after one step, or a function's results
    has_stepped: bool


def check_first_step(
    executable: Executable, program: Program, instances: Instances | None, inputs: Sequence[Tensor]
) -> bool:
    """Raises if they differ. False if these inputs cannot tell. `program` is of one instance."""
    found = _figures(executable, program, inputs)
    if any(node.effect and node.outputs and node.op == "call" for node in program.body.walk()):
        return True  # neither random numbers nor other ranks would repeat themselves
    if instances is None:
        return _compare(found.tables, program, inputs) and found.has_stepped
    verdicts = []
    for index in {0, instances.size - 1}:
        pairs = zip(inputs, instances.is_batched, strict=True)
        own = [x[index] if is_own else x for x, is_own in pairs]
        verdicts.append(_compare([rows[:, index] for rows in found.tables], program, own))
    return any(verdicts) and found.has_stepped


def _compare(found: Sequence[Tensor], program: Program, inputs: Sequence[Tensor]) -> bool:
    """Whether they are close. False if roundoff may be why they are not."""
    expected: list[Tensor] = []

    def is_close() -> bool:
        expected[:] = _figures(Replay(program), program, inputs).tables
        pairs = zip(found, expected, strict=True)
        return all(_within(x, y, _tolerance(y, program)).all() for x, y in pairs)

    if in_either_precision(is_close):
        return True
    nudged = [_nudged(tensor, position) for position, tensor in enumerate(inputs)]
    others = _figures(Replay(program), program, nudged).tables
    for x, y, other in zip(found, expected, others, strict=True):
        noise, tolerance = _finite(other - y).abs(), _tolerance(y, program)
        if program.is_function:
            noise = noise.max()
        elif (_MARGIN * noise[0] > tolerance).any():  # the start is roundoff, and so is its step
            x, y, noise = x[:1], y[:1], noise[0]
        else:
            noise = noise.amax(0)
        if not _within(x, y, tolerance + _MARGIN * noise).all():
            ours, theirs = (table.flatten()[:6].tolist() for table in (x, y))
            raise WrongFirstStep(f"its first step gave {ours}, not {theirs}")
    return False


def _tolerance(expected: Tensor, program: Program) -> Tensor:
    """Each column of the log has a scale of its own, unless roundoff may have chosen the step.

    It may have if the step leaves a column, as the cost, where it was but for the last digits.
    """
    eps, sizes = torch.finfo(expected.dtype).eps, _finite(expected).abs()
    if program.is_function or ((sizes[1] - sizes[0]).abs() < 1000 * eps * sizes[0]).any():
        return eps**0.25 * sizes.max()
    return eps**0.25 * sizes.amax(0)


def _within(found: Tensor, expected: Tensor, tolerance: Tensor) -> Tensor:
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    return is_same | ((found - expected).abs() <= tolerance)


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def _nudged(x: Tensor, position: int) -> Tensor:
    """By a few units in the last place. Whole numbers stay, since they may be counts or powers."""
    if x.layout is not torch.strided or not x.is_floating_point():
        return x
    factor = 1 + 2 * (1 + position % 4) * torch.finfo(x.dtype).eps
    nudged = x.detach().where(x == x.round(), x.detach() * factor)
    return nudged if nudged.stride() == x.stride() else x  # the program has fixed its layout


def _figures(executable: Executable, program: Program, inputs: Sequence[Tensor]) -> _Figures:
    with contextlib.closing(executable.start(inputs)) as run:
        run.advance(0)
        if program.is_function:
            results = leaves(run.outputs())
            return _Figures([x.cpu() for x in results if x.is_floating_point() and x.numel()], True)
        before, is_running = leaves(run.snapshot().state)[program.log_row], run.running()
        run.advance(1)
        after = leaves(run.snapshot().state)[program.log_row]
    return _Figures([torch.stack([before, after]).cpu()], is_running)
