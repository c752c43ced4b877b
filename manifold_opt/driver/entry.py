"""The calling form that all solvers share."""

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from ..helpers.trees import Tree
from ..manifolds import Manifold
from ..manifolds.foreign import as_manifold
from ..problem.functions import Function, Functions
from .compiled import CompiledSolve, solve_once
from .method import Method
from .options import Options
from .result import Result
from .task import Task

FIRST_ORDER = ("riemannian_gradient",)
SECOND_ORDER = *FIRST_ORDER, "hess", "riemannian_hessian"
STOCHASTIC = *FIRST_ORDER, "batch_size", "data", "epochs", "schedule"

# As other libraries call them.
_OTHER_NAMES = {"lr": "learning_rate", "maxiter": "max_iterations", "jac": "jacobian"}


class Solver(Protocol):
    def __call__(
        self,
        M: Manifold,
        cost: Function,
        grad: Function | None = None,
        x0: Tree | None = None,
        **options: Any,
    ) -> Result: ...


class _Registered(NamedTuple):
    task_of: Callable[..., Task]
    configure: Callable[..., Method]


_registry: dict[Solver, _Registered] = {}


def solver(*takes: str) -> Callable[[Callable[..., Method]], Solver]:
    """Make a public solver of `configure(M, **its own options)`, which gives its `Method`.

    `takes` names those functions and shared options that not every solver has.
    """

    def decorate(configure: Callable[..., Method]) -> Solver:
        own = _keywords(configure)
        functions = {name: p for name, p in _keywords(Functions).items() if name in takes}
        common = {n: p for n, p in _keywords(Options).items() if n in takes or n not in STOCHASTIC}
        known = common | functions | own

        def task_of(M: Manifold, cost: Function, grad: Function | None, **options: Any) -> Task:
            _require_known(configure.__name__, options, known)
            M = as_manifold(M)

            def among(names: dict[str, inspect.Parameter]) -> dict[str, Any]:
                return {name: value for name, value in options.items() if name in names}

            given = Functions(cost, grad, **among(functions))
            if grad is not None and "jacobian" in takes:
                raise TypeError(
                    f"{configure.__name__} takes no grad, since its cost gives residuals. "
                    "Pass their Jacobian as jacobian=, or nothing."
                )
            method = configure(M, **among(own))
            return Task(configure.__name__, M, given, method, Options(**among(common)))

        def solve(
            M: Manifold,
            cost: Function,
            grad: Function | None = None,
            x0: Tree | None = None,
            **options: Any,
        ) -> Result:
            return solve_once(task_of(M, cost, grad, **options), x0)

        signature = inspect.signature(solve)
        *positional, _ = signature.parameters.values()
        functools.update_wrapper(
            solve, configure, ("__module__", "__name__", "__qualname__", "__doc__")
        )
        vars(solve)["__signature__"] = signature.replace(parameters=[*positional, *known.values()])
        _registry[solve] = _Registered(task_of, configure)
        return solve

    return decorate


def compile(
    solver: Solver,
    M: Manifold,
    cost: Function,
    grad: Function | None = None,
    x0: Tree | None = None,
    **options: Any,
) -> CompiledSolve:
    """Record and compile `solver(M, cost, grad, x0, **options)`, without running it.

    Call the result as `solve(x0, *args)`, with new values of the same shapes, and with new
    `max_iterations`, `min_gradient_norm`, `max_time`, `generator`, `checkpoint` or `resume` if need
    be. It reads the tensors that the functions capture as they are then. Python values that they
    capture are fixed now.
    """
    return CompiledSolve(make_task(solver, M, cost, grad, options), x0)


def make_task(
    solver: Solver, M: Manifold, cost: Function, grad: Function | None, options: dict[str, Any]
) -> Task:
    return _registered(solver).task_of(M, cost, grad, **options)


def make_method(solver: Solver, M: Manifold, options: Mapping[str, Any]) -> Method:
    """For a solver that runs inside another. `options` are only its own."""
    configure = _registered(solver).configure
    _require_known(configure.__name__, options, _keywords(configure))
    return configure(M, **options)


def _registered(solver: Solver) -> _Registered:
    if not callable(solver) or solver not in _registry:
        raise TypeError(f"The solver must be one such as mo.trust_regions, but is {solver!r}.")
    return _registry[solver]


def _keywords(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p.name != "M"}


def _require_known(solver_name: str, options: Mapping[str, Any], known: dict[str, Any]) -> None:
    for name in options.keys() - known.keys():
        close = difflib.get_close_matches(_OTHER_NAMES.get(name, name), known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
        raise TypeError(f"{solver_name} has no option {name!r}. {hint}")
