"""A problem's functions as tapes. One that cannot be recorded stays a call of its Python."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from ..compiler.iteration import RecordedFunction
from ..compiler.recorder import Objection, Recorder, RecordingTooLong
from ..compiler.tape import PythonCode
from ..helpers.trees import Tree, leaves, map_leaves, unflatten
from . import bound
from .functions import Hessian, LiveOracle, Operator

EVALUATE, HESSIAN, PRECONDITION = "evaluate", "hessian", "precondition"


class RecordedOracle:
    """Only a recording can call this oracle.

    The recorder's first captured tensors are `arguments`, whether or not they are used.
    """

    def __init__(self, point: Tree, arguments: Sequence[Tensor]) -> None:
        self.recorder = Recorder()
        self.recorder.places(arguments)
        self.tapes: dict[str, RecordedFunction] = {}
        self.objections: dict[str, Objection] = {}
        self.hessian_error: RuntimeError | None = None
        """Why autodiff could not give Hessian products."""
        self._point, self._arguments = point, arguments

    def record(self, live: LiveOracle, hessian: Hessian, preconditioned: bool) -> None:
        """Runs each function once."""
        if hessian is Hessian.OF_COST:
            self._record_linearization(live)
        else:
            self._record(EVALUATE, live.evaluate, self._point)
        gradient = self.tapes[EVALUATE].example_result[1] if self.tapes else self._point
        if hessian in (Hessian.EUCLIDEAN, Hessian.RIEMANNIAN, Hessian.OF_GRADIENT):
            try:
                self._record(HESSIAN, lambda x, v: live.hessian_at(x)(v), self._point, gradient)
            except RuntimeError as error:
                if hessian is not Hessian.OF_GRADIENT:
                    raise
                self.hessian_error = error
        if preconditioned:
            self._record(PRECONDITION, live.precondition, self._point, gradient)
        if shared := self.recorder.shared_state:
            self.leave_to_python(shared, EVALUATE, HESSIAN, PRECONDITION)

    def leave_to_python(self, objection: Objection, *names: str) -> None:
        for name in names:
            self.tapes.pop(name, None)
            self.objections[name] = objection

    def drop_hessian(self) -> None:
        self.tapes.pop(HESSIAN, None)
        self.objections.pop(HESSIAN, None)

    def forget_unless_taped(self) -> None:
        """So that the path which Python took at the start is no part of the program."""
        if not self.tapes:
            self.recorder = Recorder()
            self.recorder.places(self._arguments)

    @property
    def structure(self) -> Hashable:
        """Equal for oracles that differ only in their numbers and their tensors' values."""
        tapes = tuple((name, function.tape) for name, function in self.tapes.items())
        point = tuple((leaf.dtype, leaf.device) for leaf in leaves(self._point))
        inputs = tuple(self.recorder.memory.captured_places), len(self.recorder.numbers)
        return tapes, tuple(self.objections), point, inputs

    def evaluate(self, point: Tree) -> tuple[Tensor, Tree]:
        result = self._scalar(), self._point
        return self._function(EVALUATE, bound.evaluate, result)(point)

    def hessian_at(self, point: Tree) -> Operator:
        if HESSIAN not in self.tapes:
            point = self._function(HESSIAN, bound.linearize, self._scalar())(point)
        product = self._function(HESSIAN, bound.hessian_product, self._point)
        return lambda vector: product(point, vector)

    def precondition(self, point: Tree, vector: Tree) -> Tree:
        return self._function(PRECONDITION, bound.precondition, self._point)(point, vector)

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
            try:
                product = map_leaves(torch.Tensor.detach, hessian(unflatten(point, v)))
            except RuntimeError as error:
                self.hessian_error = error
            else:
                tape = recorder.tape(x_places + v_places, leaves(product))
                self.tapes[HESSIAN] = RecordedFunction(tape, product)
