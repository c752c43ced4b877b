"""The control primitives of solvers and manifolds.

They are plain Python, until a recorder takes them over and makes them nodes of a program.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from .hints import Hint, hinted
from .trees import Tree, leaves, map_leaves, select, unflatten

T = TypeVar("T")


class ControlFlow(Protocol):
    def while_loop(self, go_on: Callable[[T], Tensor], body: Callable[[T], T], state: T) -> T: ...

    def branch(
        self,
        condition: Tensor,
        if_true: Callable[[], T],
        if_false: Callable[[], T],
        is_costly: bool,
    ) -> T: ...

    def map_rows(self, function: Callable[[Tree], Tree], stack: Tree) -> Tree: ...

    def map_linear(
        self,
        function: Callable[[Tree], Tensor],
        stack: Tree,
        transposed: Callable[[Tensor], Tensor],
    ) -> Tensor: ...


recording: ContextVar[ControlFlow | None] = ContextVar("recording", default=None)


def while_loop(go_on: Callable[[T], Tensor], body: Callable[[T], T], state: T) -> T:
    """Apply `body` while `go_on` holds. The state keeps its structure, shapes and dtypes."""
    if recorder := recording.get():
        return recorder.while_loop(go_on, body, state)
    while _holds(go_on(state)):
        state = body(state)
    return state


def _holds(condition: Tensor) -> bool:
    with hinted(Hint.LOOP_CONDITION):  # so that a cost which comes here is told the true cause
        return bool(condition)


def branch(
    condition: Tensor, if_true: Callable[[], T], if_false: Callable[[], T], is_costly: bool = False
) -> T:
    """Run one of two functions, which return trees of the same structure, shapes and dtypes.

    The compiler may do an arm's work ahead of a loop, or for a whole batch, unless it `is_costly`.
    """
    if recorder := recording.get():
        return recorder.branch(condition, if_true, if_false, is_costly)
    return if_true() if condition else if_false()


def accept_if(condition: Tensor, candidate: T, current: T) -> T:
    """The next iterate of a solver: `candidate` if the scalar `condition` holds, or else `current`.

    It computes what `select` does. It also tells the compiler that the next step starts at
    `candidate`, so that what was computed there need not be computed again (compiler/ir/reuse.py).
    """
    with hinted(Hint.ACCEPTANCE):
        return select(condition, candidate, current)


def map_rows(function: Callable[[Tree], Tree], stack: Tree) -> Tree:
    """Apply `function` at each index of the leaves' first axis, and stack the results."""
    if recorder := recording.get():
        return recorder.map_rows(function, stack)
    results = [function(unflatten(stack, row)) for row in zip(*leaves(stack), strict=True)]
    return map_leaves(lambda *rows: torch.stack(rows), *results)


def map_linear(
    function: Callable[[Tree], Tensor],
    stack: Tree,
    transposed: Callable[[Tensor], Tensor],
) -> Tensor:
    """`map_rows` for a linear function that gives vectors. `transposed(w)` is the result times w.

    The compiler takes many rows at once, or reads the whole result off a few calls of `transposed`
    (compiler/ir/samples.py).
    """
    if recorder := recording.get():
        return recorder.map_linear(function, stack, transposed)
    matrix: Tensor = map_rows(function, stack)
    return matrix
