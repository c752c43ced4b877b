"""The public ways to solve: a solver's plain call, `compile` and `multistart`.

Each makes a `Request` of the user's arguments, and takes it down the path of solve.py. The files of
solvers/ use `@solver`, and the front ends `make_request` and `solve_once`.
"""

import dataclasses
import difflib
import functools
import inspect
import math
import numbers
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ..helpers.diagnostics import Diagnostic, SlowPathWarning
from ..helpers.precision import PRECISION
from ..helpers.trees import Tree
from ..manifolds import Manifold
from ..manifolds.foreign import as_manifold
from ..manifolds.real_view import joined
from ..method import Method
from ..method.settings import copies
from ..problem.functions import Function, Functions, describe
from ..staging.linear_solvers import as_on_a_gpu
from ..staging.plan import Plan
from .batches import leading_axis
from .call import Call, random_start
from .derivatives import require_differentiable, solve_differentiably
from .direct import Repeat
from .explanation import Explanation, explain
from .options import Options, Request
from .result import Result, Status
from .solve import explaining_errors, isolated, prepare, solve, with_inference_tensors, with_retries

FIRST_ORDER = ("riemannian_gradient",)
SECOND_ORDER = *FIRST_ORDER, "hess", "riemannian_hessian"
STOCHASTIC = *FIRST_ORDER, "batch_size", "data", "epochs", "schedule"
_OF_SOME = *STOCHASTIC, "bounds", "penalty"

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
    request_of: Callable[..., Request]
    configure: Callable[..., Method]


_registry: dict[Solver, _Registered] = {}


def solver(*takes: str) -> Callable[[Callable[..., Method]], Solver]:
    """Make a public solver of `configure(M, **its own options)`, which gives its `Method`.

    `takes` names those functions and shared options that not every solver has.
    """

    def decorate(configure: Callable[..., Method]) -> Solver:
        own = _keywords(configure)
        functions = {name: p for name, p in _keywords(Functions).items() if name in takes}
        common = {n: p for n, p in _keywords(Options).items() if n in takes or n not in _OF_SOME}
        known = common | functions | own

        def request_of(
            M: Manifold, cost: Function, grad: Function | None, **options: Any
        ) -> Request:
            _require_known(configure.__name__, options, known)
            M = M if isinstance(M, Manifold) else as_manifold(M)

            def among(names: dict[str, inspect.Parameter]) -> dict[str, Any]:
                return {name: value for name, value in options.items() if name in names}

            given = Functions(cost, grad, **among(functions))
            if grad is not None and "jacobian" in takes:
                raise TypeError(
                    f"{configure.__name__} takes no grad, since its cost gives residuals. "
                    "Pass their Jacobian as jacobian=, or nothing."
                )
            method = configure(M, **among(own))
            return Request(configure.__name__, M, given, method, Options(**among(common)))

        def plain_call(
            M: Manifold,
            cost: Function,
            grad: Function | None = None,
            x0: Tree | None = None,
            **options: Any,
        ) -> Result:
            return solve_once(request_of(M, cost, grad, **options), x0)

        signature = inspect.signature(plain_call)
        *positional, _ = signature.parameters.values()
        names = "__module__", "__name__", "__qualname__", "__doc__"
        functools.update_wrapper(plain_call, configure, names)
        parameters = [*positional, *known.values()]
        vars(plain_call)["__signature__"] = signature.replace(parameters=parameters)
        _registry[plain_call] = _Registered(request_of, configure)
        return plain_call

    return decorate


@isolated
def solve_once(request: Request, x0: Tree | None) -> Result:
    path = solve_differentiably if request.options.differentiable else solve
    return path(prepare(request, x0), None, is_plain_call=True)[0]


def compile(
    solver: Solver,
    M: Manifold,
    cost: Function,
    grad: Function | None = None,
    x0: Tree | None = None,
    **options: Any,
) -> "CompiledSolve":
    """Record and compile `solver(M, cost, grad, x0, **options)`, without running it.

    Call the result as `solve(x0, *args)`, with new values of the same shapes, and with new
    `max_iterations`, `min_gradient_norm`, `max_time`, `generator`, `checkpoint` or `resume` if need
    be. If `fixed`, `bounds` or `penalty` is given here, a call may give another. It reads the
    tensors that the functions capture as they are then. Python values that they capture are fixed
    now.
    """
    return CompiledSolve(make_request(solver, M, cost, grad, options), x0)


