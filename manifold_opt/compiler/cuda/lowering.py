"""A program as phases and calls of torch, inside loops and branches, of which one can pause."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..ir import evaluate
from ..ir.indexing import GATHERS, SCATTERS
from ..ir.program import PRIMITIVE_DTYPES, Node, Value
from ..loops.arrays import Array, Buffer, Literal, Pointer, Position
from ..loops.fuse import Fused, Group, fuse, loads
from ..loops.nests import nest_of
from ..loops.schedule import Scope
from ..loops.steps import Callback, If, Operand, Step, While, Work, sequences
from ..loops.target import Target
from ..windows import Shape
from .factorizations import lower_cholesky, lower_eigh, lower_triangular_solve
from .gathers import lower_gather, lower_scatter
from .nests import print_nest
from .phases import OVERRUN, Phase, buffers_of
from .products import lower_matmul, lower_sparse_matmul
from .schedule import ThreadSchedule, statement, visible

KERNELS: dict[str, Callable[..., Sequence[Array] | None]] = {
    "matmul": lower_matmul,
    "sparse_matmul": lower_sparse_matmul,
    "linalg_cholesky_ex": lower_cholesky,
    "linalg_solve_triangular": lower_triangular_solve,
    "_linalg_eigh": lower_eigh,
    **dict.fromkeys(GATHERS, lower_gather),
    **dict.fromkeys(SCATTERS, lower_scatter),
}
"""`lower(schedule, node, *inputs)` gives a node's outputs, or None to leave the node to torch."""


_MAX_STEPS_PER_LAUNCH = 1024
_MAX_LOGGED_ENTRIES = 2**22  # a row of the log is long in a batch


class Check(NamedTuple):
    node: Node
    kept: list[Array]  # its inputs, from which the host raises its error


class CudaSchedule(ThreadSchedule):
    def __init__(self, target: Target, main_dtype: torch.dtype) -> None:
        super().__init__(target, main_dtype)
        self.checks: list[Check] = []
        self.counters: list[Array] = []  # of random numbers, which last from step to step

    def kernel(self, node: Node, inputs: Sequence[Array | Value]) -> Sequence[Array] | None:
        if node.op == "iota":
            out = self.allocate(node.outputs[0].shape, torch.int64)
            self.compute("copy", [Position(out.window)], out)
            return [out]
        if node.op == "counter":
            return [self._counter(node, inputs[0])]
        return KERNELS[node.name](self, node, *inputs) if node.name in KERNELS else None

    def take(self, stack: Array, index: Array) -> Array:
        row = self.allocate(stack.shape[1:], stack.dtype)
        if self._has_kernels(stack):
            self.compute(f"gather<{stack.strides[0]}>", [Pointer(_first_row(stack)), index], row)
        else:
            self.add(Callback(Node("take", [], []), _take, [stack, index], [row]))
        return row

    def put(self, stack: Array, index: Array, row: Array) -> None:
        if not self._has_kernels(stack):
            self.add(Callback(Node("put", [], []), _put, [index, row], [stack], takes_outputs=True))
        elif copy := statement("copy", [row], _first_row(stack)):
            (phase,) = print_nest(nest_of(Group(copy), {stack.buffer}), self.target)
            shift = (
                f"a{phase.arrays.index(copy.result)} += *a{len(phase.arrays)} * {stack.strides[0]};"
            )
            arrays, reads = [*phase.arrays, index], [*phase.reads, index]
            lines = [shift, *phase.lines]
            self.add(Phase(lines, arrays, reads, [stack], phase.work, teams=phase.teams))

    def check(self, node: Node, failed: Array, inputs: Sequence[Array | Value]) -> None:
        kept = []
        for source in inputs:
            assert isinstance(source, Array)
            kept.append(visible(source.shape, source.dtype))
            self.copy(source, kept[-1])
        self.checks.append(Check(node, kept))
        line = f"if (*a0) {{ stop = {OVERRUN + len(self.checks)}; goto stopped; }}"
        self.add(Phase([line], [failed], [failed, *kept], [], 1, may_raise=True, is_scalar=True))

    def printed(self, group: Group, needed: Container[Buffer]) -> Sequence[Work]:
        return [group.opaque] if group.opaque else print_nest(nest_of(group, needed), self.target)

    def _has_kernels(self, array: Array) -> bool:
        return array.dtype in PRIMITIVE_DTYPES

    def _counter(self, node: Node, seed: Array | Value) -> Array:
        assert isinstance(seed, Array)
        with self.inside(self.top):
            self.counters.append(counter := self.allocate((), torch.int64))
            self.copy(seed, counter)
        self.copy(counter, now := self.allocate((), torch.int64))
        self.compute("add", [now, Literal(node.attribute, torch.int64)], counter)
        return now


