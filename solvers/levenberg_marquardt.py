"""Levenberg and Marquardt's method as a scaled trust region (Moré, 1978)."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..driver.entry import solver
from ..helpers.control import accept_if
from ..helpers.precision import relative_noise
from ..helpers.trees import Tree
from ..manifolds import Manifold
from ..method.settings import ByDtype, Setting, count, not_negative, one_of
from ..problem import Evaluations, Iterate, Needs, Problem
from .bounded_step import bounded_step
from .chosen_gauss_newton import ChosenDense, DenseIfNeeded, choose, is_cheap
from .dense_gauss_newton import Dense
from .gauss_newton import Blockwise, MatrixFree, ModelStep
from .sparse_gauss_newton import LastStep, RequiredSparse, Sparse

_FEW_PARAMETERS = 64
_MAX_DENSE = 10_000
_NAMES = {
    Dense: "dense",
    ChosenDense: "dense",
    DenseIfNeeded: "iterative, or dense where that fails",
    MatrixFree: "iterative",
    Blockwise: "iterative",
}
_LEAST_CURVATURE = 1e-3
_MINOR_GAIN = 1e-6  # at most, as a share of the cost
_COSTLY_STEPS = 1000  # parameters, beyond which a solve ends after fewer minor steps

Size = tuple[int, int, int]
"""Counts the parameters, the residuals, and the instances that are solved at one time."""


class State(NamedTuple):
    iterate: Iterate
    scales: Tree  # D: the largest norm that each column of the Jacobian has had
    radius: Tensor  # for ‖Dδ‖, or 0 before the first step
    is_near: Tensor
    is_solved: Tensor
    no_cost: Tensor  # what is negligible beside the start's
    no_size: Tensor
    step_size: Tensor
    evaluations: Evaluations
    # Each of these is empty unless it is used.
    last: Tree = ()  # what `Sparse` knows from the step before
    least_curvature: tuple[Tensor, ...] = ()  # of a robust loss, as in `Problem`
    minor_steps: tuple[Tensor, ...] = ()  # in a row


class LevenbergMarquardt(NamedTuple):
    step_tolerance: Setting
    subproblem: Dense | ChosenDense | MatrixFree | Blockwise | Sparse

    @property
    def needs(self) -> Needs:
        needs = Needs.GRADIENT | Needs.RESIDUALS | Needs.OWN_TEST
        is_sparse = isinstance(self.subproblem, (Sparse, Blockwise))
        return needs | Needs.SPARSITY if is_sparse else needs

    @property
    def requires_sparsity(self) -> bool:
        return isinstance(self.subproblem, RequiredSparse)

    @property
    def linear_solver(self) -> str:
        return _NAMES.get(type(self.subproblem), "sparse")

    def without_sparsity(self, size: Size | None = None) -> "LevenbergMarquardt":
        """Without a `size`, CG is used."""
        kind = choose(*size) if size else MatrixFree
        return self._replace(subproblem=kind(*self.subproblem[:1]))

    def by_blocks(self, size: Size | None = None) -> "LevenbergMarquardt":
        """For sparse residuals, where no sparse factorisation can serve."""
        may_be_dense = size and is_cheap(*size[:2]) and choose(*size) is not MatrixFree
        if may_be_dense and not self.requires_sparsity:
            return self._replace(subproblem=ChosenDense(*self.subproblem[:1]))
        return self._replace(subproblem=Blockwise(*self.subproblem[:1]))

    def init(self, problem: Problem, start: Tree) -> State:
        first = problem.evaluate_start(start)
        zero, scales = torch.zeros_like(first.cost), self.subproblem.no_scales(problem, start)
        no, eps = zero.bool(), torch.finfo(zero.dtype).eps
        size = problem.flat.point_magnitude(start).clamp(max=1)
        negligible = eps**2 * first.cost, 10 * eps**0.5 * size
        state = State(first, scales, zero, no, no, *negligible, zero, Evaluations.of_start(first))
        return state._replace(
            last=LastStep.before(first) if isinstance(self.subproblem, Sparse) else (),
            least_curvature=(zero + 1,) * problem.is_robust,
            minor_steps=(zero.long(),) * (problem.is_robust or Needs.SPARSITY in self.needs),
        )

    def step(self, problem: Problem, state: State) -> State:
        M, current = problem.flat, state.iterate
        problem = dataclasses.replace(problem, least_curvature=state.least_curvature)
        subproblem: Any = self.subproblem
        subproblem = subproblem._replace(last=state.last) if state.last else subproblem
        solve = partial(bounded_step, subproblem) if problem.box else subproblem.solve
        model = solve(problem, current, state.scales, state.radius, state.is_near)
        candidate = problem.evaluate(problem.flat_step(current.point, model.step))

        actual = current.cost - candidate.cost
        # Where roundoff hides the change, the trapezoidal rule gives it from the two slopes.
        carried = M.transport(current.point, candidate.point, model.step)
        here, there = map(problem.flat_gradient, (current, candidate))
        slopes = M.inner_product(current.point, here, model.step)
        slopes = slopes + M.inner_product(candidate.point, there, carried)
        is_hidden = _may_be_roundoff(actual, current, model)
        rho = torch.where(is_hidden, -slopes / 2, actual) / model.decrease
        accept = (rho > 1e-4) & candidate.is_finite

        shrink = ~accept | (rho < 1 / 4)
        larger = torch.maximum(model.radius, 2 * model.length)
        smaller = torch.fmin(model.radius, 2 * model.length) / 4
        radius = torch.where(shrink, smaller, torch.where(rho > 3 / 4, larger, model.radius))
        for least in state.least_curvature:  # then that is to blame, and not the radius
            radius = torch.where(shrink & (least < 1), model.radius, radius)

        # Where a retraction or the residuals lose more than the last digit, steps hop about the
        # solution. The slopes accept them, so the radius never runs out, but they gain nothing.
        is_futile = accept & (actual <= 0) & (candidate.gradient_norm > current.gradient_norm / 2)
        # A large parameter that stays put says nothing about the others. But one that tends to 0
        # has no size of its own to go by, so there the cost must have vanished.
        extent = torch.where(current.cost <= state.no_cost, model.extent, model.moved_extent)
        is_near = self._is_solved(current, model, extent, is_futile | state.is_near)
        # Towards a solution at the origin the test above has nothing to be relative to.
        has_vanished = (current.cost <= state.no_cost) & (
            M.point_magnitude(current.point) <= state.no_size
        )
        # A few outliers, or the weakest directions of a long chain, can take very long to settle.
        # Only undamped steps tell, since a short radius makes any step gain little.
        little = (100 * self.step_tolerance).clamp(max=_MINOR_GAIN) * current.cost
        is_minor = accept & model.is_accurate & (model.full_decrease <= little)
        is_minor = is_minor & (model.decrease >= model.full_decrease / 2)
        minor_steps = tuple((n + is_minor) * ~(actual > little) for n in state.minor_steps)
        is_solved = (is_near & model.is_accurate) | model.is_level | has_vanished
        for steps in minor_steps:
            is_solved = is_solved | (steps >= (10 if M.dim > _COSTLY_STEPS else 100))
        return State(
            iterate=accept_if(accept, candidate, current),
            scales=model.scales,
            radius=radius,
            is_near=is_near,
            no_cost=state.no_cost,
            no_size=state.no_size,
            is_solved=is_solved,
            step_size=torch.where(accept, M.norm(current.point, model.step), 0.0),
            evaluations=state.evaluations.plus(1, model.products),
            last=model.last and model.last.after(accept & ((rho - 1).abs() < 1 / 4)),
            least_curvature=tuple(_adapted(least, rho) for least in state.least_curvature),
            minor_steps=minor_steps,
        )

    def _is_solved(
        self, at: Iterate, model: ModelStep, extent: Tensor, is_futile: Tensor
    ) -> Tensor:
        eps, residual_norm = torch.finfo(at.cost.dtype).eps, _residual_norm(at)
        # Residuals are differences of numbers as large as ‖Dx‖, and carry their roundoff.
        roundoff = eps * (residual_norm + extent)
        # The undamped step says how far the solution is, which a damped one would understate.
        is_short = model.full_length <= self.step_tolerance * model.extent
        # One large parameter makes every step look short, even one that would gain much.
        is_close = model.full_length <= self.step_tolerance * (residual_norm + extent)
        gains_little = model.full_decrease <= 100 * self.step_tolerance * at.cost
        removable = (2 * model.full_decrease).sqrt()  # what that step takes off the residuals
        may_be_noise = removable <= 2 * relative_noise(at.cost.dtype) * (
            residual_norm + model.extent
        )
        is_noise = (removable <= roundoff) | (may_be_noise & is_short & is_futile)
        # With large residuals JᵀJ may be singular at the solution, where that step stays long.
        is_stationary = model.slope <= 10 * eps**0.5 * residual_norm
        # CG gives no undamped step once the radius is small, so there the slope must tell.
        is_stationary = is_stationary | (model.slope <= 16 * roundoff)
        is_exhausted = model.radius <= 16 * roundoff
        is_done = is_short & is_close & gains_little
        return is_done | is_noise | (is_exhausted & (is_short | is_stationary))


def _adapted(least_curvature: Tensor, rho: Tensor) -> Tensor:
    """A step that gains more than its model has promised was too cautious."""
    higher = least_curvature.where(rho > 1 / 2, 4 * least_curvature)
    return torch.where(rho > 5 / 4, least_curvature / 4, higher).clamp(_LEAST_CURVATURE, 1)


def _residual_norm(at: Iterate) -> Tensor:
    return (2 * at.cost).sqrt()


def _may_be_roundoff(decrease: Tensor, at: Iterate, model: ModelStep) -> Tensor:
    eps, norm = torch.finfo(at.cost.dtype).eps, _residual_norm(at)
    noise = relative_noise(at.cost.dtype) * norm * (norm + model.moved_extent)
    # That estimate is generous, so it never excuses a rise in the first half of the digits.
    return (decrease.abs() <= noise) & (-decrease <= eps**0.5 * at.cost)


@solver("jacobian", "robust", "robust_scale", "bounds")
def levenberg_marquardt(
    M: Manifold,
    *,
    step_tolerance: float | None = None,
    linear_solver: str = "auto",
    dense: bool | None = None,
    max_inner_iterations: int | None = None,
) -> LevenbergMarquardt:
    """Minimise ½‖r‖² over the manifold `M`, where `cost(x, *args)` gives the residuals r.

    They are a tensor of any shape, or a list of them, and may be complex. Besides the options of
    every solver, it takes:

    jacobian: a function of `(x, *args)` that returns the Euclidean Jacobian, of shape
        (residuals, *x.shape), or for a product a tree of those. By default autodiff is used.
    robust: "huber", "soft_l1", "cauchy", "tukey" or a function ρ. The cost is then
        ½ Σ s²ρ(‖rᵢ‖²/s²), where s is `robust_scale`, and rᵢ is one entry of a vector of residuals,
        or one row of a tensor with more axes. For a list of tensors, both may be lists.
    bounds: a pair (lower, upper) for the Euclidean entries. Each is a number, None, or like x.
    step_tolerance: it has converged when the undamped step δ has ‖Dδ‖ ≤ step_tolerance·‖Dx‖, and
        would barely lower the cost. D holds the norms of the Jacobian's columns. By default 1e-9,
        and 1e-5 in float32. Passing `min_gradient_norm` or `stop` replaces this test.
    linear_solver: "dense" forms and factorises JᵀJ. "sparse" does so with only those entries that
        can be nonzero. "iterative" takes up to `max_inner_iterations` steps of CG, by default twice
        `M.dim`. "auto" is dense if `M.dim` is at most 64, or else sparse if that is possible and
        cheap, or else dense if that is cheap and the residuals are no fewer than the parameters, or
        else iterative, with a dense step wherever CG fails and memory allows.
    dense: True stands for "dense", and False for "iterative".
    """
    one_of("linear_solver", linear_solver, ("auto", "dense", "sparse", "iterative"))
    if dense is not None:
        if linear_solver != "auto":
            raise TypeError("dense and linear_solver say the same thing. Pass only one of them.")
        linear_solver = "dense" if dense else "iterative"
    if linear_solver == "auto" and M.dim <= _FEW_PARAMETERS:
        linear_solver = "dense"
    elif linear_solver == "auto" and max_inner_iterations is not None:
        linear_solver = "iterative"
    if linear_solver == "dense" and M.dim > _MAX_DENSE:
        option = "dense=True" if dense else "linear_solver='dense'"
        raise ValueError(f"{option} takes {_MAX_DENSE:,} parameters, but {M} has {M.dim:,}.")
    if max_inner_iterations is None:
        max_inner_iterations = max(2 * M.dim, 1)
    tolerance: Setting = ByDtype(1e-9, 1e-5)
    if step_tolerance is not None:
        tolerance = not_negative("step_tolerance", step_tolerance)
    max_products = count("max_inner_iterations", max_inner_iterations)
    subproblems: dict[str, Dense | MatrixFree | Sparse] = {
        "auto": Sparse(max_products),
        "dense": Dense(),
        "sparse": RequiredSparse(max_products),
        "iterative": MatrixFree(max_products),
    }
    return LevenbergMarquardt(tolerance, subproblems[linear_solver])
