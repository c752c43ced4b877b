"""The oracle that calls the user's functions in Python, and derives the rest by autodiff.

Points and vectors go in, and checked values come out. The recorder watches it, the comparisons take
it as the truth, and a function that cannot be compiled runs through it on each step.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from ..compiler import PlainRecurrences, differentiate, has_custom_backward, pull_back
from ..helpers.matmul_precision import in_users_modes
from ..helpers.trees import Tree, as_tensor, from_vector, leaves, map_leaves, unflatten, variable
from ..manifolds import Manifold
from ..manifolds.internal import conform_point, conform_tangent
from .differences import EntryLimits, jacobian
from .functions import (
    COLOURS,
    CURVATURE,
    EVALUATE,
    FACTOR,
    PULL,
    PUSH,
    Function,
    Functions,
    Hessian,
    Operator,
    Riemannian,
)
from .minibatches import take_samples
from .needs import Needs
from .robust import Reweighted
from .sparsity import LiveSparsity
from .training import Effects, Pass, Training
from .vector_functions import Differenced, VectorFunction, WithJacobian


@dataclasses.dataclass(eq=False)
class LiveOracle:
    _manifold: Manifold
    _functions: Functions
    _args: tuple[Any, ...]
    _needs: Needs = Needs.GRADIENT
    differences_gradient: bool = False
    differences_jacobian: bool = False  # of residuals or constraints
    training: Training | None = None
    limits: EntryLimits = None  # within which differences stay

    @property
    def uses_autodiff(self) -> bool:
        functions = self._functions
        # Beside `hess`, the curvature term needs the normal part, which only autodiff then has.
        return Needs.GRADIENT in self._needs and (
            not functions.has_derivative
            or (functions.grad is None and functions.hessian is Hessian.EUCLIDEAN)
        )

    @property
    def dim(self) -> int:
        return self._manifold.dim

    @property
    def is_robust(self) -> bool:
        return self._functions.robust is not None

    @functools.cached_property
    def vector_function(self) -> VectorFunction:
        given = self._functions
        own = _vector_function(given, self._args, self._needs, self.differences_jacobian)
        if isinstance(own, Differenced):
            own.limits = self.limits
        return own if given.robust is None else Reweighted(own, given.robust, given.robust_scale)

    @functools.cached_property
    def sparsity(self) -> LiveSparsity:
        return LiveSparsity(self._manifold, self.vector_function)

    @property
    def _gradient_name(self) -> str:
        return "grad" if self._functions.grad is not None else "riemannian_gradient"

    def call(self, name: str, *arguments: Tree) -> Tree:
        if name in (PULL, PUSH, CURVATURE):
            return getattr(self.vector_function, name)(*arguments)
        return getattr(self.sparsity if name in (COLOURS, FACTOR) else self, name)(*arguments)

    def on_batch(self, indices: Tensor) -> "LiveOracle":
        return dataclasses.replace(self, _args=take_samples(self._args, indices))

    def cost(self, point: Tree) -> Tensor:
        with torch.enable_grad():  # the cost may take derivatives itself
            if Needs.RESIDUALS in self._needs:
                return self.vector_function.half_squares(point)
            returned = _run(self._functions.cost, _copy(point), *self._args)
        if (value := as_tensor(float(returned) if type(returned) is int else returned)) is None:
            raise TypeError(
                f"cost must return a real scalar, but returned {type(returned).__name__}. "
                "Return a tensor with one element."
            )
        if value.numel() != 1:
            raise ValueError(
                f"cost must return a real scalar, but returned shape {tuple(value.shape)}. "
                "Reduce it, as with .sum() or .mean()."
            )
        if value.is_complex() or (Needs.GRADIENT in self._needs and not value.is_floating_point()):
            remedy = "Take .real or .abs()." if value.is_complex() else "Compute it in floats."
            raise TypeError(f"cost must return a real scalar, but returned {value.dtype}. {remedy}")
        return (value.reshape(()) if value.ndim else value).to(leaves(point)[0])

    @property
    def gradient_source(self) -> str:
        """What of the user's gives the gradient, as the subject of a sentence."""
        if self._functions.jacobian is not None:
            return "jacobian"
        return "A custom backward" if self.uses_autodiff else self._gradient_name

    def has_custom_backward(self, point: Tree) -> bool:
        with torch.enable_grad():
            return has_custom_backward(self.cost(variable(point)))

    def evaluate(self, point: Tree, batch: Tensor | Pass | None = None) -> Tree:
        """The cost, and its gradient if that is needed. For a `Pass`, also its `Effects`."""
        if isinstance(batch, Pass):
            return self._train(point, batch)
        if batch is not None:
            return self.on_batch(batch).evaluate(point)
        if Needs.GRADIENT not in self._needs:
            return self.cost(point).detach(), ()
        if Needs.RESIDUALS in self._needs and not self.vector_function.follows_autograd:
            residuals = self.vector_function.value(point)
            is_plain = self._functions.robust is None
            cost = residuals.square().sum() / 2 if is_plain else self.cost(point).detach()
            return cost, self.vector_function.pull(point, residuals)
        with torch.enable_grad():
            cost, gradient = self._cost_and_gradient(point)
        return cost.detach(), _detach(gradient)

    def _train(self, point: Tree, given: Pass) -> tuple[Tensor, Tree, Effects]:
        training = self.training
        assert training is not None
        live = self.on_batch(given.indices) if leaves(given.indices) else self
        tables, effects = training.tables_in(point), list[Effects]()

        def cost(x: Tree, *args: Any) -> Tensor:
            value, found = training.forward(x, tables, given.buffers, *args)
            effects.append(found)
            return value

        of_offsets = dataclasses.replace(live, _functions=Functions(cost))
        value, gradient = of_offsets.evaluate(training.with_offsets(point))
        return value, gradient, map_leaves(_constant, effects[0])

    def _cost_and_gradient(self, point: Tree) -> tuple[Tensor, Tree]:
        if self.differences_gradient:
            return self.cost(point), from_vector(point, jacobian(self.cost, point, 1, self.limits))
        if self.uses_autodiff:
            return self._differentiate(variable(point), twice=False)[:2]
        cost, gradient = self.cost(point), self._call(self._gradient_name, point)
        return cost, Riemannian(gradient) if self._is_intrinsic else gradient

    def examples(self, point: Tree) -> tuple[Tree, Tree]:
        """In the shapes of the gradient that `evaluate` gives, and of a tangent vector."""
        tangent = self._manifold.point_as_tangent(point)
        if Needs.GRADIENT not in self._needs:
            return (), tangent
        return Riemannian(tangent) if self._is_intrinsic else point, tangent

    @property
    def _is_intrinsic(self) -> bool:
        is_used = self._functions.riemannian_gradient is not None and not self.uses_autodiff
        return is_used and not (self._manifold.has_euclidean_metric or self.differences_gradient)

    def values(self, point: Tree) -> list[Tensor]:
        return self.vector_function.parts(point)

    def violation(self, point: Tree) -> Tensor:
        """The largest of all |h(x)| and g(x), or 0."""
        h, g = self.values(point)
        return torch.cat([h.abs(), g, h.new_zeros(1)]).amax()

    def schedule(self, step: Tensor) -> Tensor:
        assert self._functions.schedule is not None
        returned = in_users_modes(self._functions.schedule, step.clone())
        if (factor := as_tensor(returned)) is None or factor.numel() != 1:
            raise TypeError(f"schedule must return one number, but returned {returned!r}.")
        return factor.detach().reshape(()).to(step)

    def linearize(self, point: Tree) -> tuple[Tensor, Tree, Operator]:
        """The cost, its gradient and its Hessian, all by autodiff."""
        with torch.enable_grad():
            cost, gradient, hessian = self._differentiate(variable(point), twice=True)
        return cost.detach(), _detach(gradient), hessian

    def hessian_at(self, point: Tree) -> Operator:
        source = self._functions.hessian
        if source in (Hessian.EUCLIDEAN, Hessian.RIEMANNIAN):
            return lambda vector: _detach(self._call(source.value, point, vector))
        if source is Hessian.OF_GRADIENT:
            with torch.enable_grad():
                x = variable(point)
                gradient = self._call(self._gradient_name, x)
            if all(leaf.requires_grad for leaf in leaves(gradient)):
                return _derivative(gradient, x)
            # It is constant, or it was computed outside autograd. The cost can tell.
            return self._hessian_of_cost(point, gradient)
        return self.linearize(point)[2]

    def precondition(self, point: Tree, vector: Tree) -> Tree:
        return _detach(self._call("preconditioner", point, vector))

    def _hessian_of_cost(self, point: Tree, given_gradient: Tree) -> Operator:
        _, gradient, hessian = self.linearize(point)
        if not self._manifold.has_euclidean_metric:
            return hessian
        # The solver adds the curvature term of the given gradient, whose normal part may differ.
        missing = map_leaves(torch.sub, gradient, _detach(given_gradient))
        convert = self._manifold.euclidean_to_riemannian_hessian
        return lambda vector: convert(point, missing, hessian(vector), vector)

    def _differentiate(self, x: Tree, *, twice: bool) -> tuple[Tensor, Tree, Operator]:
        cost = self.cost(x)
        gradient, product = differentiate(cost, leaves(x), twice=twice)
        return cost, unflatten(x, gradient), lambda v: unflatten(v, product(leaves(v)))

    def _call(self, name: str, point: Tree, *vectors: Tree) -> Tree:
        with torch.enable_grad():
            result = _run(getattr(self._functions, name), *_copy((point, *vectors)), *self._args)
        M = self._manifold
        conform = conform_point if name in ("grad", "hess") else conform_tangent
        result = conform(M, result, f"The result of {name}")
        if any(leaf.is_complex() for leaf in leaves(result)):
            raise TypeError(f"The result of {name} must be real, but is complex. Take .real.")
        return map_leaves(lambda leaf: leaf.to_dense().to(leaves(point)[0]), result)