class CompiledSolve:
    """A solver bound to a problem. `mo.compile` makes one; call it as `solve(x0, *args)`."""

    _repeat: Repeat | None = None

    @isolated
    def __init__(self, request: Request, x0: Tree | None) -> None:
        self._request, self._x0 = request, x0
        self._of_runs: Sequence[Diagnostic] = ()
        self._compile(request, x0)

    def _compile(self, request: Request, x0: Tree | None) -> None:
        call = prepare(request, x0)
        self._plan, self._example = _staged(call), call.instance.inputs.start
        # Without its checkpoint and its DataLoader's workers.
        first = Call(
            self._request, call.task, call.instance, False, call.warner, call.processes, None
        )
        self._repeat, self._first = Repeat.of(first, self._plan), first

    def __getstate__(self) -> dict[str, Any]:
        """A program holds addresses and the original's tensors, so a copy records its own."""
        return {n: vars(self)[n] for n in ("_request", "_x0", "_example")} | {"_of_runs": ()}

    def _compile_if_copy(self) -> None:
        """At its first use, since the module that its cost reads may be copied after it."""
        if "_first" not in vars(self):
            # The user's generator must not move, as the original's does not.
            generator = self._request.options.generator
            generator = generator.clone_state() if generator else torch.Generator()
            options = dataclasses.replace(self._request.options, generator=generator)
            x0 = joined(self._example) if self._x0 is None else self._x0
            self._compile(self._request._replace(options=options), x0)

    @isolated
    def __call__(
        self,
        x0: Tree | None = None,
        *new_args: Any,
        args: Sequence[Any] | None = None,
        max_iterations: int | None = None,
        min_gradient_norm: float | None = None,
        max_time: float | None = None,
        generator: torch.Generator | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: str | os.PathLike[str] | Result | None = None,
        fixed: Tree = None,
        bounds: Tree = None,
        penalty: Tree = None,
    ) -> Result:
        """Solve again. What is left out is as it was given to `mo.compile`.

        So without any `x0`, each call draws a new random start.
        """
        if self._repeat is None:
            self._compile_if_copy()
        if args is not None:
            if new_args:
                raise TypeError("Pass the arguments after x0 or as args=, but not both.")
            new_args = tuple(dataclasses.replace(self._first.options, args=args).args)
        x0, repeat, begun = self._x0 if x0 is None else x0, self._repeat, None
        has_same_limits = max_iterations is min_gradient_norm is max_time is None
        has_same_problem = checkpoint is resume is fixed is bounds is penalty is None
        if repeat and has_same_limits and has_same_problem and generator is None:
            begun = repeat.run(x0, new_args)
            if isinstance(begun, Result):
                return begun
        given = {
            "max_iterations": max_iterations,
            "min_gradient_norm": min_gradient_norm,
            "max_time": max_time,
            "generator": generator,
            "checkpoint": checkpoint,
            "resume": resume,
            "fixed": fixed,
            "bounds": bounds,
            "penalty": penalty,
        }
        changes: dict[str, Any] = {name: new for name, new in given.items() if new is not None}
        if max_iterations is not None:
            changes["epochs"] = None
        call = self._call(x0, new_args, changes)
        path = solve_differentiably if call.options.differentiable else solve
        # Read once, since another thread may replace it.
        plan, call.begun = repeat.plan if repeat and begun else self._plan, begun
        suits = bool(begun) or (plan.suits(call.at(0).arguments) and not plan.is_provisional)
        has_seen_shapes = suits and plan.captures and not call.task.is_batch
        if not has_seen_shapes and call.options.data is None:
            call.instance.arguments.require_same_shapes(self._first.instance.arguments)
        result, self._plan = path(call, plan if suits else None, is_plain_call=False)
        if (latest := self._plan) is not plan:
            self._repeat = Repeat.of(self._first, latest)
        if result.diagnostics or self._of_runs:
            earlier = self._of_runs if self._plan is plan else ()
            new = [each for each in result.diagnostics if each.is_slow_path and each not in earlier]
            self._of_runs = [*earlier, *new]
        return result

    def _call(self, x0: Tree | None, args: tuple[Any, ...], changes: dict[str, Any]) -> Call:
        first, request = self._first, self._first.request
        for name in ("fixed", "bounds", "penalty"):
            if name in changes and getattr(first.options, name) is None:
                raise TypeError(
                    f"The solve was compiled without {name}=. Pass any value of it to mo.compile, "
                    "and each call may then give another."
                )
        if changes:
            request = request._replace(options=dataclasses.replace(first.options, **changes))
        call = prepare(request, x0, first, args)
        new, old = call.instance.like, first.instance.like
        if new.dtype != old.dtype or new.device != old.device:
            raise ValueError(
                f"x0 has {describe(new)}, but the solve was compiled for {describe(old)}. "
                "Convert it with .to(), or call mo.compile again."
            )
        if new.shape != old.shape:
            raise ValueError(
                f"The batch has {len(new)} instances, but the solve was compiled for {len(old)}. "
                "Call mo.compile again, or call the solver itself."
            )
        return call

    @isolated
    def explain(self, device: torch.device | str | None = None) -> Explanation:
        """Say how the solve runs: its back end, kernels, memory and calls into torch.

        With `device="cuda"` it gives the plan that "auto" would choose on a GPU, and needs none.
        """
        self._compile_if_copy()
        plan, options, here = self._plan, self._first.options, self._first.instance.like.device
        kind = None if device is None else torch.device(device).type
        if kind not in (None, here.type, "cuda"):
            raise ValueError(
                f"The solve is compiled for {here}, so explain() can give the plan for that device "
                f"or for 'cuda', but not for {device!r}. Compile it with x0 on that device."
            )
        if kind != "cuda" or (here.type, options.backend) == ("cuda", "auto"):  # then that runs
            return explain(plan, self._of_runs)
        is_sparse = plan.linear_solver == "sparse"
        if options.backend == "eager" or is_sparse:  # it has no program, or none for a GPU
            options = dataclasses.replace(options, backend="replay", strict=False)
            call = prepare(self._first.request._replace(options=options), self._x0)
            call.task = as_on_a_gpu(call.task, call.example) if is_sparse else call.task
            with warnings.catch_warnings(action="ignore", category=SlowPathWarning):  # see `notes`
                plan = _staged(call)
        return explain(plan, self._of_runs, for_cuda=True, is_batch=options.is_batch)


