"""Riemannian conjugate gradients (Absil, Mahony and Sepulchre, §8.3; Sato, 2022).

The rules for β are surveyed by Hager and Zhang (2006).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..driver.entry import FIRST_ORDER, solver
from ..helpers.trees import Tree, add_scaled, scale, select
from ..manifolds import Manifold
from ..method.settings import Setting, one_of, positive, real
from ..problem import Evaluations, Iterate, Needs, Problem
from .line_search import LineSearch, make_line_search

BETA_RULES = "FletcherReeves", "PolakRibiere", "HestenesStiefel", "HagerZhang", "LiuStorey"
_DESCENT = 0.01  # the share of the gradient's own slope that a direction must have


class State(NamedTuple):
    iterate: Iterate
    z: Tree  # the preconditioned gradient
    direction: Tree
    t: Tensor  # the multiple of the direction to try first
    step_size: Tensor
    evaluations: Evaluations


class ConjugateGradient(NamedTuple):
    beta_rule: str
    orth_value: Setting
    initial_step_size: Setting
    line_search: LineSearch

    @property
    def needs(self) -> Needs:
        return Needs.GRADIENT

    def init(self, problem: Problem, start: Tree) -> State:
        first = problem.evaluate(start)
        z = problem.precondition(start, first.gradient)
        t = self.initial_step_size / problem.manifold.norm(start, z)
        return State(first, z, scale(-1, z), t, torch.zeros_like(t), Evaluations.of_start(first))

    def step(self, problem: Problem, state: State) -> State:
        M, old = problem.manifold, state.iterate
        search = self.line_search.search(problem, old, state.direction, state.t)
        new, x = search.iterate, search.iterate.point

        def inner(u: Tree, v: Tree) -> Tensor:
            return M.inner_product(x, u, v)

        def carried(u: Tree) -> Tree:
            return M.transport(old.point, x, u)

        g, z, d = new.gradient, problem.precondition(x, new.gradient), carried(state.direction)
        y, z_change = add_scaled(g, -1, carried(old.gradient)), add_scaled(z, -1, carried(state.z))
        g_z, y_z, d_y, d_g = inner(g, z), inner(y, z), inner(d, y), inner(d, g)
        old_g_z = M.inner_product(old.point, old.gradient, state.z)
        old_slope = M.inner_product(old.point, old.gradient, state.direction)
        betas = {
            "FletcherReeves": lambda: g_z / old_g_z,
            "PolakRibiere": lambda: (y_z / old_g_z).clamp(min=0),
            "HestenesStiefel": lambda: (y_z / d_y).clamp(min=0),
            "LiuStorey": lambda: (torch.minimum(y_z, g_z) / -old_slope).clamp(min=0),
            # With their bound of 2013, which unlike the first does not depend on the cost's scale.
            "HagerZhang": lambda: torch.maximum(
                (y_z - 2 * inner(y, z_change) * (d_g / d_y)) / d_y, 0.4 * old_slope / inner(d, d)
            ),
        }
        beta = betas[self.beta_rule]()

        # Powell's test: a restart is due once successive gradients are far from orthogonal.
        is_orthogonal = (g_z - y_z).abs() < self.orth_value * g_z
        descends = beta.isfinite() & (beta * d_g - g_z <= -_DESCENT * g_z)
        restart = ~(search.found & is_orthogonal & descends)
        direction = select(restart, scale(-1, z), add_scaled(scale(-1, z), beta, d))

        step_size = search.t * M.norm(old.point, state.direction)
        # Expect the last step's gain again, but go no more than a few times as far.
        t = self.line_search.optimism * search.t * (old_slope / inner(g, direction))
        t = torch.minimum(t, 4 * step_size / M.norm(x, direction))
        return State(
            iterate=new,
            z=z,
            direction=direction,
            t=t,
            step_size=torch.where(search.found, step_size, 0.0),
            evaluations=state.evaluations.plus(search.trials),
        )


@solver(*FIRST_ORDER, "preconditioner")
def conjugate_gradient(
    M: Manifold,
    *,
    beta_rule: str = "HestenesStiefel",
    orth_value: float | None = None,
    initial_step_size: float = 1.0,
    line_search: str = "wolfe",
    sufficient_decrease: float = 1e-4,
    contraction: float = 0.5,
    curvature: float = 0.1,
) -> ConjugateGradient:
    """Minimise `cost(x, *args)` over the manifold `M` by nonlinear conjugate gradients.

    Besides the options of every solver, and those of `gradient_descent`'s line search, it takes:

    beta_rule: "HestenesStiefel", "PolakRibiere", "HagerZhang", "LiuStorey" or "FletcherReeves".
    orth_value: restart when ⟨old gradient, gradient⟩ exceeds this multiple of ‖gradient‖². By
        default 0.2 for "FletcherReeves", which is slow without restarts, and else infinite.
    preconditioner: a function of `(x, v, *args)` that approximates Hess⁻¹ v. It must be symmetric
        and positive definite.
    """
    if orth_value is None:
        orth_value = 0.2 if beta_rule == "FletcherReeves" else math.inf
    return ConjugateGradient(
        beta_rule=one_of("beta_rule", beta_rule, BETA_RULES),
        orth_value=real("orth_value", orth_value, "positive", lambda value: value > 0),
        initial_step_size=positive("initial_step_size", initial_step_size),
        line_search=make_line_search(M, line_search, sufficient_decrease, contraction, curvature),
    )
