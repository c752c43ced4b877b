"""A problem's functions as tapes. One that cannot be recorded stays a call of its Python.

A `Recording` runs a `LiveOracle` once and keeps the tapes. Staging then picks the tapes that it
trusts, and gives them to a `RecordedOracle`, which the solver calls while it is itself recorded.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..compiler import PythonCode, RecordedFunction, Recorder, RecordingTooLong, Tape
from ..helpers.diagnostics import Diagnostic
from ..helpers.trees import Tree, leaves, map_leaves, unflatten
from . import bound
from .functions import (
    COLOURS,
    CURVATURE,
    EVALUATE,
    FACTOR,
    HESSIAN,
    PRECONDITION,
    PULL,
    PUSH,
    SCHEDULE,
    SPLIT_PUSH,
    VALUES,
    Hessian,
    Operator,
    Riemannian,
)
from .live import LiveOracle
from .sparsity import Sparsity


class Recording:
    """The recorder's first captured tensors are `arguments`, whether or not they are used."""

    def __init__(self, point: Tree, arguments: Sequence[Tensor]) -> None:
        self._point, self._inputs = point, "x"
        self.recorder = Recorder()
        self.recorder.places(arguments)
        self.tapes: dict[str, RecordedFunction] = {}
        self.in_python: dict[str, Diagnostic] = {}
        """The functions that have no tape, and why."""
        self.hessian_error: RuntimeError | None = None
        """Why autodiff could not give Hessian products."""

    def record(self, live: LiveOracle, names: Sequence[str], hessian: Hessian, batch: Tree) -> None:
        """Runs each of the named functions once. `batch` is a minibatch's indices, or a `Pass`."""
        x, tangent = self._point, live.examples(self._point)[1]
        v = x  # recording needs only its shape
        self._inputs = "x" if batch is None else "x or on the minibatch"
        if hessian is Hessian.OF_COST:
            self._record_linearization(live)
        else:
            self._record(EVALUATE, live.evaluate, x, *([] if batch is None else [batch]))
        if HESSIAN in names and hessian is not Hessian.OF_COST:
            along = tangent if hessian is Hessian.RIEMANNIAN else v
            with self._noting_hessian_error(hessian is Hessian.OF_GRADIENT):
                self._record(HESSIAN, lambda x, v: live.hessian_at(x)(v), x, along)
        w = None
        if VALUES in names:
            self._record(VALUES, live.values, x)
            w = torch.cat(example_values(self.tapes, live, x))
        least = [_scalar(x)] * live.is_robust  # as `Problem.least_curvature`
        examples = {PRECONDITION: (x, tangent), SCHEDULE: (_scalar(x),), PULL: (x, w, *least)}
        for name, arguments in (examples | {PUSH: (x, v, *least), CURVATURE: (x, w, v)}).items():
            if name in names:
                with self._noting_hessian_error(name in (PUSH, CURVATURE)):
                    self._record(name, functools.partial(live.call, name), *arguments)
        if shared := self.recorder.shared_state:
            self.refuse(shared, *names)

    def refuse(self, why: Diagnostic, *names: str) -> None:
        """Leave these functions to Python."""
        for name in names:
            self.tapes.pop(name, None)
            self.in_python[name] = why

    @contextlib.contextmanager
    def _noting_hessian_error(self, is_derived: bool) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not is_derived:
                raise
            self.hessian_error = error

    @contextlib.contextmanager
    def _recording(self, *names: str) -> Iterator[None]:
        self.recorder.diagnostic = None
        inputs = "the step" if SCHEDULE in names else self._inputs
        with contextlib.suppress(RecordingTooLong), self.recorder.recording(inputs=inputs):
            yield
        if self.recorder.diagnostic:
            self.refuse(self.recorder.diagnostic, *names)

    def _record(self, name: str, function: Callable[..., Tree], *examples: Tree) -> None:
        recorder = self.recorder
        with self._recording(name):
            copies, places = recorder.fresh(leaves(examples))
            result = recorder.if_assumptions_hold(function(*unflatten(examples, copies)))
            self.tapes[name] = RecordedFunction(recorder.tape(places, leaves(result)), result)

    def _record_linearization(self, live: LiveOracle) -> None:
        """One run of the cost serves both tapes: the Hessian's goes on where the other ends."""
        recorder, point = self.recorder, self._point
        with self._recording(EVALUATE, HESSIAN):
            x, x_places = recorder.fresh(leaves(point))
            cost, gradient, hessian = live.linearize(unflatten(point, x))
            cost = recorder.if_assumptions_hold(cost)
            tape = recorder.tape(x_places, [cost, *leaves(gradient)])
            self.tapes[EVALUATE] = RecordedFunction(tape, (cost, gradient))
            v, v_places = recorder.fresh(leaves(gradient))
            with self._noting_hessian_error(is_derived=True):
                product = map_leaves(torch.Tensor.detach, hessian(unflatten(point, v)))
                tape = recorder.tape(x_places + v_places, leaves(product))
                self.tapes[HESSIAN] = RecordedFunction(tape, product, len(v_places))


