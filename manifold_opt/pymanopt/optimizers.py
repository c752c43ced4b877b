"""pymanopt's five optimizers. Each maps its options to those of one of our solvers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from ..driver.entry import Solver
from ..helpers.diagnostics import warn_user
from ..helpers.trees import Tree
from ..manifolds.internal import conform_point
from ..method import stop
from ..solvers import (
    conjugate_gradient,
    gradient_descent,
    nelder_mead,
    particle_swarm,
    trust_regions,
)
from ..solvers.conjugate_gradient import BETA_RULES
from ._optimizer import Optimizer, as_count
from ._problem import Translated
from ._result import OptimizerResult

__all__ = ["ConjugateGradient", "NelderMead", "ParticleSwarm", "SteepestDescent", "TrustRegions"]

OPTIMIZERS = list(__all__)
"""Their names, as pymanopt lists them."""


class TrustRegions(Optimizer):
    """Runs `mo.trust_regions`. As in pymanopt, `miniter` does nothing."""

    kappa: float
    """The inner solve's target for linear convergence."""
    theta: float
    """The inner solve's exponent for superlinear convergence."""
    rho_prime: float
    """The share of the model's decrease that a step must achieve to be accepted."""

    def __init__(
        self,
        miniter: int = 3,
        kappa: float = 0.1,
        theta: float = 1.0,
        rho_prime: float = 0.1,
        use_rand: bool = False,
        rho_regularization: float = 1e3,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if use_rand:
            raise ValueError(
                "use_rand=True is not supported: the inner solve always starts from 0. To leave a "
                "saddle point, move initial_point off it by a small random step."
            )
        _warn_of_changes(rho_regularization=(rho_regularization, 1e3))
        self.kappa, self.theta, self.rho_prime = kappa, theta, rho_prime

    def run(
        self,
        problem: Any,
        *,
        initial_point: Tree = None,
        mininner: int = 1,
        maxinner: float | None = None,
        Delta_bar: float | None = None,
        Delta0: float | None = None,
    ) -> OptimizerResult:
        """Solve a `pymanopt.Problem`."""
        _warn_of_changes(mininner=(max(mininner, 1), 1))
        if Delta0 is None and Delta_bar is not None and Delta_bar < math.inf:
            Delta0 = Delta_bar / 8
        options = {
            "kappa": self.kappa,
            "theta": self.theta,
            "rho_prime": self.rho_prime,
            "max_inner_iterations": None if maxinner is None else as_count(maxinner),
            "max_radius": Delta_bar,
            "initial_radius": Delta0,
        }
        translated = Translated(problem, order=2, is_preconditioned=True)
        return self._run(trust_regions, translated, initial_point, options)


class _LineSearching(Optimizer):
    _solver: Solver

    def __init__(self, line_searcher: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._options = _line_search_options(line_searcher)

    def run(
        self, problem: Any, *, initial_point: Tree = None, reuse_line_searcher: bool = False
    ) -> OptimizerResult:
        """Solve a `pymanopt.Problem`."""
        _warn_of_changes(reuse_line_searcher=(bool(reuse_line_searcher), False))
        is_conjugate = self._solver is conjugate_gradient
        translated = Translated(problem, order=1, is_preconditioned=is_conjugate)
        options = self._options | {"stop": stop.step_size(self._limits["min_step_size"])}
        return self._run(self._solver, translated, initial_point, options)


class SteepestDescent(_LineSearching):
    """Runs `mo.gradient_descent`."""

    def __init__(self, line_searcher: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(line_searcher, *args, **kwargs)
        self._solver = gradient_descent
        self._parameters = {"line_searcher": line_searcher}


class ConjugateGradient(_LineSearching):
    """Runs `mo.conjugate_gradient`."""

    def __init__(
        self,
        beta_rule: str = "HestenesStiefel",
        orth_value: float | None = None,
        line_searcher: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(line_searcher, *args, **kwargs)
        if beta_rule not in BETA_RULES:
            raise ValueError(f"Invalid beta rule {beta_rule!r}. Pass one of {list(BETA_RULES)}.")
        self._solver = conjugate_gradient
        own = {"beta_rule": beta_rule, "orth_value": orth_value}
        self._options |= own
        self._parameters = own | {"line_searcher": line_searcher}


class _DirectSearch(Optimizer):
    def __init__(self, evaluations: Any, iterations: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._limits |= {"max_cost_evaluations": evaluations, "max_iterations": iterations}

    def _search(
        self,
        solver: Solver,
        problem: Translated,
        population: Sequence[Tree],
        options: dict[str, Any],
        *,
        evaluations: int,
        iterations: int,
    ) -> OptimizerResult:
        """Our solvers take one point and a size, so they get the best point and its distance."""
        M, limits = problem.manifold, dict(self._limits)
        if limits["max_cost_evaluations"] is None:
            limits["max_cost_evaluations"] = max(evaluations, 2 * M.dim)
        if limits["max_iterations"] is None:
            limits["max_iterations"] = max(iterations, 4 * M.dim)
        points = [conform_point(M, x, f"initial_point[{i}]") for i, x in enumerate(population)]
        costs = [numpy.asarray(problem.problem.cost(problem.their_point(x))).item() for x in points]
        best = points[int(numpy.nan_to_num(costs, nan=math.inf).argmin())]
        edges = [M.inverse_retraction(best, x) for x in points if x is not best]
        size = max((M.norm(best, edge).item() for edge in edges), default=0)
        left = max(as_count(limits["max_cost_evaluations"]) - len(points), 0)
        options = options | {"initial_step_size": size or None, "stop": stop.evaluations(left)}
        return self._run(solver, problem, best, options, limits, len(points))


class NelderMead(_DirectSearch):
    """Runs `mo.nelder_mead`."""

    def __init__(
        self,
        max_cost_evaluations: float | None = None,
        max_iterations: float | None = None,
        reflection: float = 1,
        expansion: float = 2,
        contraction: float = 0.5,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(max_cost_evaluations, max_iterations, *args, **kwargs)
        _warn_of_changes(
            reflection=(reflection, 1), expansion=(expansion, 2), contraction=(contraction, 0.5)
        )

    def run(self, problem: Any, *, initial_point: Sequence[Tree] | None = None) -> OptimizerResult:
        """Solve a `pymanopt.Problem`. `initial_point` is a list of points."""
        translated = Translated(problem, order=0)
        simplex = _population(problem, initial_point, translated.manifold.dim + 1)
        return self._search(nelder_mead, translated, simplex, {}, evaluations=1000, iterations=2000)


class ParticleSwarm(_DirectSearch):
    """Runs `mo.particle_swarm`."""

    def __init__(
        self,
        max_cost_evaluations: float | None = None,
        max_iterations: float | None = None,
        population_size: int | None = None,
        nostalgia: float = 1.4,
        social: float = 1.4,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(max_cost_evaluations, max_iterations, *args, **kwargs)
        self._size, self._options = population_size, {"nostalgia": nostalgia, "social": social}

    def run(self, problem: Any, *, initial_point: Sequence[Tree] | None = None) -> OptimizerResult:
        """Solve a `pymanopt.Problem`. `initial_point` is a list of points."""
        translated = Translated(problem, order=0)
        size = min(40, 10 * max(translated.manifold.dim, 1)) if self._size is None else self._size
        swarm = _population(problem, initial_point, int(size))
        # From NumPy's stream, which is the one that a script for pymanopt seeds.
        generator = torch.Generator().manual_seed(int(numpy.random.randint(2**31 - 1)))
        options = self._options | {"population_size": len(swarm), "generator": generator}
        return self._search(
            particle_swarm, translated, swarm, options, evaluations=5000, iterations=500
        )


def _population(problem: Any, given: Sequence[Tree] | None, size: int) -> Sequence[Tree]:
    if given is None:
        return [problem.manifold.random_point() for _ in range(size)]
    if not (isinstance(given, Sequence) and given):
        raise ValueError(
            "This optimizer's initial_point is a population. Pass a list of points, or nothing."
        )
    return given


def _line_search_options(searcher: Any) -> dict[str, Any]:
    if searcher is None:
        return {}
    if type(searcher).__module__ != "pymanopt.optimizers.line_search":
        raise TypeError(
            f"line_searcher is a {type(searcher).__name__}, but the search is part of the compiled "
            "solver. Pass pymanopt's BackTrackingLineSearcher or AdaptiveLineSearcher, or nothing."
        )
    given = {name.lstrip("_"): value for name, value in vars(searcher).items()}
    usual = {name.lstrip("_"): value for name, value in vars(type(searcher)()).items()}
    lacking = [name for name in ("optimism", "max_iterations") if name in usual]
    _warn_of_changes(**{f"line_searcher.{name}": (given[name], usual[name]) for name in lacking})
    return {
        "line_search": "armijo",
        "contraction": given["contraction_factor"],
        "sufficient_decrease": given["sufficient_decrease"],
        "initial_step_size": given["initial_step_size"],
    }


def _warn_of_changes(**options: tuple[Any, Any]) -> None:
    """For options that only tune the steps. Each comes as its value and pymanopt's default."""
    for name, (value, default) in options.items():
        if value != default:
            warn_user(
                f"{name}={value!r} has no effect, as this solver has its own rule. Leave it out.",
                UserWarning,
            )