@with_inference_tensors
def _staged(call: Call) -> Plan:
    with explaining_errors(call):
        if call.options.differentiable:
            with torch.enable_grad():
                require_differentiable(call)
        return with_retries(call, None, lambda plan: plan, may_skip=False)


@isolated
def multistart(
    solver: Solver,
    M: Manifold,
    cost: Function,
    grad: Function | None = None,
    starts: int | Tree = 32,
    **options: Any,
) -> Result:
    """Run `solver` from many starts as one batch, and give the best result.

    `starts` is a number of random points, or points stacked along a leading axis. Other options
    are the solver's, and all starts share `args`. The best has the lowest cost among those that are
    finite and feasible. Its `runs` is the result of the whole batch.
    """
    for name in options.keys() & {"x0", "batch"}:
        raise TypeError(
            f"multistart takes no {name}=. Pass a number or a stack of points as starts=."
        )
    request = make_request(solver, M, cost, grad, options)
    shared = dataclasses.replace(request.options, batch=[None] * len(request.options.args))
    if isinstance(starts, numbers.Real):
        number = copies("starts", starts, request.manifold, 4, "Try fewer at a time.")
        starts = random_start(request.manifold, shared, (number,))
    elif leading_axis(request.manifold, starts) is None:
        raise TypeError(
            "starts must be a number of random points, or points stacked along a leading axis. "
            "For a single start, call the solver itself."
        )
    runs = solve_once(request._replace(options=shared), starts)
    return dataclasses.replace(runs.instance(_best(runs)), runs=runs, _saved=runs._saved)


def _best(runs: Result) -> int:
    costs = runs.cost.detach().where(runs.status != Status.NONFINITE, math.inf)
    if runs.violation is not None:  # a point that is further from feasible can cost less
        violation = runs.violation.nan_to_num(math.inf)
        is_feasible = runs.converged | (violation <= violation.min())
        costs = costs.where(is_feasible, math.inf)
    # Of runs that have found the same minimum, one that has converged is the better.
    lowest = costs.min()
    is_tied = costs <= lowest + PRECISION[costs.dtype].least_progress * lowest.abs()
    winners = is_tied & runs.converged
    return int(torch.where(winners, costs, math.inf).argmin() if winners.any() else costs.argmin())


def make_request(
    solver: Solver, M: Manifold, cost: Function, grad: Function | None, options: dict[str, Any]
) -> Request:
    return _registered(solver).request_of(M, cost, grad, **options)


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
        meant = _OTHER_NAMES.get(name, name)
        close = difflib.get_close_matches(meant, known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
        others = [each for each in _registry if meant in inspect.signature(each).parameters]
        if others and meant not in known:
            names = " or ".join(f"mo.{_registry[each].configure.__name__}" for each in others)
            as_meant = f", as {meant!r}" * (meant != name)
            hint = f"Use {names}, which take{'s' * (len(others) == 1)} it{as_meant}."
        raise TypeError(f"{solver_name} has no option {name!r}. {hint}")