def example_values(
    tapes: Mapping[str, RecordedFunction], live: LiveOracle, point: Tree
) -> list[Tensor]:
    """In the shapes of the residuals or constraints, which a call of Python must declare."""
    return tapes[VALUES].example_result if VALUES in tapes else live.values(point)


class RecordedOracle:
    """Only a recording can call this oracle. What has no tape goes to the `bound` one."""

    def __init__(
        self,
        recorder: Recorder,
        tapes: Mapping[str, RecordedFunction],
        live: LiveOracle,
        point: Tree,
        values: list[Tensor],
        sparsity: Sparsity | None = None,
    ) -> None:
        """`recorder` has made the tapes. The other arguments give the shapes of the results."""
        self.recorder, self.tapes, self._point, self._values = recorder, tapes, point, values
        self._gradient, self._tangent = live.examples(point)
        self._training, self._sparsity, self._dim = live.training, sparsity, live.dim
        self._copies = sparsity.copies if sparsity else 1

    @property
    def structure(self) -> Hashable:
        """Equal for oracles that differ only in their numbers and their tensors' values."""
        tapes = tuple((name, function.tape) for name, function in self.tapes.items())
        point = tuple((leaf.dtype, leaf.device) for leaf in leaves(self._point))
        inputs = tuple(self.recorder.memory.captured_places), len(self.recorder.numbers)
        is_riemannian = type(self._gradient) is Riemannian
        return tapes, point, inputs, tuple(map(len, self._values)), is_riemannian, self._copies

    def describe(self) -> list[str]:
        tapes = (function.tape for function in self.tapes.values())
        return self.recorder.describe(tape for tape in tapes if isinstance(tape, Tape))

    def call(self, name: str, *arguments: Tree) -> Tree:
        if self._sparsity and self._sparsity.split_push and name == SPLIT_PUSH:
            return self._sparsity.split_push(*arguments)
        if self._sparsity and name in (COLOURS, FACTOR):
            return self._sparsity.recorded(name, self._example_result(name))()
        python = functools.partial(bound.call, name, map_leaves(lambda _: None, arguments))
        return self._function(name, python, self._example_result(name))(*arguments)

    def _example_result(self, name: str) -> Tree:
        scalar = _scalar(self._point)
        if name == EVALUATE and (training := self._training):
            return scalar, training.with_offsets(self._point), training.example_effects(scalar)
        if name == EVALUATE:
            return scalar, self._gradient
        if name in (COLOURS, FACTOR):
            colours = scalar.long().repeat(self._copies, self._dim)
            return [colours] if name == COLOURS else [scalar.long(), colours]
        if name == PUSH:
            return scalar.new_zeros(sum(map(len, self._values)))
        others = {SCHEDULE: scalar, VALUES: self._values, PRECONDITION: self._tangent}
        return others.get(name, self._point)

    def hessian_at(self, point: Tree) -> Operator:
        if HESSIAN not in self.tapes:
            point = self._function(HESSIAN, bound.linearize, _scalar(point))(point)

        def product(vector: Tree) -> Tree:
            python = functools.partial(bound.hessian_product, map_leaves(lambda _: None, vector))
            return self._function(HESSIAN, python, vector)(point, vector)

        return product

    def _function(self, name: str, python: Callable[..., Tree], example: Tree) -> RecordedFunction:
        return self.tapes.get(name) or RecordedFunction(PythonCode(python), example)


def _scalar(point: Tree) -> Tensor:
    like = leaves(point)[0]  # not `new_zeros`, by which the program would capture it
    return torch.zeros((), dtype=like.dtype, device=like.device)
