"""A problem's functions as tapes. One that cannot be recorded stays a call of its Python."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from ..compiler import Objection, PythonCode, RecordedFunction, Recorder, RecordingTooLong
from ..helpers.trees import Tree, leaves, map_leaves, unflatten
from . import bound
from .functions import (
    CURVATURE,
    EVALUATE,
    HESSIAN,
    PRECONDITION,
    PULL,
    PUSH,
    SCHEDULE,
    VALUES,
    Hessian,
    Operator,
)
from .live import LiveOracle


class RecordedOracle:
    """Only a recording can call this oracle.

    The recorder's first captured tensors are `arguments`, whether or not they are used.
    """

    def __init__(self, point: Tree, arguments: Sequence[Tensor], live: LiveOracle) -> None:
        self.recorder = Recorder()
        self.recorder.places(arguments)
        self._first_recorder = self.recorder
        self.tapes: dict[str, RecordedFunction] = {}
        self.objections: dict[str, Objection] = {}
        self.hessian_error: RuntimeError | None = None
        """Why autodiff could not give Hessian products."""
        self._point, self._arguments = point, arguments
        self._gradient, self._tangent = live.examples(point)
        self._values: list[Tensor] = []

    def record(
        self, live: LiveOracle, names: Sequence[str], hessian: Hessian, batch: Tensor | None
    ) -> None:
        """Runs each of the named functions once. `batch` is an example of a minibatch's indices."""
        x = self._point
        if hessian is Hessian.OF_COST:
            self._record_linearization(live)
        else:
            self._record(EVALUATE, live.evaluate, x, *([] if batch is None else [batch]))
        v, tangent = x, self._tangent  # recording needs only their shapes
        if HESSIAN in names and hessian is not Hessian.OF_COST:
            along = tangent if hessian is Hessian.RIEMANNIAN else v
            with self._noting_hessian_error(hessian is Hessian.OF_GRADIENT):
                self._record(HESSIAN, lambda x, v: live.hessian_at(x)(v), x, along)
        if VALUES in names:
            self._record(VALUES, live.values, x)
            self.learn_shapes(live)
        w = torch.cat(self._values) if self._values else None
        examples = {PRECONDITION: (x, tangent), SCHEDULE: (self._scalar(),), PULL: (x, w)}
        for name, arguments in (examples | {PUSH: (x, v), CURVATURE: (x, w, v)}).items():
            if name in names:
                with self._noting_hessian_error(name in (PUSH, CURVATURE)):
                    self._record(name, functools.partial(live.call, name), *arguments)
        if shared := self.recorder.shared_state:
            self.leave_to_python(shared, *names)

    def learn_shapes(self, live: LiveOracle) -> None:
        """Those of the residuals or constraints, which a call of Python must declare."""
        tape = self.tapes.get(VALUES)
        self._values = tape.example_result if tape else live.values(self._point)

    @contextlib.contextmanager
    def _noting_hessian_error(self, is_derived: bool) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not is_derived:
                raise
            self.hessian_error = error

    def leave_to_python(self, objection: Objection, *names: str) -> None:
        for name in names:
            self.tapes.pop(name, None)
            self.objections[name] = objection

    def expect_euclidean_gradient(self) -> None:
        self._gradient = self._point

    def drop_hessian(self) -> None:
        for name in (HESSIAN, PUSH, CURVATURE):
            self.tapes.pop(name, None)
            self.objections.pop(name, None)

    def forget_unless_taped(self) -> None:
        """So that the path which Python took at the start is no part of the program."""
        if not self.tapes:
            self.recorder = Recorder()
            self.recorder.places(self._arguments)

    @property
    def is_cut(self) -> bool:
        """Whether autograd loses track of x somewhere."""
        return self._first_recorder.cut is not None

    @property
    def structure(self) -> Hashable:
        """Equal for oracles that differ only in their numbers and their tensors' values."""
        tapes = tuple((name, function.tape) for name, function in self.tapes.items())
        point = tuple((leaf.dtype, leaf.device) for leaf in leaves(self._point))
        inputs = tuple(self.recorder.memory.captured_places), len(self.recorder.numbers)
        return tapes, tuple(self.objections), point, inputs, tuple(map(len, self._values))

    def call(self, name: str, *arguments: Tree) -> Tree:
        python = functools.partial(bound.call, name, map_leaves(lambda _: None, arguments))
        return self._function(name, python, self._example_result(name))(*arguments)

    def _example_result(self, name: str) -> Tree:
        if name == EVALUATE:
            return self._scalar(), self._gradient
        if name == PUSH:
            return leaves(self._point)[0].new_zeros(sum(map(len, self._values)))
        others = {SCHEDULE: self._scalar(), VALUES: self._values, PRECONDITION: self._tangent}
        return others.get(name, self._point)

    def hessian_at(self, point: Tree) -> Operator:
        if HESSIAN not in self.tapes:
            point = self._function(HESSIAN, bound.linearize, self._scalar())(point)

        def product(vector: Tree) -> Tree:
            python = functools.partial(bound.hessian_product, map_leaves(lambda _: None, vector))
            return self._function(HESSIAN, python, vector)(point, vector)

        return product

    def _function(self, name: str, python: Callable[..., Tree], example: Tree) -> RecordedFunction:
        return self.tapes.get(name) or RecordedFunction(PythonCode(python), example)

    def _scalar(self) -> Tensor:
        return leaves(self._point)[0].new_zeros(())

    @contextlib.contextmanager
    def _recording(self, *names: str) -> Iterator[None]:
        self.recorder.objection = None
        with contextlib.suppress(RecordingTooLong), self.recorder.recording():
            yield
        if self.recorder.objection:
            self.leave_to_python(self.recorder.objection, *names)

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
