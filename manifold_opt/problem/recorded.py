"""A problem's functions as tapes."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ..compiler.iteration import RecordedFunction
from ..compiler.recorder import Recorder
from ..helpers.trees import Tree, leaves, map_leaves, unflatten
from .functions import Hessian, LiveOracle, Operator


class RecordedOracle:
    """Runs each function once at `point`. Afterwards only a recording can call this oracle.

    The recorder's first captured tensors are `arguments`, whether or not they are used.
    """

    def __init__(
        self,
        live: LiveOracle,
        point: Tree,
        arguments: Sequence[Tensor],
        hessian: Hessian,
        preconditioned: bool,
    ) -> None:
        self.recorder = Recorder()
        self.hessian_error: RuntimeError | None = None
        """Why autodiff could not give Hessian products."""
        self._functions: dict[str, RecordedFunction] = {}
        self.recorder.places(arguments)
        if hessian is Hessian.OF_COST:
            self._record_linearization(live, point)
        else:
            self._record("evaluate", live.evaluate, point)
        if hessian in (Hessian.EUCLIDEAN, Hessian.RIEMANNIAN, Hessian.OF_GRADIENT):
            try:
                self._record("hessian", lambda x, v: live.hessian_at(x)(v), point, self._gradient())
            except RuntimeError as error:
                if hessian is not Hessian.OF_GRADIENT:
                    raise
                self.hessian_error = error
        if preconditioned:
            self._record("precondition", live.precondition, point, self._gradient())

    @property
    def structure(self) -> Hashable:
        """Equal for oracles that differ only in their numbers and their tensors' values."""
        tapes = tuple((name, function.tape) for name, function in self._functions.items())
        return tapes, tuple(self.recorder.memory.captured_places)

    def evaluate(self, point: Tree) -> tuple[Tensor, Tree]:
        return self._functions["evaluate"](point)

    def hessian_at(self, point: Tree) -> Operator:
        return lambda vector: self._functions["hessian"](point, vector)

    def precondition(self, point: Tree, vector: Tree) -> Tree:
        return self._functions["precondition"](point, vector)

    def _gradient(self) -> Tree:
        return self._functions["evaluate"].example_result[1]

    def _record(self, name: str, function: Callable[..., Tree], *examples: Tree) -> None:
        with self.recorder.recording():
            copies, places = self.recorder.fresh(leaves(examples))
            result = function(*unflatten(examples, copies))
            self._functions[name] = RecordedFunction(
                self.recorder.tape(places, leaves(result)), result
            )

    def _record_linearization(self, live: LiveOracle, point: Tree) -> None:
        """One run of the cost serves both tapes: the Hessian's goes on where the other ends."""
        recorder = self.recorder
        with recorder.recording():
            x, x_places = recorder.fresh(leaves(point))
            cost, gradient, hessian = live.linearize(unflatten(point, x))
            tape = recorder.tape(x_places, [cost, *leaves(gradient)])
            self._functions["evaluate"] = RecordedFunction(tape, (cost, gradient))
            v, v_places = recorder.fresh(leaves(gradient))
            try:
                product = map_leaves(torch.Tensor.detach, hessian(unflatten(point, v)))
            except RuntimeError as error:
                self.hessian_error = error
            else:
                tape = recorder.tape(x_places + v_places, leaves(product))
                self._functions["hessian"] = RecordedFunction(tape, product)
