"""What a user has asked for."""

import functools
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from ..helpers.trees import Tree
from ..manifolds import Manifold
from ..problem.functions import Functions, Hessian
from .method import Method
from .options import Options


@dataclass(frozen=True)
class Task:
    """All of a solve that a call of its compiled form does not change."""

    manifold: Manifold
    functions: Functions
    method: Method
    uses_hessian: bool
    options: Options
    takes_numpy: bool = False  # whether the user's own functions are handed arrays
    after_accepted_step: Callable[[Tree], None] | None = None

    @property
    def hessian(self) -> Hessian:
        return self.functions.hessian if self.uses_hessian else Hessian.UNUSED

    @property
    def preconditioned(self) -> bool:
        return self.functions.preconditioner is not None

    @functools.cached_property
    def choices(self) -> Hashable | None:
        """All that decides the program besides the functions, or None if that cannot be known."""
        geometry, options = self.manifold._cache_key(), self.options
        given = tuple(function is not None for function in vars(self.functions).values())
        rest = type(self.method), given, self.hessian, options.backend, options.fuse, options.check
        return None if geometry is None else (geometry, *rest)

    @functools.cached_property
    def cost_code(self) -> Any:
        """Equal for all closures, partials and instances of one piece of code."""
        function: Any = inspect.unwrap(self.functions.cost)
        while isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__code__", type(function))
