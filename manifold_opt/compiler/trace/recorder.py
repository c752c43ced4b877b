"""Runs torch code on real tensors and writes down what it does."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ...helpers import control
from ...helpers.arrays import advice_for, is_at_operator, on_meeting
from ...helpers.diagnostics import Code, Diagnostic, at, text_of
from ...helpers.frames import Line, user_frame
from ...helpers.hints import Hint, current_hint
from ...helpers.trees import Tree, leaves, map_leaves
from .. import torch_private
from ..torch_private import Operator
from .conditions import Condition, Conditions, may_be_condition
from .draws import Draws
from .memory import VARYING, Slot, SlotTable, UndoingWrites, place_in
from .origins import Origins
from .placeholders import NeedsValues, handles_large, is_large, placeholder, untouched_zeros
from .progress import OPS_PER_UPDATE, RecordingProgress
from .reads import (
    COPIES,
    INDEXING,
    SHAPE_ONLY,
    ReadWatcher,
    is_integer,
    may_read_unseen,
    tensors_that_decide_shapes,
)
from .substitutes import FOR_FIRST_ORDER, SUBSTITUTES
from .tape import Entry, Exact, Number, Operation, Scan, Tape, TensorPlace

_ATEN = torch.ops.aten
_MOVES_MEMORY = {"set_", "resize_", "resize_as_"}
_GIVE_HOOKS = {"register_hook", "grad_fn"}  # code that takes a node may put a hook on it

MAX_OPS = 250_000
"""In one function, not counting its derivatives."""


class RecordingTooLong(BaseException):
    """No Exception, which the user's code might catch."""


@contextlib.contextmanager
def as_when_recorded() -> Iterator[None]:
    """With the substitutes, and the derivative formulas that torch takes under a dispatch mode."""
    passing = torch_private.Interceptor(lambda op, args, kwargs: op.function(*args, **kwargs))
    with ReadWatcher(), passing:
        yield


