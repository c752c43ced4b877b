"""The functions that a user gives."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from ..helpers.trees import Tree

Function: TypeAlias = Callable[..., Any]
Operator: TypeAlias = Callable[[Tree], Tree]


ARITY = dict.fromkeys(
    ["cost", "grad", "riemannian_gradient", "jacobian", "equality", "inequality"], 1
)
"""How many points and vectors each function takes before its `args`."""
ARITY |= dict.fromkeys(["hess", "riemannian_hessian", "preconditioner"], 2)


# What an oracle can be asked for. Each but HESSIAN names a method of the live one.
EVALUATE, HESSIAN, PRECONDITION, SCHEDULE = "evaluate", "hessian", "precondition", "schedule"
VALUES, PULL, PUSH, CURVATURE = "values", "pull", "push", "curvature"


class Hessian(enum.Enum):
    """Where Hessian products come from."""

    UNUSED = "not used"
    OF_COST = "autodiff of cost"
    OF_GRADIENT = "autodiff of the given gradient"
    EUCLIDEAN = "hess"
    RIEMANNIAN = "riemannian_hessian"
    GAUSS_NEWTON = "the Jacobian of the residuals"
    DIFFERENCES = "differences of the gradient"

    @property
    def is_exact(self) -> bool:
        return self not in (Hessian.UNUSED, Hessian.DIFFERENCES)


@dataclass(frozen=True)
class Functions:
    cost: Function
    grad: Function | None = None
    hess: Function | Literal["differences"] | None = None
    riemannian_gradient: Function | None = None
    riemannian_hessian: Function | None = None
    preconditioner: Function | None = None
    jacobian: Function | None = None
    equality: Function | None = None
    inequality: Function | None = None
    schedule: Function | None = None

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            is_choice = name == "hess" and isinstance(function, str) and function == "differences"
            if not (callable(function) or is_choice or (function is None and name != "cost")):
                hint = {
                    "grad": " The third argument is the gradient: pass a start as x0=.",
                    "hess": " It may also be 'differences'.",
                    "equality": " For several constraints, let it return a list.",
                    "inequality": " For several constraints, let it return a list.",
                    "schedule": " mo.schedules has some.",
                }.get(name, "")
                kind = repr(function) if isinstance(function, str) else type(function).__name__
                raise TypeError(f"{name} must be a function, but got {kind}.{hint}")
        for one, other in (("grad", "riemannian_gradient"), ("hess", "riemannian_hessian")):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise TypeError(f"{one} and {other} say the same thing. Pass only one of them.")

    @property
    def has_derivative(self) -> bool:
        return any(f is not None for f in (self.grad, self.riemannian_gradient, self.jacobian))

    @property
    def has_constraints(self) -> bool:
        return self.equality is not None or self.inequality is not None

    def wrapped(self, convert: Callable[[Tree], Tree]) -> "Functions":
        """With `convert` applied to the points and vectors that each function gets."""

        def wrap(function: Function, count: int) -> Function:
            @functools.wraps(function)
            def converting(*args: Any) -> Any:
                return function(*convert(args[:count]), *args[count:])

            return converting

        given = {name: getattr(self, name) for name in ARITY}
        return replace(self, **{n: wrap(f, ARITY[n]) for n, f in given.items() if callable(f)})

    @property
    def hessian(self) -> Hessian:
        if self.riemannian_hessian is not None:
            return Hessian.RIEMANNIAN
        if self.hess is not None:
            return Hessian.EUCLIDEAN if callable(self.hess) else Hessian.DIFFERENCES
        return Hessian.OF_GRADIENT if self.has_derivative else Hessian.OF_COST


class Riemannian(NamedTuple):
    """In the place of a Euclidean gradient."""

    gradient: Tree


class Oracle(Protocol):
    """A problem's functions, with their `args` bound.

    On an embedded manifold a given Riemannian gradient counts as a Euclidean one that happens to be
    tangent, since its projected derivative is the Hessian. On any other it is marked `Riemannian`.
    """

    def call(self, name: str, *arguments: Tree) -> Tree: ...

    def hessian_at(self, point: Tree) -> Operator: ...
