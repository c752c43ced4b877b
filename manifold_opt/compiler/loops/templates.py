"""A routine is lowered once for each layout of its inputs. An invocation only moves its buffers."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from ..ir.program import Block
from .arrays import Array, Buffer, Literal
from .fuse import Group, fuse, loads
from .schedule import Schedule, Scope
from .steps import Bundle, Callback, Kernel

Operand: TypeAlias = Array | Literal
Lower: TypeAlias = Callable[[Schedule, Block, Sequence[Operand]], list[Operand]]


def layout_of(schedule: Schedule, operand: Operand) -> Hashable:
    """All that lowering may ask of an input."""
    if isinstance(operand, Literal):
        return repr(operand)
    buffer, window = operand
    return window.strides, buffer.parameter is None, schedule.is_invariant(operand)


class Template:
    def __init__(
        self, caller: Schedule, routine: Block, inputs: Sequence[Operand], lower: Lower
    ) -> None:
        # Copies of the inputs land in the two outer scopes, and are left to the caller, which
        # makes each of them once for all invocations.
        schedule, varying, body = caller.blank(), Scope(1), Scope(1)
        self._inputs: list[Operand] = []
        for operand in inputs:
            if isinstance(operand, Array):
                buffer = Buffer(operand.buffer.size, operand.dtype, operand.buffer.parameter)
                schedule.home[buffer] = schedule.top if caller.is_invariant(operand) else varying
                operand = Array(buffer, operand.window._replace(offset=0))
            self._inputs.append(operand)
        with schedule.inside(body):
            self._results = lower(schedule, routine, self._inputs)
        self._copies = [*schedule.top.copies, *varying.copies]
        returned = [result.buffer for result in self._results if isinstance(result, Array)]
        self._outputs = [b for b in dict.fromkeys(returned) if schedule.home[b] is body]
        groups = [group for group in fuse(body.steps) if isinstance(group, Group)]
        needed = {*returned, *(array.buffer for group in groups for array in loads(group))}
        steps = (step for group in groups for step in schedule.printed(group, needed))
        self._steps = [step for step in steps if isinstance(step, (Kernel, Callback))]
        self._arrays: dict[Array, Array] = {}  # of those steps, each as its own key
        for step in self._steps:
            step.moved(lambda array: self._arrays.setdefault(array, array))
        given = {x for x in self._inputs if isinstance(x, Array)}
        outer = {*self._outputs, *(x.buffer for x in given), *(x.buffer for *_, x in self._copies)}
        self._views = [x for x in self._arrays if x.buffer in outer and x not in given]

    def invoke(self, caller: Schedule, inputs: Sequence[Operand]) -> list[Operand]:
        """What lives only inside the routine keeps its buffers, which all invocations share."""
        arrays, moved = self._arrays.copy(), dict[Buffer, Array]()
        for own, given in zip(self._inputs, inputs, strict=True):
            if isinstance(own, Array) and isinstance(given, Array):
                arrays[own] = moved[own.buffer] = given

        def move(array: Array) -> Array:
            buffer, window = array
            if (target := moved.get(buffer)) is None:
                return array
            return Array(target.buffer, window.moved(target.window.offset))

        for source, layout, copy in self._copies:
            moved[copy.buffer] = caller.copy_once(
                move(source) if isinstance(source, Array) else source, layout
            )
        reads = list(moved.values())
        for buffer in self._outputs:
            moved[buffer] = caller.allocate_row_major((buffer.size,), buffer.dtype)
        writes = [moved[buffer] for buffer in self._outputs]
        arrays.update(zip(self._views, map(move, self._views), strict=True))
        caller.add(Bundle([step.moved(arrays.__getitem__) for step in self._steps], reads, writes))
        return [move(result) if isinstance(result, Array) else result for result in self._results]
