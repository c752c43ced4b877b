"""Watches the ops of one pass with stand-ins, for signs that the model itself is read or written.

examination.py runs a closure under a `Watcher`, and then reads what it has found.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compiler import (
    Interceptor,
    Operator,
    has_custom_backward,
    has_reentrant_checkpoint,
    has_saved_tensor_hooks,
    memory_of,
)
from ..helpers.frames import user_frame
from .in_place import InPlace, tensors_in
from .standing_in import NeedsPlainBackward

_NO_CHECKPOINTS = "To compile it, turn checkpointing off, and have backward use only saved tensors."
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_GRAD_FN: Any = Tensor.grad_fn
_GIVE_HOOKS = {Tensor.register_hook, _GRAD_FN.__get__}  # a node takes hooks too


class _Calls(TorchFunctionMode):
    """Notes what no op shows."""

    may_add_hooks = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _GIVE_HOOKS or has_saved_tensor_hooks():
            self.may_add_hooks = True
        return func(*args, **kwargs) if kwargs else func(*args)


class Watcher:
    """Run the closure inside `forward`, take its gradient inside `backward`, and then `undo`."""

    def __init__(
        self, model: InPlace, stand_ins: Sequence[Tensor], copies: Sequence[Tensor]
    ) -> None:
        """`stand_ins` are for the fitted parameters, and `copies` for the buffers."""
        trained = model.trained
        self._model, (self._outermost, _) = model, user_frame()
        self._real: dict[int | None, list[Tensor]] = {}
        for tensor in (*trained.tensors, *model.buffers):
            self._real.setdefault(memory_of(tensor), []).append(tensor)
        self._real.pop(None, None)
        self._stood_for = dict(zip(map(memory_of, stand_ins), trained.tensors, strict=True))
        self._trained = set(trained.tensors)
        # For each storage that the pass has made: the buffers that its values come from.
        self.sources = dict.fromkeys(self._stood_for, frozenset[int]())
        self.sources |= {memory_of(copy): frozenset([index]) for index, copy in enumerate(copies)}
        self.sources[None] = frozenset()
        self.written: set[int | None] = set()
        self.read_in_python: set[int] = set()
        self.overwritten: dict[Tensor, Tensor] = {}  # tensors from outside, and their old values
        self.gradients: dict[Tensor, Tensor | None] = {}
        self._is_backward = self._has_drawn = self._has_hooks = self._reads_model = False
        self.fault: NeedsPlainBackward | None = None
        self.refusal: ValueError | None = None

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        with _Calls() as calls, Interceptor(self._note_op):
            yield
        self._has_hooks = calls.may_add_hooks

    @contextlib.contextmanager
    def backward(self, outputs: Sequence[Tensor], *, changes_buffers: bool) -> Iterator[None]:
        """torch's own nodes use only what the forward pass has saved, and need no watching."""
        is_custom = any(map(has_custom_backward, outputs))
        if is_custom and any(map(has_reentrant_checkpoint, outputs)):
            raise NeedsPlainBackward("uses reentrant checkpointing", _NO_CHECKPOINTS)
        self._is_backward = True
        is_watched = is_custom or self._has_hooks or changes_buffers or self._reads_model
        with Interceptor(self._note_op) if is_watched else contextlib.nullcontext():
            yield

    def undo(self) -> None:
        for tensor, value in reversed(self.overwritten.items()):
            tensor.data.copy_(value)
        for leaf, gradient in self.gradients.items():
            leaf.grad = gradient

    def _note_op(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in([args, kwargs] if kwargs else args)
        for tensor in inputs:
            if tensor.is_leaf and tensor.requires_grad:
                self.gradients.setdefault(tensor, tensor.grad)
        if operator.is_view and operator.name != "lift_fresh":
            return operator.function(*args, **kwargs)
        read = [*map(memory_of, inputs)]
        if not self._real.keys().isdisjoint(read):
            self._note_reads(inputs)
        if operator.is_random:
            self._note_draw()
        places = [args[k] if isinstance(k, int) else kwargs.get(k) for k in operator.written]
        if operator.name.removesuffix("_backward") in _BATCH_NORMS:
            # In training it only writes its statistics, and otherwise only reads them.
            is_reading = operator.name in _BATCH_NORMS and not args[5]
            read, places = (read, []) if is_reading else ([*map(memory_of, args[:3])], places)
        targets = {self._note_write(tensor) for tensor in tensors_in(places)} if places else ()
        result = operator.function(*args, **kwargs)
        sources = frozenset[int]().union(*filter(None, map(self.sources.get, read)))
        if isinstance(result, (bool, int, float, complex)):
            self.read_in_python |= sources
        for memory in targets:
            if memory and memory in self.sources:
                self.sources[memory] |= sources
        for memory in map(memory_of, tensors_in(result)):
            if memory and memory not in targets:
                self.sources[memory] = sources
        return result

    def _note_reads(self, inputs: list[Tensor]) -> None:
        for tensor in inputs:
            for real in self._real.get(memory_of(tensor), ()):
                if not _overlap(tensor, real):
                    continue
                is_trained = real in self._trained
                name = self._model.trained.name_of(real) if is_trained else "a buffer"
                self._reads_model = True
                if self._is_backward:
                    reason = f"reads {name} again in its backward pass, as checkpointing does"
                    self._note(reason, _NO_CHECKPOINTS)
                elif is_trained:
                    reason = f"reads the memory of {name} by another way than the parameter"
                    self._note(reason, "Take views and detach inside the loss.")

    def _note_draw(self) -> None:
        # Attention is tagged as random, but its backward pass is not.
        if self._is_backward and self._has_drawn:
            reason = "draws random numbers again in its backward pass, as checkpointing does"
            self._note(reason, _NO_CHECKPOINTS)
        self._has_drawn |= not self._is_backward

    def _note_write(self, tensor: Tensor) -> int | None:
        """Gives its memory."""
        self.written.add(memory := memory_of(tensor))
        if (parameter := self._stood_for.get(memory)) is not None:
            self.refusal = self.refusal or self._model.writes_parameter(parameter)
        elif memory not in self.sources and tensor not in self.overwritten:
            self.overwritten[tensor] = tensor.detach().clone()
        return memory

    def _note(self, reason: str, remedy: str) -> None:
        frame, _ = user_frame(self._outermost)
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None
        self.fault = self.fault or NeedsPlainBackward(reason, remedy, line)


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Of two tensors in one storage, as when frozen and fitted parameters share a flat buffer."""

    def end(tensor: Tensor) -> int:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return bool(a.numel()) and a.data_ptr() < end(b) and b.data_ptr() < end(a)