class TorchSchedule(CudaSchedule):
    """Every step is a call of torch, for when no kernel can be generated or trusted."""

    def compute(
        self, op: str, operands: Sequence[Operand], result: Array, shape: Shape | None = None
    ) -> None:
        numbers = [operand.value for operand in operands if isinstance(operand, Literal)]

        def call(*tensors: Tensor) -> None:
            *inputs, out = tensors
            if op not in ("copy", "cast"):
                getattr(torch, op)(*inputs, *numbers, out=out)
            else:
                out.copy_(inputs[0]) if inputs else out.fill_(*numbers)

        arrays = [operand for operand in operands if isinstance(operand, Array)]
        self.add(Callback(Node(op, [], []), call, [*arrays], [result], takes_outputs=True))

    def kernel(self, node: Node, inputs: Sequence[Array | Value]) -> Sequence[Array] | None:
        return super().kernel(node, inputs) if node.op == "counter" else None

    def check(self, node: Node, failed: Array, inputs: Sequence[Array | Value]) -> None:
        self.add(Callback(node, evaluate.evaluator(node), [failed, *inputs], []))

    def _has_kernels(self, array: Array) -> bool:
        return False


def _first_row(stack: Array) -> Array:
    return stack.seen_as(stack.window.permute(range(1, len(stack.shape))))


def _take(stack: Tensor, index: Tensor) -> list[Tensor]:
    return [evaluate.take(stack, index)]


def _put(index: Tensor, row: Tensor, stack: Tensor) -> None:
    evaluate.put(stack, index, row)


def most_steps(entries: int) -> int:
    """In one launch, if each adds that many entries to the log."""
    return max(1, min(_MAX_STEPS_PER_LAUNCH, _MAX_LOGGED_ENTRIES // max(entries, 1)))


def budgeted(
    schedule: CudaSchedule, main: While, row: Array, log: Array | None, taken: Array, budget: Array
) -> list[Step]:
    """The main loop for at most `budget` steps. `log` gets `row` before it, and after each step."""
    go_on = schedule.allocate((), torch.bool)

    def log_and_test() -> None:
        if log is not None:
            schedule.put(log, taken, row)
        schedule.compute("lt", [taken, budget], is_allowed := schedule.allocate((), torch.bool))
        schedule.compute("logical_and", [main.flag, is_allowed], go_on)

    with schedule.inside(Scope(0)) as steps:
        schedule.copy(Literal(0, torch.int64), taken)
        log_and_test()
    with schedule.inside(Scope(1, main.body)):
        schedule.compute("add", [taken, Literal(1, torch.int64)], taken)
        log_and_test()
    return [*steps, replace(main, flag=go_on)]


def printed(
    schedule: CudaSchedule, parts: Sequence[list[Step]], state: set[Buffer], lasting: set[Buffer]
) -> list[list[Step]]:
    """Each part with its statements fused and printed. `lasting` buffers are always stored."""
    fused = {id(steps): fuse(steps, state) for part in parts for steps in sequences(part)}
    needed = set(lasting)
    for item in (item for items in fused.values() for item in items):
        if isinstance(item, Group):
            needed.update(array.buffer for array in loads(item))
            needed.update(buffer for buffer in item.writes if buffer.parameter is not None)
        elif isinstance(item, (While, If)):
            needed.add(item.flag.buffer)

    def print_item(item: Fused) -> Sequence[Step]:
        if isinstance(item, Group):
            return schedule.printed(item, needed)
        if isinstance(item, If):
            return [If(item.flag, print_all(item.body), print_all(item.otherwise))]
        return [replace(item, body=print_all(item.body))]

    def print_all(steps: list[Step]) -> list[Step]:
        return [step for item in fused[id(steps)] for step in print_item(item)]

    return list(map(print_all, parts))


def remembered(steps: list[Step]) -> list[Buffer]:
    """What one step's evaluation leaves for the next step's proposal (see ir/reuse.py)."""
    for step in (step for part in sequences(steps) for step in part):
        if isinstance(step, While) and not step.is_inner:
            choice, *evaluation = step.body
            assert isinstance(choice, If)
            evaluated = set(buffers_of(evaluation))
            return [b for b in buffers_of(choice.body) if b in evaluated and b.parameter is None]
    return []