class Forgiving:
    """Gives NaN where a factorisation in the cost fails, as a compiled batch does."""

    def __init__(self, live: LiveOracle) -> None:
        self._live, self.hessian_at = live, live.hessian_at

    def call(self, name: str, *arguments: Tree) -> Tree:
        try:
            return self._live.call(name, *arguments)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            if name != EVALUATE:
                raise
        like = leaves(arguments)[0].new_zeros(()), self._live.examples(arguments[0])[0]
        return map_leaves(lambda leaf: torch.full_like(leaf, torch.nan), like)


def _vector_function(
    functions: Functions, args: tuple[Any, ...], needs: Needs, differenced: bool
) -> VectorFunction:
    def bound(name: str) -> Any:
        function = getattr(functions, name)
        return None if function is None else lambda point: _run(function, point, *args)

    if functions.jacobian is not None:
        return WithJacobian(bound("cost"), bound("jacobian"))
    names = ["cost"] if Needs.RESIDUALS in needs else ["equality", "inequality"]
    return (Differenced if differenced else VectorFunction)({name: bound(name) for name in names})


def _run(function: Function, point: Tree, *others: Any) -> Any:
    if not leaves(point)[0].is_cuda:
        return in_users_modes(function, point, *others)
    with PlainRecurrences():
        return in_users_modes(function, point, *others)


def _derivative(gradient: Tree, x: Tree) -> Operator:
    # A Hessian is symmetric, so reverse mode gives its product. It covers more than forward mode.
    def product(vector: Tree) -> Tree:
        return unflatten(vector, pull_back(leaves(gradient), leaves(vector), leaves(x), False))

    return product


def _copy(tree: Tree) -> Tree:
    """A function may change its argument, or keep it."""
    return map_leaves(torch.clone, tree)


def _constant(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _detach(tree: Tree) -> Tree:
    return map_leaves(torch.Tensor.detach, tree)
