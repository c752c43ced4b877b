"""What a user has asked for."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch import Tensor

from ..helpers.frames import Line
from ..helpers.trees import Tree
from ..manifolds import Manifold
from ..problem import Needs
from ..problem.functions import (
    CURVATURE,
    EVALUATE,
    HESSIAN,
    PRECONDITION,
    PULL,
    PUSH,
    SCHEDULE,
    VALUES,
    Functions,
    Hessian,
)
from ..problem.minibatches import Minibatches, count_samples
from ..problem.shared import Share
from .batches.axes import BatchedArgs
from .method import Method
from .options import Options
from .settings import structure


@dataclass(frozen=True)
class Task:
    """All of a solve that a call of its compiled form does not change."""

    solver: str
    manifold: Manifold
    functions: Functions
    method: Method
    options: Options
    takes_numpy: bool = False  # whether the user's own functions are handed arrays
    after_accepted_step: Callable[[Tree, tuple[Any, ...]], None] | None = None  # (point, args)
    buffers: Sequence[Tensor] = ()  # what that changes, and a checkpoint must hold
    share: Share | None = None  # in a group

    @functools.cached_property
    def needs(self) -> Needs:
        return self.method.needs

    @functools.cached_property
    def hessian(self) -> Hessian:
        if Needs.RESIDUALS in self.needs:
            return Hessian.GAUSS_NEWTON
        return self.functions.hessian if Needs.HESSIAN in self.needs else Hessian.UNUSED

    @functools.cached_property
    def function_names(self) -> list[str]:
        """All that the method may ask of its oracle."""
        functions, has_residuals = self.functions, Needs.RESIDUALS in self.needs
        is_exact = Needs.HESSIAN in self.needs and self.hessian.is_exact
        has_values = has_residuals or Needs.CONSTRAINTS in self.needs
        wanted = {
            EVALUATE: True,
            HESSIAN: is_exact,
            PRECONDITION: functions.preconditioner is not None,
            SCHEDULE: functions.schedule is not None,
            VALUES: has_values,
            PULL: has_values,
            PUSH: has_residuals or (has_values and is_exact),
            CURVATURE: has_values and is_exact,
        }
        return [name for name in wanted if wanted[name]]

    @functools.cached_property
    def minibatches(self) -> Minibatches | None:
        if (size := self.options.batch_size) is None:
            return None
        options = self.options
        total = count_samples(BatchedArgs.of(options).at(0) if options.is_batch else options.args)
        return Minibatches(total, int(size)) if size < total else None

    @functools.cached_property
    def is_sampled(self) -> bool:
        """Whether a step sees only part of the data."""
        return self.minibatches is not None or self.options.data is not None

    @functools.cached_property
    def is_random(self) -> bool:
        return self.minibatches is not None or Needs.SEED in self.needs

    @functools.cached_property
    def choices(self) -> Hashable | None:
        """All that decides the program besides the functions, or None if that cannot be known."""
        geometry, options = self.manifold._cache_key(), self.options
        if geometry is None:
            return None
        given = tuple(function is not None for function in vars(self.functions).values())
        algorithm = structure((self.method, options.stop)), given, self.hessian, self.minibatches
        transforms = options.is_batch, self.share
        return geometry, *algorithm, *transforms, options.backend, options.fuse, options.check

    @functools.cached_property
    def cost_code(self) -> Any:
        """Equal for all closures, partials and instances of one piece of code."""
        function: Any = inspect.unwrap(self.functions.cost)
        while isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__code__", type(function))

    @property
    def cost_line(self) -> Line | None:
        code = self.cost_code
        return Line(code.co_filename, code.co_firstlineno) if isinstance(code, CodeType) else None
