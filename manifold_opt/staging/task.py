"""What staging takes: a `Task`, which decides the program, and an `Instance`, which it runs on.

The driver makes both from a user's call. A compiled solve has one task and many instances.
"""

import functools
import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from ..helpers.diagnostics import Code, Diagnostic
from ..helpers.frames import Line
from ..helpers.trees import Tree, leaves
from ..manifolds import Manifold
from ..manifolds.internal import has_components, manifold_key
from ..method import Method
from ..method.outer_loop import ON_RANDOM_COST, Inputs, Limits
from ..method.settings import pack, structure
from ..method.stop import Criterion
from ..problem import Iterate, Needs
from ..problem import functions as names
from ..problem.functions import Arguments, Functions, Hessian
from ..problem.live import LiveOracle
from ..problem.minibatches import Minibatches, take_samples
from ..problem.shared import Share
from ..problem.training import Pass, Training

Faults: TypeAlias = Mapping[Code, Diagnostic]
"""What verification has refuted: the recording, autograd's gradient, or the exact Hessian."""

NO_FAULTS: Faults = MappingProxyType({})


class Examiner(Protocol):
    """A front end's own check, for functions that it has made from the user's."""

    def examine(self, args: tuple[Any, ...]) -> None:
        """Before they are recorded on these. It raises if they must not be."""

    def repeats(self, args: tuple[Any, ...], probe: Iterate | None) -> bool:
        """Ends the check, and may raise too. True if it has itself got the values of `probe`."""

    def may_capture(self, tensors: Sequence[Tensor]) -> bool:
        """Whether an earlier recording may be used with these, and no new examination."""


