"""Runs a closure as a training loop does: on the model's own parameters, with plain `backward`.

A point goes in, and the values and gradients come out, with the model left as it was. That is the
reference for examination.py, the slow path of fit.py, and the pass that updates the buffers.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..compiler import (
    count_of_writes,
    graph_leaves,
    has_custom_backward,
    has_reentrant_checkpoint,
)
from ..driver.checkpoints import random_state, set_random_state
from ..helpers.trees import Tree, leaves, unflatten
from .parameters import Parameters
from .standing_in import entries_of, put_back


class InPlace:
    """The fitted parameters, and all else that a run of the loss may change."""

    def __init__(self, trained: Parameters, module: nn.Module) -> None:
        self.trained, self.module, self.buffers = trained, module, list(module.buffers())
        # The examination adds to these what it sees of other tensors.
        self.written: dict[Tensor, None] = {}
        self.leaves: dict[Tensor, None] = dict.fromkeys(trained.tensors)
        self.changed: dict[Tensor, bool] = {}  # buffers, and whether Python reads each

    def as_function(self, closure: Callable[[], Any], point: Tree) -> Any:
        """What `closure` gives at `point`, with a derivative that plain backward computes."""
        evaluation = _Evaluation(self, closure)
        apply: Callable[..., Sequence[Tensor]] = _PlainBackward.apply
        outputs = iter(apply(evaluation, *self.trained.values(point)))
        given = leaves(evaluation.result)
        return unflatten(evaluation.result, [next(outputs) if _is_tensor(x) else x for x in given])

    def evaluate(
        self, closure: Callable[[], Any], values: Sequence[Tensor], *, with_backward: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The closure's tensors, and the gradients of a fixed combination of them."""
        evaluation = _Evaluation(self, closure)
        outputs = evaluation.forward(values, lambda _: with_backward)
        return outputs, evaluation.gradients or []

    def buffers_after(
        self, closure: Callable[[], Any], point: Tree, *, with_backward: bool
    ) -> list[Tensor] | None:
        """None if the closure writes to none. Checkpointing does so in the backward pass too."""
        places = {tensor: (table, name) for table, name, tensor in entries_of(self.module)}
        counts = [*map(_writes_to, self.buffers)]
        with self.kept():
            self.put(self.trained.values(point))
            outputs = tensors_in(closure())
            if with_backward:
                self.backward(outputs, weights_for(outputs), keep_graph=False)
            # A module may assign a new tensor, as in `self.mean = 0.9 * self.mean + ...`.
            now = [table[name] for table, name in map(places.__getitem__, self.buffers)]
            for buffer, new in zip(self.buffers, now, strict=True):
                if new is None or new.shape != buffer.shape:
                    raise ValueError(
                        f"The loss changes the shape of the buffer {places[buffer][1]!r}, which "
                        "fit cannot follow. Give it its final shape first, and write into it."
                    )
            values = [new.detach().clone() for new in now]
        is_kept = [*map(id, now)] == [*map(id, self.buffers)]
        is_kept = is_kept and counts == [*map(_writes_to, self.buffers)]
        return None if is_kept and all(map(is_same, values, self.buffers)) else values

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Gives the model no gradients for the while, and puts everything back afterwards."""
        saved = _Saved(self)
        gradients = {leaf: leaf.grad for leaf in (*self.leaves, *self.module.parameters())}
        try:
            for leaf in gradients:
                leaf.grad = None
            with torch.inference_mode(False), torch.enable_grad():
                yield
        finally:
            saved.restore()
            for leaf, gradient in gradients.items():
                leaf.grad = gradient

    def put(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self.trained.tensors, values, strict=True):
            tensor.data.copy_(value.detach())
        torch.clear_autocast_cache()  # which holds casts of the old values

    def backward(
        self, outputs: Sequence[Tensor], weights: Sequence[Tensor], *, keep_graph: bool
    ) -> list[Tensor]:
        """The gradients of the fitted parameters. Call it inside `kept`."""
        tensors = self.trained.tensors
        pairs = zip(outputs, weights, strict=True)
        # A scalar, since torch imports sympy when it is given cotangents.
        terms = [(y * w.conj()).real.sum() for y, w in pairs if y.requires_grad]
        if terms:
            # A training loop calls backward outside autocast.
            with torch.autocast(tensors[0].device.type, enabled=False):
                self._accumulate(sum(terms[1:], terms[0]), keep_graph)
        return [torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for x in tensors]

    def _accumulate(self, loss: Any, keep_graph: bool) -> None:
        if not has_custom_backward(loss):
            loss.backward(retain_graph=keep_graph, inputs=self.trained.tensors)
            return
        # Reentrant checkpointing refuses `inputs`, so other leaves get gradients too.
        others = {leaf: leaf.grad for leaf in graph_leaves(loss) if leaf not in self.leaves}
        try:
            for leaf in others:
                leaf.grad = None
            loss.backward(retain_graph=True)
        finally:
            for leaf, gradient in others.items():
                leaf.grad = gradient

    def writes_parameter(self, tensor: Tensor) -> ValueError:
        return ValueError(
            f"The loss or a hook writes to {self.trained.name_of(tensor)}, as an nn.Embedding with "
            "max_norm does. Only the solver may move the parameters while it evaluates the loss. "
            "Write to it in callback=, or keep it on a manifold with manifolds=."
        )


class _Saved:
    """The values that a model has now, and the tensors that hold them."""

    def __init__(self, model: InPlace) -> None:
        self._entries = entries_of(model.module)
        tensors = {*model.trained.tensors, *model.module.buffers(), *model.written}
        writable = [x for x in tensors if x.layout is torch.strided and not x.is_inference()]
        self._values = [(x, x.data, x.data.clone()) for x in writable if not _is_expanded(x)]

    def restore(self) -> None:
        put_back(self._entries)
        for tensor, memory, value in self._values:
            # Through `data`, or autograd would refuse the graphs that have read them.
            tensor.data = memory.copy_(value)
        torch.clear_autocast_cache()


class _Evaluation:
    """One forward pass. The backward pass finds the model as that had left it."""

    def __init__(self, model: InPlace, closure: Callable[[], Any]) -> None:
        self._model, self._closure = model, closure
        self.result: Any = None
        self.gradients: list[Tensor] | None = None

    def forward(
        self, values: Sequence[Tensor], goes_back: Callable[[list[Tensor]], bool]
    ) -> list[Tensor]:
        """If `goes_back` holds of the outputs, the only backward pass follows at once."""
        with self._model.kept():
            self._model.put(values)
            self._values, self.result = values, self._closure()
            self._require_unwritten()
            outputs = tensors_in(self.result)
            copies = [output.detach().clone() for output in outputs]
            if goes_back(outputs):
                weights = weights_for(outputs)
                self.gradients = self._model.backward(outputs, weights, keep_graph=False)
                self._require_unwritten()
            else:
                self._saved = _Saved(self._model)
            return copies

    def backward(self, weights: Sequence[Tensor]) -> list[Tensor]:
        with self._model.kept():
            self._saved.restore()
            gradients = self._model.backward(tensors_in(self.result), weights, keep_graph=True)
            self._require_unwritten()
            return gradients

    def _require_unwritten(self) -> None:
        for tensor, value in zip(self._model.trained.tensors, self._values, strict=True):
            if not is_same(tensor, value):
                raise self._model.writes_parameter(tensor)


class _PlainBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, evaluation: _Evaluation, *values: Tensor) -> tuple[Tensor, ...]:
        # A loss gets its gradient at once, so that hooks see just what they see in a training loop.
        outputs = evaluation.forward(
            values, lambda y: _is_loss(y) and any(context.needs_input_grad)
        )
        context.gradients = evaluation.gradients
        context.evaluation = evaluation if evaluation.gradients is None else None
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *weights: Tensor) -> tuple[Tensor | None, ...]:
        weights = tuple(weight.detach() for weight in weights)
        if context.gradients is not None:
            return None, *(gradient * weights[0].sum() for gradient in context.gradients)
        backward = functools.partial(context.evaluation.backward, weights)
        if not any(map(has_reentrant_checkpoint, tensors_in(context.evaluation.result))):
            return None, *backward()
        # Reentrant checkpointing refuses to run in a thread that is inside `torch.autograd.grad`.
        with ThreadPoolExecutor(1) as thread:
            return None, *thread.submit(backward).result()


class Generators(contextlib.AbstractContextManager[None]):
    """The states of torch's, Python's and NumPy's generators, which a `with` block puts back."""

    def __init__(self, device: torch.device, others: Iterable[object] = ()) -> None:
        """Any torch generators among `others` count too."""
        self._device, self._of_torch = device, random_state(device)
        self._of_python, self._of_numpy = random.getstate(), numpy.random.get_state()
        self._others = {x: x.get_state() for x in others if isinstance(x, torch.Generator)}

    def restore(self) -> None:
        set_random_state(self._of_torch, self._device)
        random.setstate(self._of_python)
        numpy.random.set_state(self._of_numpy)
        for generator, state in self._others.items():
            generator.set_state(state)

    def __exit__(self, *error: object) -> None:
        self.restore()


def weights_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    """1 for a loss. Residuals get unequal ones, so that their faults do not cancel."""
    positions = (torch.arange(y.numel(), device=y.device).view(y.shape) for y in outputs)
    return [(1 + k.sin() / 2).to(y.dtype) for k, y in zip(positions, outputs, strict=True)]


def tensors_in(result: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]


def is_same(a: Tensor, b: Tensor) -> bool:
    """Entry for entry, where NaN equals NaN."""
    if a.shape != b.shape or a.layout is not torch.strided:
        return a.shape == b.shape
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _is_expanded(tensor: Tensor) -> bool:
    steps = tensor.stride()
    return 0 in steps and any(n > 1 and not s for n, s in zip(tensor.shape, steps, strict=True))


def _is_loss(outputs: list[Tensor]) -> bool:
    return [(y.numel(), y.is_floating_point()) for y in outputs] == [(1, True)]


def _is_tensor(leaf: object) -> bool:
    return isinstance(leaf, Tensor)


def _writes_to(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else count_of_writes(tensor)
