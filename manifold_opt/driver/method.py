"""What the driver needs of an algorithm."""

from typing import Any, Protocol

from torch import Tensor

from ..helpers.trees import Tree
from ..problem import Evaluations, Iterate, Needs, Problem


class State(Protocol):
    """A named tuple of trees of tensors, with at least these fields.

    It may also have:

    - `is_solved`, a test of its own that takes the place of the default tolerance;
    - `may_converge`, without which a small gradient does not count;
    - `is_finite`, if the start can be unusable in other ways than its iterate;
    - `is_accepted`, if an accepted step can have length 0;
    - `report`, a dict of leaves for the host to see.
    """

    @property
    def iterate(self) -> Iterate: ...

    @property
    def evaluations(self) -> Evaluations: ...

    @property
    def step_size(self) -> Tensor:
        """The length of the last step, which is 0 if it was rejected."""


class Method(Protocol):
    """A named tuple of settings. Its two functions are pure, and never read a tensor's value."""

    @property
    def needs(self) -> Needs: ...

    def init(self, problem: Problem, start: Tree) -> State: ...

    def step(self, problem: Problem, state: Any) -> State: ...