@dataclass(frozen=True)
class Task:
    """All of a solve that a call of its compiled form does not change."""

    manifold: Manifold
    functions: Functions
    method: Method
    stop: Criterion | None
    backend: str
    fuse: bool
    check: bool
    is_batch: bool  # then a failed factorisation ends one instance, and raises nothing
    minibatches: Minibatches | None
    is_sampled: bool  # whether a step sees only part of the data
    takes_numpy: bool = False  # whether the user's own functions are handed arrays
    share: Share | None = None  # in a group
    instances: int = 1  # of a batch
    may_underflow: bool = False
    is_provisional: bool = False  # whether other data may suit a better linear solver
    is_restricted: bool = False  # by fixed= or bounds=, whose tensors are the instance's
    has_bounds: bool = False
    # Only `fit` sets these.
    in_python: Diagnostic | None = None  # why no function may be recorded, or derived twice
    examiner: Examiner | None = None
    training: Training | None = None

    @functools.cached_property
    def needs(self) -> Needs:
        return self.method.needs

    @functools.cached_property
    def hessian(self) -> Hessian:
        if self.in_python and self.needs & (Needs.HESSIAN | Needs.RESIDUALS):
            return Hessian.DIFFERENCES
        if Needs.RESIDUALS in self.needs and Needs.HESSIAN not in self.needs:
            return Hessian.GAUSS_NEWTON
        return self.functions.hessian if Needs.HESSIAN in self.needs else Hessian.UNUSED

    @functools.cached_property
    def linear_solver(self) -> str | None:
        method: Any = self.method
        return method.linear_solver if Needs.RESIDUALS in self.needs else None

    @functools.cached_property
    def function_names(self) -> list[str]:
        """All that the method may ask of its oracle."""
        functions, has_residuals = self.functions, Needs.RESIDUALS in self.needs
        is_exact = Needs.HESSIAN in self.needs and self.hessian.is_exact
        has_values = has_residuals or Needs.CONSTRAINTS in self.needs
        wanted = {
            names.EVALUATE: True,
            names.HESSIAN: is_exact,
            names.PRECONDITION: functions.preconditioner is not None,
            names.SCHEDULE: functions.schedule is not None,
            names.VALUES: has_values,
            names.PULL: has_values,
            names.PUSH: has_residuals or (has_values and is_exact),
            names.CURVATURE: Needs.CONSTRAINTS in self.needs and is_exact,
        }
        return [name for name in wanted if wanted[name]]

    @functools.cached_property
    def has_components(self) -> bool:
        return has_components(self.manifold)

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether each call draws a seed."""
        return self.minibatches is not None or Needs.SEED in self.needs

    @functools.cached_property
    def cache_key(self) -> Hashable | None:
        """All that decides the program besides the functions, or None if that cannot be known."""
        if (geometry := manifold_key(self.manifold)) is None:
            return None
        given = tuple(function is not None for function in vars(self.functions).values())
        algorithm = structure((self.method, self.stop)), given, self.hessian, self.minibatches
        form = self.is_batch, self.share, self.may_underflow, self.training and self.training.key
        restriction = self.is_restricted, self.has_bounds
        return geometry, restriction, *algorithm, *form, self.backend, self.fuse, self.check

    @functools.cached_property
    def cost_code(self) -> Any:
        """Equal for all closures, partials and instances of one piece of code."""
        function: Any = inspect.unwrap(self.functions.cost)
        while isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__code__", type(function))

    @property
    def cost_line(self) -> str | None:
        code = self.cost_code
        is_known = isinstance(code, CodeType)
        return str(Line(code.co_filename, code.co_firstlineno)) if is_known else None

    def manifold_of(self, instance: "Instance") -> Manifold:
        """With the instance's fixed parts and bounds."""
        restriction = instance.inputs.restriction
        return restriction.of(self.manifold) if restriction else self.manifold

    def oracle(self, instance: "Instance", faults: Faults = NO_FAULTS) -> LiveOracle:
        """The user's own functions, with this instance's `args`."""
        differences = "gradient_by_differences" in faults
        problem = self.manifold, self.functions, instance.arguments.values, self.needs
        restriction = instance.inputs.restriction
        limits = restriction.of(self.manifold).entry_limits if restriction else None
        choices = differences, differences or self.takes_numpy
        return LiveOracle(*problem, *choices, self.training, limits)

    def first_minibatch(self, instance: "Instance") -> Tensor | None:
        if self.minibatches is None:
            return None
        seed = torch.tensor(instance.limits.seed, device=instance.like.device)
        return self.minibatches.first(seed).indices

    def first_pass(self, instance: "Instance") -> Pass | Tensor | None:
        """What the first evaluation gets besides the point."""
        indices = self.first_minibatch(instance)
        if self.training is None:
            return indices
        return Pass(() if indices is None else indices, self.training.buffers)

    def first_args(self, instance: "Instance") -> tuple[Any, ...]:
        args, indices = instance.arguments.values, self.first_minibatch(instance)
        return args if indices is None else take_samples(args, indices)

    def first_oracle(self, instance: "Instance", faults: Faults = NO_FAULTS) -> LiveOracle:
        """As `oracle`, on the data that the first evaluation sees."""
        live, indices = self.oracle(instance, faults), self.first_minibatch(instance)
        return live if indices is None else live.on_batch(indices)


class Instance(NamedTuple):
    """The numbers that a task is solved for."""

    inputs: Inputs
    arguments: Arguments
    limits: Limits  # as packed in `inputs`

    @property
    def like(self) -> Tensor:
        """A tensor with the solve's dtype and device."""
        return leaves(self.inputs.start)[0]

    def without_tolerance(self, method: Method) -> "Instance":
        """For a random cost, whose gradient may be small by luck."""
        limits = self.limits._replace(min_gradient_norm=ON_RANDOM_COST)
        settings = pack((limits, method), self.like)
        return self._replace(inputs=self.inputs._replace(settings=settings), limits=limits)


def require_on_manifold(
    manifold: Manifold, start: Tree, name: str = "x0", *, is_off: bool = False
) -> None:
    """`is_off` says that the program's own test has found it so."""
    if not all(leaf.isfinite().all() for leaf in leaves(start)):
        raise ValueError(f"{name} has entries that are NaN or infinite. Pass a finite start.")
    if is_off or not manifold.contains(start):
        raise ValueError(
            f"{name} is not on {manifold}. Pass M.project_point(x0), the nearest point that is, "
            "or leave x0 out for a random start."
        )
