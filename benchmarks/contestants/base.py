"""What the runner asks of a contestant."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Answer(NamedTuple):
    """A finished solve, in the contestant's own types: nobody is timed on a conversion."""

    point: Any
    iterations: Any
    hessian_products: Any
    backend: str | None = None
    slow_paths: tuple[str, ...] = ()
    reason: str | None = None  # On a GPU: why that back end was chosen.


class Unavailable(Exception):
    """A contestant cannot run on this machine, which is no fault of its own."""


# Takes the number of a start. The starts were converted beforehand, again so as not to time it.
Solve = Callable[[int], Answer]
