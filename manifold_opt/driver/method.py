"""What the driver needs of an algorithm."""

from typing import Any, Protocol, TypeAlias

from torch import Tensor

from ..helpers.trees import Tree
from ..problem import Evaluations, Iterate, Problem

Setting: TypeAlias = Any
"""A Python number in a configured method. In `init` and `step` it is a scalar tensor, an input
of the program, so that a new value compiles nothing."""


class State(Protocol):
    """A named tuple of trees of tensors, with at least these fields."""

    @property
    def iterate(self) -> Iterate: ...

    @property
    def evaluations(self) -> Evaluations: ...

    @property
    def step_size(self) -> Tensor:
        """The length of the last step, which is 0 if it was rejected."""


class Method(Protocol):
    """A named tuple of settings. Its two functions are pure, and never read a tensor's value."""

    def init(self, problem: Problem, start: Tree) -> State: ...

    def step(self, problem: Problem, state: Any) -> State: ...

    def _asdict(self) -> dict[str, Any]: ...
