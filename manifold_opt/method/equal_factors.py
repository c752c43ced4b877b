"""The outer loop on a `Product` of many equal factors, which steps as on a `Power` of them.

A solver's every line would otherwise be recorded and compiled once for each factor. Staging wraps
the loop that it compiles. The state between two steps and the user's functions keep the product's
own points, so results and checkpoints do too.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..helpers.trees import Tree, leaves, map_branches, map_leaves, unflatten
from ..manifolds import Manifold, Power, Product, SpecialEuclideanGroup
from ..manifolds.internal import manifold_key
from ..manifolds.real_view import RealView, real_view
from ..manifolds.subclasses import is_built_in
from ..manifolds.tensors import TensorManifold
from ..problem import Needs, Problem
from ..problem.functions import EVALUATE, Operator, Oracle
from . import Method
from .outer_loop import Inputs, OuterLoop, Outputs, Progress

# Each step copies the point into its stacks and out again, which only many small factors repay.
_LEAST_FACTORS, _MOST_ENTRIES = 32, 256
# A method that needs more may have a setting for each factor, or a sparsity pattern over them.
_SIMPLE_NEEDS = Needs.GRADIENT | Needs.HESSIAN | Needs.CURVATURE | Needs.CONSTRAINTS
_OUR_SOLVERS = "manifold_opt.solvers."  # a user's own may well look at the factors


class _Stacked(list[Any]):
    """A point or a vector of `Stacks.manifold`, which its type tells from the rest of a state."""


class Stacks:
    """Converts points and vectors between a product and its stacked form, with any leading axes."""

    def __init__(self, M: Manifold, start: Tree) -> None:
        self._factors = _factors(M.complex if isinstance(M, RealView) else M)
        factors, parts = leaves(self._factors), self._parts(start)
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for position, (factor, part) in enumerate(zip(factors, parts, strict=True)):
            alike[_key(factor, part) or position].append(position)
        self._groups: list[list[int]] = []
        for group in alike.values():
            self._groups += [group] if len(group) >= _LEAST_FACTORS else [[at] for at in group]
        self._examples = [parts[group[0]] for group in self._groups]
        self.has_any = len(self._groups) < len(factors)
        self._powers = _Stacked(
            Power(factors[first], 1 + len(more)) if more else factors[first]
            for first, *more in self._groups
        )

    @property
    def manifold(self) -> Manifold:
        return real_view(Product(self._powers))

    def together(self, tree: Tree) -> Tree:
        def stack(example: Tensor, *rows: Tensor) -> Tensor:
            return torch.stack(rows, -1 - example.ndim)

        if not _has_containers(self._factors, tree):
            return map_branches(self.together, tree)
        parts = self._parts(tree)
        return _Stacked(
            map_leaves(stack, example, *(parts[at] for at in group))
            if len(group) > 1
            else parts[group[0]]
            for group, example in zip(self._groups, self._examples, strict=True)
        )

    def apart(self, tree: Tree) -> Tree:
        if type(tree) is not _Stacked:
            return map_branches(self.apart, tree)
        parts = {}
        for group, example, stack in zip(self._groups, self._examples, tree, strict=True):
            if len(group) == 1:
                parts[group[0]] = stack
                continue
            pairs = zip(leaves(stack), leaves(example), strict=True)
            rows = zip(*(leaf.unbind(-1 - like.ndim) for leaf, like in pairs), strict=True)
            parts |= {at: unflatten(example, row) for at, row in zip(group, rows, strict=True)}
        return unflatten(self._factors, (parts[at] for at in range(len(parts))))

    def _parts(self, tree: Tree) -> list[Tree]:
        parts: list[Tree] = []
        map_leaves(lambda _, part: parts.append(part), self._factors, tree)
        return parts


def _factors(M: Manifold) -> Tree:
    return map_leaves(_factors, M.manifolds) if type(M) is Product else M


def _key(factor: Manifold, part: Tree) -> Hashable | None:
    """Equal for factors that can be stacked, and None for a factor that stays alone.

    Only those are stacked whose tangent vectors have the shapes of their points.
    """
    is_ours = is_built_in(type(factor))
    if not (is_ours and isinstance(factor, (TensorManifold, SpecialEuclideanGroup))):
        return None
    return manifold_key(factor) if sum(map(Tensor.numel, leaves(part))) <= _MOST_ENTRIES else None


def _has_containers(factors: Tree, tree: Tree) -> bool:
    if isinstance(factors, dict):
        has_keys = isinstance(tree, dict) and tree.keys() == factors.keys()
        return has_keys and all(_has_containers(factors[key], tree[key]) for key in factors)
    if isinstance(factors, (list, tuple)):
        has_length = isinstance(tree, (list, tuple)) and len(tree) == len(factors)
        has_fields = getattr(tree, "_fields", None) == getattr(factors, "_fields", None)
        return has_length and has_fields and all(map(_has_containers, factors, tree))
    return True


class _OracleOfStacks:
    def __init__(self, own: Oracle, stacks: Stacks) -> None:
        self._own, self._stacks = own, stacks

    def call(self, name: str, *arguments: Tree) -> Tree:
        together = self._stacks.together
        result = self._own.call(name, *self._stacks.apart(arguments))
        # A cost with its gradient can have the containers of a product of nested pairs.
        return map_branches(together, result) if name == EVALUATE else together(result)

    def hessian_at(self, point: Tree) -> Operator:
        product = self._own.hessian_at(self._stacks.apart(point))
        return lambda vector: self._stacks.together(product(self._stacks.apart(vector)))


class StackedLoop:
    def __init__(
        self, problem: Problem, stacks: Stacks, loop_for: Callable[[Problem], OuterLoop]
    ) -> None:
        oracle, self._stacks = _OracleOfStacks(problem.oracle, stacks), stacks
        self._loop = loop_for(dataclasses.replace(problem, manifold=stacks.manifold, oracle=oracle))

    def init(self, inputs: Inputs) -> Progress:
        return self._stacks.apart(self._loop.init(self._stacks.together(inputs)))

    def step(self, inputs: Inputs, progress: Progress) -> Progress:
        return self._stacks.apart(self._loop.step(inputs, self._stacks.together(progress)))

    def running(self, progress: Progress) -> Tensor:
        return self._loop.running(progress)

    def log_row(self, progress: Progress) -> Tensor:
        return self._loop.log_row(progress)

    def outputs(self, progress: Progress) -> Outputs:
        return self._loop.outputs(progress)


def stacks_for(problem: Problem, method: Method, inputs: Inputs) -> Stacks | None:
    """The stacks of equal factors, or None if the loop should run on the product itself."""
    is_simple = method.needs in _SIMPLE_NEEDS and type(method).__module__.startswith(_OUR_SOLVERS)
    if not is_simple or inputs.restriction or len(leaves(inputs.start)) < _LEAST_FACTORS:
        return None
    stacks = Stacks(problem.manifold, inputs.start)
    return stacks if stacks.has_any else None
