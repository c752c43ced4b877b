"""The `Functions` that a user gives, their `Arguments`, and the `Oracle` that calls them.

The driver collects the first two from a call. live.py and recorded.py are the two oracles.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from ..helpers.sparse import is_sparse
from ..helpers.trees import Tree, leaves, map_leaves, to_numpy
from ..manifolds import Manifold
from ..manifolds.real_view import joined
from .robust import require_valid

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
COLOURS, FACTOR, SPLIT_PUSH = "colours", "factor", "split push"  # see sparsity.py

_IMMUTABLE = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)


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
    robust: Any = None
    robust_scale: Any = 1.0

    def __post_init__(self) -> None:
        if (
            self.robust is not None
            or type(self.robust_scale) is not float
            or self.robust_scale != 1
        ):
            require_valid(self.robust, self.robust_scale)
        for name, function in vars(self).items():
            if function is None and name != "cost":
                continue
            is_choice = name == "hess" and isinstance(function, str) and function == "differences"
            is_choice |= name.startswith("robust")
            is_choice = is_choice or (name == "preconditioner" and is_sparse(function))
            if not (callable(function) or is_choice):
                hint = {
                    "grad": " The third argument is the gradient: pass a start as x0=.",
                    "hess": " It may also be 'differences'.",
                    "equality": " For several constraints, let it return a list.",
                    "inequality": " For several constraints, let it return a list.",
                    "preconditioner": " It may also be a sparse matrix, as from .to_sparse().",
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


class Hidden:
    """A last entry of `args` that the user has not passed, with more data for the functions."""

    given: Sequence[Any]  # the `args` that the user has passed

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.others: list[Any] = []  # all else that a recording depends on


class Arguments:
    """`args`, with each tensor in it replaced by a contiguous alias that autograd ignores."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.originals = args
        self.tensors: list[Tensor] = []
        self._others: list[Any] = []
        self._outline = list(map(_outline, args))
        self.hidden: Hidden | None = None
        self.values = tuple(map(self._with_aliases, args))

    @property
    def as_given(self) -> "Arguments":
        return Arguments(self.hidden.given) if self.hidden else self

    @property
    def are_tensors(self) -> bool:
        return all(outline is True for outline in self._outline)

    def _with_aliases(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return self._alias(arg)
        if isinstance(arg, Hidden):
            self.hidden = arg
            self.tensors += arg.tensors
            self._others += arg.others
            return arg
        count = len(self.tensors)
        aliased = map_leaves(self._alias, arg)
        return aliased if len(self.tensors) > count else arg

    def _alias(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            self._others.append(leaf)
            return leaf
        if leaf.is_inference():  # which autograd would refuse
            with torch.inference_mode(False):
                leaf = leaf.clone()
        leaf = leaf.detach()
        if leaf.layout is torch.strided:
            is_lazy = leaf.is_conj() or leaf.is_neg()  # which is quicker to ask than to resolve
            leaf = (leaf.resolve_conj().resolve_neg() if is_lazy else leaf).contiguous()
        self.tensors.append(leaf)
        return leaf

    def require_same_shapes(self, compiled: "Arguments") -> None:
        """Raise unless the user's tensors have the shapes, dtypes and devices of those compiled.

        A NumPy array of a new shape is no error, since it is simply recorded anew.
        """
        if self.hidden or compiled.hidden:
            return self.as_given.require_same_shapes(compiled.as_given)
        if len(self.values) != len(compiled.values):
            raise TypeError(
                f"The solve was compiled with {len(compiled.values)} args, but got "
                f"{len(self.values)}. Call it as solve(x0, *args), or as solve(x0) to keep them."
            )
        for index, (new, old) in enumerate(zip(self._outline, compiled._outline, strict=True)):
            if old is True and isinstance(new, tuple):
                raise TypeError(
                    f"args[{index}] is a {new[0].__name__}, but the solve was compiled for a "
                    "tensor. Pass each argument by itself, as in solve(x0, A, B)."
                )
        for index, both in enumerate(zip(self.values, compiled.values, strict=True)):
            for new, old in zip(*map(leaves, both), strict=False):
                if not (isinstance(new, Tensor) and isinstance(old, Tensor)):
                    continue
                if new.shape != old.shape or new.dtype != old.dtype or new.device != old.device:
                    raise ValueError(
                        f"args[{index}] has {describe(new)}, but the solve was compiled for "
                        f"{describe(old)}. Call mo.compile again for the new kind of data."
                    )

    def differs_only_in_tensors_from(self, other: "Arguments") -> bool:
        """Whether all but the tensors is equal. A mutable object always counts as different."""
        return (
            self._outline == other._outline
            and all(isinstance(leaf, _IMMUTABLE) for leaf in self._others)
            and repr(self._others) == repr(other._others)
        )


def _outline(tree: Any) -> Any:
    """The containers, with their keys in order, and which of the leaves are tensors."""
    if isinstance(tree, dict) and not is_sparse(tree):
        return [(key, _outline(branch)) for key, branch in tree.items()]
    if isinstance(tree, (list, tuple)):
        return type(tree), *map(_outline, tree)
    return isinstance(tree, Tensor)


def describe(tensor: Tensor) -> str:
    return f"shape {tuple(tensor.shape)} and {tensor.dtype} on {tensor.device}"


class Riemannian(NamedTuple):
    """Marks a Riemannian gradient that an oracle returns in place of a Euclidean one."""

    gradient: Tree


class Oracle(Protocol):
    """A problem's functions, with their `args` bound.

    On an embedded manifold a given Riemannian gradient counts as a Euclidean one that happens to be
    tangent, since its projected derivative is the Hessian. On any other it is marked `Riemannian`.
    """

    def call(self, name: str, *arguments: Tree) -> Tree: ...

    def hessian_at(self, point: Tree) -> Operator: ...


def as_solvers_call(functions: Functions, manifold: Manifold, takes_numpy: bool) -> Functions:
    """Wrap the functions for a solver, which has real tensors where they may want complex or NumPy.

    Their results need no wrapper, since any function may return arrays or complex tensors.
    """
    # With another metric the gradient's derivative is not the Hessian.
    is_intrinsic = functions.riemannian_gradient is not None and not manifold.has_euclidean_metric
    is_underivable = functions.hessian is Hessian.OF_GRADIENT and (takes_numpy or is_intrinsic)
    if is_underivable or (takes_numpy and functions.has_constraints):
        functions = replace(functions, hess="differences", riemannian_hessian=None)
    if takes_numpy:
        functions = functions.wrapped(to_numpy)
    if manifold.has_complex_points:
        if functions.jacobian is not None:
            raise TypeError(f"On {manifold}, which is complex, leave the Jacobian to autodiff.")
        functions = functions.wrapped(joined)
    return functions