class Recorder:
    """Records any number of functions, which share their captured tensors and numbers."""

    def __init__(self, *, spares_work: bool = False) -> None:
        """With `spares_work` large results are placeholders, and it may raise `NeedsValues`."""
        self.memory = SlotTable()
        self.is_first_order = False  # whether it is known that nothing will be derived twice
        self.numbers: list[float] = []
        self.lines: list[Line | None] = []
        self.diagnostic: Diagnostic | None = None  # why a tape would not compute what its code does
        self.first_diagnostic: Diagnostic | None = None
        self.shared_state: Diagnostic | None = None  # which ties all the functions together
        self.cut: Line | None = None  # where autograd first loses track of x
        self.numpy_advice: str | None = None  # if an array has met a tensor in an operator
        self.literals: list[Tensor] = []  # the captured tensors that the code made from numbers
        self.measured: dict[
            int, Tensor
        ] = {}  # from outside, and read perhaps only for their shapes
        # In the running call of torch: the slots that ops have read, and the original of each copy.
        self._used: set[int] = set()
        self._copied: dict[int, int] = {}
        self.undoing_writes = UndoingWrites()
        self._assumptions: list[Tensor] = []
        self.conditions: Conditions | None = None  # the latest that `expect` was given
        self._takes_conditions = False
        self._ops_left: float = 0
        self.random_draw: Diagnostic | None = None
        self.draws = Draws()
        self.operators: set[Operator] = set()  # all that are on its tapes
        self.function_names: set[str] = set()  # of all functions of torch that the code has called
        self.entries: list[Entry] = []
        self._progress = RecordingProgress()
        self._active = False
        self._inputs = "x"
        self.unrolled_scan: Line | None = None
        self.longest_scan = 0
        self._first_slot = self._writable_from = 0
        self._ended: set[int] = set()  # the slots of bodies that are over
        self._outermost: FrameType | None = None
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        self._spares_work = self._may_give_up = spares_work
        self.origins = Origins()
        self.reads = 0  # how often a value has gone to Python, or has decided a shape

    @contextlib.contextmanager
    def recording(
        self, flow: control.ControlFlow | None = None, inputs: str = "x"
    ) -> Iterator[None]:
        """Record one function. What it writes to captured tensors is undone afterwards.

        `inputs` is what a diagnostic calls the inputs that vary.
        """
        self._inputs = inputs
        self.entries, self._first_slot = [], self.memory.next_slot
        self._assumptions = []
        self._ops_left = math.inf if flow else MAX_OPS  # the limit is for the user's code
        self._outermost, _ = user_frame()
        self.draws.begin()
        substitutes = FOR_FIRST_ORDER if self.is_first_order else SUBSTITUTES
        token = control.recording.set(flow)
        own_token = active_recorder.set(self)
        try:
            with (
                torch.autograd.set_multithreading_enabled(False),
                ReadWatcher(
                    self._escape, self._cut, self._moved, self._run, substitutes, self._met_numpy
                ),
                torch_private.Interceptor(self._intercept),
            ):
                self._active = True
                yield
            self._check_captured_writes()
        finally:
            self._active, self._outermost, self._takes_conditions = False, None, False
            self._progress.close()
            control.recording.reset(token)
            active_recorder.reset(own_token)
            self.memory.forget_constants()
            while self._originals:
                tensor, original = self._originals.popitem()[1]
                tensor.data.copy_(original)

    def expect(self, conditions: Conditions) -> None:
        """The next function may branch on its minibatch. The caller must see to `conditions`."""
        self.conditions, self._takes_conditions = conditions, True

    @contextlib.contextmanager
    def nested(self, is_costly: bool = False) -> Iterator[None]:
        """Record a body or an arm, whose `tape` must be taken inside."""
        spared, self._spares_work = self._spares_work, self._spares_work or is_costly
        outer, self.entries = self.entries, []
        floor, self._writable_from = self._writable_from, self.memory.next_slot
        assumed = len(self._assumptions)
        try:
            yield
        finally:
            self._ended.update(range(self._writable_from, self.memory.next_slot))
            self.entries, self._writable_from, self._spares_work = outer, floor, spared
            del self._assumptions[assumed:]  # their tensors end with the body

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Record onto new `entries` and `numbers`. What a tape cannot hold raises `NeedsValues`."""
        outer = self.entries, self.numbers, self.lines, self._ops_left, self._takes_conditions
        self.entries, self.numbers, self.lines = [], [], []
        self._ops_left, self._takes_conditions = math.inf, False
        self._spares_work = self._may_give_up = True
        try:
            with self.memory.counting_apart():
                yield
        finally:
            self.entries, self.numbers, self.lines, self._ops_left, self._takes_conditions = outer
            self._spares_work = self._may_give_up = False

    @property
    def has_plain_graph(self) -> bool:
        """Whether a backward pass now would run nothing but autograd's nodes."""
        is_inner = self._writable_from or control.recording.get()
        has_hooks = self.origins.has_saved_tensor_hooks or self.function_names & _GIVE_HOOKS
        return not (is_inner or has_hooks or self.diagnostic)

    def watching_for_cuts(self) -> ReadWatcher:
        """Sets `cut`, and records nothing."""

        def note(*_: object) -> None:
            frame, _level = user_frame(outermost)
            if frame is not None:
                self.cut = self.cut or Line(frame.f_code.co_filename, frame.f_lineno)

        outermost, _ = user_frame()
        return ReadWatcher(note, note, note, met_numpy=self._met_numpy)

    def note_unrolled_scan(self) -> None:
        self.unrolled_scan = self.unrolled_scan or self._line()

    def note_solve(self) -> None:
        self._reject(
            "nested_solve",
            "calls a solver",
            "Solve for all the unknowns at once, on a Product. Or keep it, and give the inner "
            "solve differentiable=True, with x in its args.",
        )

    def fresh(self, examples: Sequence[Tensor]) -> tuple[list[Tensor], tuple[TensorPlace, ...]]:
        """Copies of `examples` that stand for any values, and their places."""
        self._active, cut = False, self.cut
        with self._bookkeeping():
            copies = [
                untouched_zeros(t, t.shape, range(t.ndim))
                if self._spares_work and is_large(t)
                else t.detach().clone(memory_format=torch.contiguous_format)
                for t in examples
            ]
            places = tuple(self.memory.allocate(copy, VARYING) for copy in copies)
        self._active, self.cut = True, cut
        if self.conditions and self._takes_conditions:
            self.conditions.note_inputs(examples, places)
        return copies, places

    def places(self, tensors: Sequence[Tensor]) -> tuple[TensorPlace, ...]:
        with self._bookkeeping():
            return tuple(place_in(self._slot(tensor), tensor) for tensor in tensors)

    def _bookkeeping(self) -> contextlib.AbstractContextManager[None]:
        """Function modes slow each look at a tensor. But in a cost, fit's must swap parameters."""
        is_of_solver = control.recording.get() is not None
        return torch_private.without_function_modes() if is_of_solver else contextlib.nullcontext()

    def tape(self, inputs: tuple[TensorPlace, ...], outputs: Sequence[Tensor]) -> Tape:
        """All that the current function has done so far."""
        return Tape(inputs, tuple(self.entries), self.places(outputs))

    def describe(self, tapes: Iterable[Tape]) -> list[str]:
        """The data and the first ops, in words that can tell a user how two recordings differ."""
        steps = [f"data of shape {p.shape} and {p.dtype}" for p in self.memory.captured_places]
        for entry in (entry for tape in tapes for entry in tape.entries[:10_000]):
            if isinstance(entry, Operation):
                shapes = [place.shape for place in entry.outputs if place is not None]
                steps.append(f"{entry.operator.name} giving {shapes}{at(self.lines[entry.site])}")
            elif isinstance(entry, Scan):
                steps.append(f"a scan of {entry.length} steps")
        return steps

    def if_assumptions_hold(self, result: Tree) -> Tree:
        """NaN where torch would have refused its arguments, so that a solver steps back."""

        def spoilt(holds: Tensor, leaf: Tensor) -> Tensor:
            return leaf.where(holds, torch.nan) if leaf.is_floating_point() else leaf

        for holds in self._assumptions:
            result = map_leaves(functools.partial(spoilt, holds.reshape(())), result)
        return result

    def _intercept(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self._active or operator.namespace == "profiler":
            return operator.function(*args, **kwargs)
        if operator.name == "lift_fresh":
            self.literals.append(args[0].clone())  # NumPy may yet change the original's memory
            return self.literals[-1]
        if operator.name == "_efficientzerotensor":  # has no memory
            operator = torch_private.operator_of(torch.ops.aten.zeros.default)
        if operator.name in _MOVES_MEMORY:
            self._moved()
        if operator.is_view:
            if not isinstance(args[0], Tensor):  # autograd conjugates numbers
                return operator.function(*args, **kwargs)
            if args[0].layout is torch.strided:
                self.origins.note_view(operator, args, kwargs)
                return self._view(operator.function, args, kwargs)
        if operator.name in INDEXING:
            args = [args[0], self._positions_of_constant_masks(args[0], args[1]), *args[2:]]
        written = [
            tensor
            for key in operator.written
            for tensor in _tensors(args[key] if isinstance(key, int) else kwargs.get(key))
        ]
        for tensor in written:
            self._prepare_write(tensor)
        if operator.is_random and not self.draws.before(args, kwargs):
            self._reject(
                "random_draw",
                "sets the state of a random generator",
                "Seed it outside the function, and keep dropout out of torch.utils.checkpoint.",
            )
        result = None
        is_spared = self._spares_work and not written and handles_large(operator, args)
        if is_spared and any(self._slot(x).sources & VARYING for x in _tensors(args)):  # so unread
            result = placeholder(operator, args, kwargs)
        if result is None:
            result = operator.function(*args, **kwargs)
        if operator.is_random:
            self.draws.after()
        if operator.name not in torch_private.METADATA_QUERIES:
            self._note(operator, args, kwargs, written, result)
        return result

    def _positions_of_constant_masks(self, indexed: Tensor, indices: Sequence[Any]) -> list[Any]:
        """torch counts a mask on each use, which syncs a GPU. Its positions can be hoisted."""
        nonzero = torch_private.operator_of(torch.ops.aten.nonzero.default)
        expanded: list[Any] = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                expanded.append(index)
                continue
            fits = index.ndim and index.shape == indexed.shape[len(expanded) :][: index.ndim]
            if not fits or self._slot(index).sources & VARYING:
                return list(indices)
            expanded += self._intercept(nonzero, [index], {}).unbind(1)
        return expanded

    def _view(self, view: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        slot = self._slot(args[0])
        result = view(*args, **kwargs)
        if slot.captured is not None:
            for tensor in _tensors(result):
                self.memory.alias(tensor, slot)
            if view is torch.ops.aten.as_strided.default:
                window, span = (
                    place_in(slot, result).window,
                    place_in(slot, slot.captured).window.span,
                )
                if window.offset < 0 or window.offset + window.span > span:
                    self._reject(
                        "unsupported_memory",
                        "looks beyond a captured tensor",
                        "Capture its base instead.",
                    )
        return result

    def _note(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        written: list[Tensor],
        result: Any,
    ) -> None:
        read: list[Slot] = []
        is_data = operator.takes_number
        coded_args = tuple([self._encode(arg, is_data[i], read) for i, arg in enumerate(args)])
        coded_kwargs = tuple([(k, self._encode(v, is_data[k], read)) for k, v in kwargs.items()])
        sources = 0
        if operator.name not in SHAPE_ONLY:
            for slot in read:
                sources |= slot.sources
        is_copy = operator.name in COPIES and is_integer(result)
        for slot in () if is_copy else read:
            self._note_use(slot.number)
        is_tensor = type(result) is Tensor
        items = [result] if is_tensor else leaves(result)
        if not is_tensor and any(isinstance(item, (int, float, complex)) for item in items):
            if sources & VARYING and type(result) is bool and torch_private.is_validating():
                self._assume(args[0], result)
                return
            if self._takes_conditions and sources and self._is_condition(operator, args, result):
                return
            self._consult(sources, "reads_value", "reads a value that depends")
            if not any(isinstance(item, Tensor) for item in items):
                return
        deciding = tensors_that_decide_shapes(operator, args)
        for tensor in deciding:
            self._consult(
                self._slot(tensor).sources, "dynamic_shape", "makes a tensor whose shape depends"
            )
        if operator.is_random:
            sources |= VARYING
            remedy = "Draw them once, outside the function, and pass them in args."
            self.random_draw = self.random_draw or Diagnostic(
                "random_draw", "draws random numbers", remedy, line=text_of(self._line())
            )
        for tensor in written:
            self._slot(tensor).sources |= sources
        outputs = tuple([self._output(item, sources) for item in items])
        if is_copy:
            self._copied[self._slot(result).number] = read[0].number
        if operator.name == "_pack_padded_sequence":  # its batch sizes come of the lengths alone
            self._slot(items[1]).sources = self._slot(args[1]).sources
        site, hint = len(self.lines), current_hint.get()
        self.entries.append(Operation(operator, coded_args, coded_kwargs, outputs, site, hint))
        self.lines.append(self._line())
        self.operators.add(operator)
        # A derivative may read those tensors again in C++, as that of packing a sequence does.
        self.origins.note_op(operator, None if deciding else self.entries[-1])
        if len(self.lines) % OPS_PER_UPDATE == 0:
            self._progress.update(self.lines)
        self._ops_left -= torch_private.running_autograd_node() is None
        if self._ops_left < 0:
            self.diagnostic = None
            self._reject(
                "too_many_ops",
                f"runs more than {MAX_OPS:,} torch ops",
                "Replace long loops by ops on whole tensors, or by mo.scan.",
            )
            raise RecordingTooLong

    def _is_condition(self, operator: Operator, args: Sequence[Any], value: Any) -> bool:
        """Whether this read is one that can be tested again on each minibatch."""
        if self.diagnostic or self._writable_from or not self.conditions:
            return False
        if operator.name == "equal" and args[0].shape == args[1].shape:
            eq, every = map(torch_private.operator_of, (_ATEN.eq.Tensor, _ATEN.all.default))
            tensor = self._intercept(every, [self._intercept(eq, args, {})], {})
        elif operator.name == "_local_scalar_dense" and may_be_condition(args[0]):
            tensor = args[0]
        else:
            return False
        read = Condition(Tape((), (), self.places([tensor])), value, text_of(self._line()))
        return self.conditions.add(read, self.entries, self.memory, self.numbers)

    def _assume(self, flag: Tensor, value: bool) -> None:
        expected = torch.ops.aten.eq.Scalar
        self._assumptions.append(
            self._intercept(torch_private.operator_of(expected), [flag, value], {})
        )

    def _encode(self, arg: Any, is_data: bool, read: list[Slot]) -> Any:
        if isinstance(arg, Tensor):
            slot = self._slot(arg)
            read.append(slot)
            return place_in(slot, arg)
        if isinstance(arg, (list, tuple)):
            return tuple([self._encode(item, False, read) for item in arg])
        kind = type(arg)
        if is_data and (kind is float or (kind is int and abs(arg) < 2**53)):
            self.numbers.append(arg)
            return Number(len(self.numbers) - 1, kind)
        if is_data and kind is complex:
            self.numbers += arg.real, arg.imag
            return Number(len(self.numbers) - 2, kind)
        if kind is float or kind is complex or (is_data and arg is not None):
            return Exact(repr(arg), arg)
        return arg

    def _output(self, item: Any, sources: int) -> TensorPlace | None:
        if not isinstance(item, Tensor) or self.memory.find(item):
            return None
        return self.memory.allocate(item, sources)

    def _slot(self, tensor: Tensor) -> Slot:
        if type(tensor) is not Tensor and not torch_private.is_plain(tensor):
            self._reject(
                "tensor_subclass",
                f"uses a {type(tensor).__name__}",
                "Convert it to a plain tensor.",
            )
        slot = self.memory.slot_of(tensor)
        if slot.number in self._ended and slot.captured is None:
            self._reject(
                "crosses_scan",
                "uses a tensor from inside a scan's step",
                "Return it as y, or carry it.",
            )
        elif slot.number < self._first_slot and slot.captured is None:
            self._reject(
                "shared_tensor",
                "uses a tensor that another of your functions computed from x",
                "Compute it again: the compiler shares what two functions have in common.",
            )
            self.shared_state = self.shared_state or self.diagnostic
        return slot

    def _prepare_write(self, tensor: Tensor) -> None:
        slot = self._slot(tensor)
        if slot.number < self._writable_from or (self._writable_from and slot.captured is not None):
            self._reject(
                "crosses_scan",
                "writes to a tensor from outside a scan",
                "Put that tensor in the carry.",
            )
        if tensor.layout is not torch.strided:
            self._reject(
                "unsupported_memory",
                "changes a sparse tensor in place",
                "Make a new tensor instead.",
            )
        elif slot.captured is not None and slot.number not in self._originals:
            self._originals[slot.number] = slot.captured, slot.captured.detach().clone()
            self.undoing_writes.tensors.append(slot.captured)

    def _check_captured_writes(self) -> None:
        """A write through one captured tensor would not be seen through another."""
        if self.memory.has_moved():
            self._moved()
        dense = [t for t in self.memory.captured if t.layout is torch.strided]
        for tensor, _ in self._originals.values():
            if sum(other.untyped_storage() is tensor.untyped_storage() for other in dense) > 1:
                self._reject(
                    "unsupported_memory",
                    "writes to a captured tensor that shares memory with another",
                    "Take the views inside the function, or write to a new tensor.",
                )

    def _run(self, name: str, call: Callable[[], Any], tensors: list[Tensor]) -> Any:
        """Makes one call of torch. Integers that it gives to no op, nor returns, it read in C++."""
        if not self._active:
            return call()
        self.function_names.add(name)
        tensors = [t for t in map(torch_private.unwrap, tensors) if torch_private.is_plain(t)]
        integers = [tensor for tensor in tensors if is_integer(tensor) and tensor.numel()]
        self._used, self._copied = set(), {}
        result = call()
        if integers and may_read_unseen(name, result):
            slots = list(map(self._slot, integers))
            for tensor in _tensors(result):
                if returned := self.memory.find(torch_private.unwrap(tensor)):
                    self._note_use(returned.number)
            for slot in slots:
                if slot.number not in self._used:
                    self._consult(slot.sources, "reads_value", "reads a value that depends")
        self.measured |= {id(tensor): tensor for tensor in tensors if not self.memory.find(tensor)}
        return result

    def _note_use(self, number: int | None) -> None:
        while number is not None:
            self._used.add(number)
            number = self._copied.pop(number, None)

    def _escape(self, tensor: Tensor, shares_memory: bool) -> None:
        tensor = torch_private.unwrap(tensor)
        slot = self._slot(tensor)
        if tensor.dtype == torch.bool and torch_private.is_validating():
            return  # the ATen call that follows becomes an assumption
        if self._takes_conditions and may_be_condition(tensor) and not shares_memory:
            tensor.item()  # which `_note` sees
            return
        self._consult(slot.sources, "reads_value", "reads a value that depends")
        if shares_memory and not slot.sources & VARYING and tensor.layout is torch.strided:
            self.memory.forget(tensor)

    def _met_numpy(self) -> None:
        if notify := on_meeting.get():
            notify()
        frame, _ = user_frame(self._outermost)
        if self.numpy_advice is None and frame and is_at_operator(frame):
            self.numpy_advice = advice_for(frame)

    def _moved(self) -> None:
        self._reject(
            "unsupported_memory",
            "gives a tensor other memory or strides, as by assigning to .data",
            "Make a new tensor, or give a module its parameters by torch.func.functional_call.",
        )
        self.shared_state = self.shared_state or self.diagnostic

    def _cut(self, tensor: Tensor) -> None:
        slot = self.memory.find(torch_private.unwrap(tensor))
        if self.cut is None and slot and slot.sources & VARYING:
            frame, _ = user_frame(self._outermost)
            self.cut = Line(frame.f_code.co_filename, frame.f_lineno) if frame else None

    def _consult(self, sources: int, code: Code, reason: str) -> None:
        self.memory.consulted |= sources
        self.reads += 1
        if sources & VARYING and current_hint.get() is Hint.LOOP_CONDITION:
            self._reject(
                "manifold_loop",
                "calls a manifold's method that loops",
                "Use M.project_point(x + v) to retract, or the norm of x - y as a distance.",
            )
        if sources & VARYING:
            self._reject(
                code,
                f"{reason} on {self._inputs}",
                self.numpy_advice
                or "Keep the value in torch: torch.where in place of an if or a mask, "
                "torch.stack in place of torch.tensor, and torch's functions in place of "
                "those of math and NumPy.",
            )

    def _reject(self, code: Code, reason: str, remedy: str) -> None:
        if self._may_give_up:
            raise NeedsValues
        # Not an exception, which the user's code might catch.
        self.diagnostic = self.diagnostic or Diagnostic(
            code, reason, remedy, line=text_of(self._line())
        )
        self.first_diagnostic = self.first_diagnostic or self.diagnostic

    def _line(self) -> Line | None:
        """The user's line that is running, or else the one whose derivative is."""
        frame, _ = user_frame(self._outermost)
        line: Line | None
        if frame is not None:
            line = Line(frame.f_code.co_filename, frame.f_lineno)
        else:
            line = self.origins.line_of(torch_private.running_autograd_node() or 0)
        self.origins.note_line(line)
        return line


active_recorder: ContextVar[Recorder | None] = ContextVar("active_recorder", default=None)


def _tensors(arg: Any) -> list[Tensor]:
    return [item for item in leaves(arg) if isinstance(item, Tensor)]
