"""Criteria for `stop=`. Join them with `|` and `&`, as in `gradient_norm(1e-8) | time(60)`.

Each function takes a limit and gives a `Criterion`, which the outer loop tests after every step.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .settings import count, not_negative

__all__ = ["cost_change", "evaluations", "gradient_norm", "iterations", "step_size", "time"]


class Criterion(NamedTuple):
    """When to stop. The functions of `mo.stop` make one."""

    kind: str
    limit: Any = None
    parts: tuple[Any, ...] = ()

    def __or__(self, other: "Criterion") -> "Criterion":
        return Criterion("|", None, (self, other)) if type(other) is Criterion else NotImplemented

    def __and__(self, other: "Criterion") -> "Criterion":
        return Criterion("&", None, (self, other)) if type(other) is Criterion else NotImplemented

    def __bool__(self) -> bool:
        raise TypeError("Join stopping criteria with | and &, and not with 'or' and 'and'.")

    def __repr__(self) -> str:
        if self.parts:
            return f"({f' {self.kind} '.join(map(repr, self.parts))})"
        return f"{self.kind}({self.limit})"


def limits_of(criterion: Criterion | None, kind: str) -> Iterator[Any]:
    if criterion is not None:
        if criterion.kind == kind:
            yield criterion.limit
        for part in criterion.parts:
            yield from limits_of(part, kind)


def _at_least_zero(kind: str, value: float) -> Criterion:
    return Criterion(kind, not_negative(kind, value))


def gradient_norm(tolerance: float) -> Criterion:
    """The gradient's norm is at most `tolerance`. This ends a solve as `CONVERGED`."""
    return _at_least_zero("gradient_norm", tolerance)


def step_size(tolerance: float) -> Criterion:
    """An accepted step was no longer than `tolerance`."""
    return _at_least_zero("step_size", tolerance)


def cost_change(tolerance: float, *, relative: bool = False) -> Criterion:
    """An accepted step changed the cost by at most `tolerance`, or by that share of it."""
    return _at_least_zero("relative_cost_change" if relative else "cost_change", tolerance)


def iterations(number: int) -> Criterion:
    """This many outer steps have been taken."""
    return Criterion("iterations", count("iterations", number, least=0))


def evaluations(number: int) -> Criterion:
    """Evaluations of the cost and Hessian products together have reached this number."""
    return Criterion("evaluations", count("evaluations", number, least=0))


def time(seconds: float) -> Criterion:
    """The solve has run for this long. The host checks it, between advances."""
    return _at_least_zero("time", seconds)
