"""The shape of all that the compiler runs: a state, and a step that is repeated on it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ...helpers import control
from ...helpers.trees import Tree, leaves, map_leaves, unflatten
from ..torch_private import unobserved
from .placeholders import NeedsValues, is_large
from .recorder import Recorder
from .tape import Branch, Invocation, LinearMap, Loop, PythonCode, Scan, Tape, TensorPlace

T = TypeVar("T")


class Iteration(Protocol):
    """Pure torch code, which loops and branches only through `helpers.control`."""

    def init(self, inputs: Tree) -> Any: ...

    def step(self, inputs: Tree, state: Any) -> Any: ...

    def running(self, state: Any) -> Tensor: ...

    def log_row(self, state: Any) -> Tensor:
        """The vector, a leaf of the state, to log at the start and after each step."""

    def outputs(self, state: Any) -> Tree:
        """The leaves of the state that the host wants to see."""


class RecordedIteration(NamedTuple):
    tape: Tape  # its last entry is the main loop
    recorder: Recorder
    log_row: int  # a position in the main loop's state
    outputs: Tree  # of such positions
    state: Tree  # all of them

    @property
    def device(self) -> torch.device:
        main_loop = self.tape.entries[-1]
        assert isinstance(main_loop, Loop)
        return main_loop.outputs[self.log_row].device


def record_iteration(iteration: Iteration, example_inputs: Tree) -> RecordedIteration:
    if any(is_large(leaf) and leaf.is_cpu for leaf in leaves(example_inputs)):
        # A user's manifold may read the placeholders or refuse them, and then gets true values.
        with contextlib.suppress(NeedsValues, Exception):
            return _record(iteration, example_inputs, Recorder(spares_work=True))
    return _record(iteration, example_inputs, Recorder())


def _record(iteration: Iteration, example_inputs: Tree, recorder: Recorder) -> RecordedIteration:
    flow = _RecordedFlow(recorder)
    with recorder.recording(flow):
        copies, places = recorder.fresh(leaves(example_inputs))
        inputs = unflatten(example_inputs, copies)
        state = flow.while_loop(
            iteration.running, lambda state: iteration.step(inputs, state), iteration.init(inputs)
        )
        tape = recorder.tape(places, [])
    position = {id(leaf): index for index, leaf in enumerate(leaves(state))}
    wanted = iteration.log_row(state), iteration.outputs(state), state
    return RecordedIteration(tape, recorder, *map_leaves(lambda leaf: position[id(leaf)], wanted))


class RecordedFunction(NamedTuple):
    """A tape that an iteration may call, while it is itself being recorded."""

    tape: Tape | PythonCode
    example_result: Tree
    linear_inputs: int = 0  # as in `Invocation`

    def __call__(self, *arguments: Tree) -> Tree:
        flow = control.recording.get()
        assert isinstance(flow, _RecordedFlow), "only a recording can call a tape"
        return flow.invoke(self, leaves(arguments))


class _RecordedFlow:
    """Runs each body and each arm once, whatever the conditions say."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def while_loop(self, go_on: Callable[[T], Tensor], body: Callable[[T], T], state: T) -> T:
        recorder = self._recorder
        if not all(isinstance(leaf, Tensor) for leaf in leaves(state)):
            raise TypeError("A loop's state holds a Python value. Make that a tensor.")
        inputs = recorder.places([go_on(state), *leaves(state)])
        carried, parameters = recorder.fresh(leaves(state))

        def trip() -> list[Tensor]:
            # Mapping over the old state puts the leaves of a dict in its order.
            new_state = map_leaves(lambda _, new: new, state, body(unflatten(state, carried)))
            return [go_on(new_state), *leaves(new_state)]

        tape, _ = self._nested(parameters, trip)
        _require_same_types(inputs[1:], tape.outputs[1:], "A loop's body must keep its state's")
        final, outputs = recorder.fresh(leaves(state))
        recorder.entries.append(Loop(tape, inputs, outputs))
        return unflatten(state, final)

    def branch(
        self,
        condition: Tensor,
        if_true: Callable[[], T],
        if_false: Callable[[], T],
        is_costly: bool,
    ) -> T:
        recorder = self._recorder
        first, example = self._nested((), if_true, is_costly)
        second, _ = self._nested((), lambda: map_leaves(lambda _, b: b, example, if_false()))
        _require_same_types(first.outputs, second.outputs, "A branch's arms must agree in")
        chosen, outputs = recorder.fresh(leaves(example))
        (flag,) = recorder.places([condition])
        recorder.entries.append(Branch(flag, (first, second), outputs, is_costly))
        return unflatten(example, chosen)

    def map_rows(self, function: Callable[[Tree], Tree], stack: Tree) -> Tree:
        recorder, length = self._recorder, len(leaves(stack)[0])
        row, parameters = recorder.fresh([leaf[0] for leaf in leaves(stack)])
        tape, example = self._nested(parameters, lambda: function(unflatten(stack, row)))
        with unobserved():
            repeated = [leaf.expand(length, *leaf.shape) for leaf in leaves(example)]
        results, outputs = recorder.fresh(repeated)
        inputs = recorder.places(leaves(stack))
        recorder.entries.append(Scan(tape, inputs, outputs, 0, length, reverse=False))
        return unflatten(example, results)

    def map_linear(
        self,
        function: Callable[[Tree], Tensor],
        stack: Tree,
        transposed: Callable[[Tensor], Tensor],
    ) -> Tensor:
        recorder = self._recorder
        matrix: Tensor = self.map_rows(function, stack)
        scan = recorder.entries.pop()
        assert isinstance(scan, Scan)
        (weights,), parameters = recorder.fresh([matrix[0]])
        tape, _ = self._nested(parameters, lambda: transposed(weights))
        recorder.entries.append(LinearMap(scan, tape))
        return matrix

    def invoke(self, function: RecordedFunction, arguments: Sequence[Tensor]) -> Tree:
        recorder = self._recorder
        results, outputs = recorder.fresh(leaves(function.example_result))
        inputs = recorder.places(arguments)
        recorder.entries.append(Invocation(function.tape, inputs, outputs, function.linear_inputs))
        return unflatten(function.example_result, results)

    def _nested(
        self, inputs: tuple[TensorPlace, ...], function: Callable[[], T], is_costly: bool = False
    ) -> tuple[Tape, T]:
        recorder = self._recorder
        with recorder.nested(is_costly):
            result = function()
            return recorder.tape(inputs, leaves(result)), result


def _require_same_types(
    first: Sequence[TensorPlace], second: Sequence[TensorPlace], rule: str
) -> None:
    def describe(place: TensorPlace) -> tuple[tuple[int, ...], torch.dtype]:
        return place.shape, place.dtype

    pairs = zip(map(describe, first), map(describe, second), strict=True)
    for position, (a, b) in enumerate(pairs):
        if a != b:
            raise TypeError(f"{rule} shapes and dtypes, but {a} meets {b} in tensor {position}.")
