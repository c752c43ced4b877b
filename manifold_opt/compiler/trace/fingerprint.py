"""Two ways to tell that some torch code need not be recorded again.

`Captures` says whether new tensors suit a recording of it. A `Fingerprint` says whether the code
itself does the same: it lists the code's calls of torch, above autograd. Those decide the
derivatives too, unless the code brings derivatives of its own, and then there is no fingerprint.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...helpers.precision import numbers_device
from ...helpers.trees import Tree, leaves
from ..torch_private import AUTOGRAD_PROPERTIES
from .conditions import Condition
from .recorder import Recorder

_PLAIN = {int, str, type(None), type(...), torch.dtype, torch.device, torch.layout}
_PLAIN |= {torch.memory_format, torch.Size}
_NOT_IN_PLACE = {"__invert__", "__int__", "__index__", "__iter__"}


class Fingerprint(NamedTuple):
    key: Hashable
    captured: list[Tensor]  # in the order of their first use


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
    # Those of which the code has read only the shape or the dtype, each with its layout.
    measured: Sequence[tuple[Tensor, Hashable]] = ()
    # What Python has read of a DataLoader's batch, with the slots and numbers that those tapes use.
    conditions: tuple[Sequence[Condition], Sequence[int], Sequence[float]] | None = None

    @classmethod
    def of(cls, recorder: Recorder, arguments: list[Tensor], device: torch.device) -> "Captures":
        captured = recorder.memory.captured
        consulted = {
            index: tensor.detach().clone()
            for index, tensor in enumerate(captured)
            if recorder.memory.consulted >> (index + 1) & 1
        }
        others = captured[len(arguments) :]
        shared = {t.untyped_storage().data_ptr() for t in others if t.layout is torch.strided}
        pinned = {
            index: tensor.data_ptr()
            for index, tensor in enumerate(arguments)
            if tensor.layout is torch.strided and tensor.untyped_storage().data_ptr() in shared
        }
        found = recorder.conditions.found if recorder.conditions else ()
        reads = [read for read in found if not read.tape.inputs]  # a program tests the others
        return cls(
            torch.tensor(recorder.numbers, dtype=torch.float64, device=numbers_device(device)),
            others,
            list(map(layout_of, captured)),
            consulted,
            frozenset(map(id, recorder.literals)),
            pinned,
            not (consulted or pinned or recorder.undoing_writes.tensors or recorder.cut),
            [(t, layout_of(t)) for t in recorder.measured.values() if not recorder.memory.find(t)],
            (reads, [*recorder.memory.captured_by_slot], recorder.numbers) if reads else None,
        )

    def still_hold(self, arguments: list[Tensor]) -> bool:
        """All but the conditions."""
        tensors = arguments + self.tensors
        if list(map(layout_of, tensors)) != self.layouts:
            return False
        if not (self.measured or self.pinned or self.consulted):  # as for most costs
            return True
        if any(layout_of(tensor) != old for tensor, old in self.measured):
            return False
        if any(tensors[index].data_ptr() != address for index, address in self.pinned.items()):
            return False
        return all(
            old.layout is torch.strided and torch.equal(tensors[index], old)
            for index, old in self.consulted.items()
        )

    def meet_conditions(self, arguments: list[Tensor]) -> bool:
        """Of arguments for which all else holds."""
        reads, slots, numbers = self.conditions or ((), (), ())
        memory = dict(zip(slots, arguments + self.tensors, strict=False))
        return all(read.value_on(memory, numbers) == read.value for read in reads)

    def inputs(self, arguments: list[Tensor]) -> list[Tensor]:
        return [self.numbers, *arguments, *self.tensors]

    def sources(self, mark: Fingerprint) -> list[int | Tensor] | None:
        """For each tensor its place in `mark`, or else itself. None if the two disagree."""
        places = {id(tensor): position for position, tensor in enumerate(mark.captured)}
        own = set(map(id, self.tensors))
        # A tensor that the recording did not meet is new on each run, as one from from_numpy is.
        if not places.keys() <= own <= places.keys() | self.literals:
            return None
        return [places.get(id(tensor), tensor) for tensor in self.tensors]


def fingerprint(
    function: Callable[[], Tree], copies: Sequence[Tensor], arguments: Sequence[Tensor]
) -> Fingerprint | None:
    """Runs `function`, but ends it before it writes to `arguments` or to what it captures."""
    inputs = [*copies, *arguments]
    tracer = _Tracer(inputs, arguments)
    try:
        with tracer:
            result = leaves(function())
    except _WouldWrite:
        return None
    outputs = tracer.encode(result)
    if not tracer.is_complete:
        return None
    layouts = tuple(map(layout_of, (*inputs, *tracer.captured)))
    modes = torch.get_default_dtype(), torch.is_autocast_enabled(inputs[0].device.type)
    return Fingerprint((tuple(tracer.calls), outputs, layouts, modes), tracer.captured)


def layout_of(tensor: Tensor) -> Hashable:
    """All of a tensor that a recording depends on, but for its values."""
    form: Hashable = tensor.layout
    if form is torch.strided:
        form = tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return type(tensor), tensor.shape, tensor.dtype, tensor.is_cpu or tensor.device, form


class _WouldWrite(BaseException):
    """No Exception, which the user's code might catch."""


@functools.lru_cache(maxsize=1024)
def _may_write(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name.startswith("__"):
        return name.startswith("__set") or (name.startswith("__i") and name not in _NOT_IN_PLACE)
    return name.endswith(("_", "batch_norm", "instance_norm"))


class _Tracer(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self._arguments = arguments
        self.calls: list[Hashable] = []
        self.captured: list[Tensor] = []
        self.is_complete = True
        self._alive = list(inputs)  # so that no id is used twice
        self._names: dict[int, Hashable] = {id(t): ("input", i) for i, t in enumerate(inputs)}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # The forward of an autograd.Function runs with grad disabled, even one that does nothing.
        if func in AUTOGRAD_PROPERTIES or not torch.is_grad_enabled():
            self.is_complete = False
        names = self._names
        # Most arguments are known tensors, and this is the time that a plain call adds.
        self.calls.append((func, *[names.get(id(arg)) or self.encode(arg) for arg in args]))
        if kwargs:
            self.calls.append(self.encode([*kwargs.items()]))
        if _may_write(func) or (kwargs and (kwargs.get("inplace") or "out" in kwargs)):
            self._protect(func, args, kwargs or {})
        result = func(*args, **kwargs) if kwargs else func(*args)
        for item in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(item, Tensor) and id(item) not in names:
                names[id(item)] = "result", len(names)
                self._alive.append(item)
        return result

    def _protect(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if func.__name__.endswith("_norm"):
            targets = args[1:3] if kwargs.get("training", True) else ()
        else:
            targets = [kwargs.get("out") if "out" in kwargs else args[0]]
        foreign = [t for t in (*self._arguments, *self.captured) if t.layout is torch.strided]
        for target in leaves(targets):
            if isinstance(target, Tensor) and any(
                target.untyped_storage() is tensor.untyped_storage() for tensor in foreign
            ):
                raise _WouldWrite

    def encode(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            if (name := self._names.get(id(arg))) is None:
                name = self._names[id(arg)] = "captured", len(self.captured)
                self.captured.append(arg)
            return name
        kind = type(arg)
        if kind in _PLAIN:
            return arg
        if kind is tuple or kind is list:
            return kind, *[self.encode(item) for item in arg]
        if kind is slice:
            return kind, self.encode(arg.start), self.encode(arg.stop), self.encode(arg.step)
        if isinstance(arg, (bool, float, complex)):
            return kind, repr(arg)
        self.is_complete = False
        return None
