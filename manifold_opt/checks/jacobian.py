"""The whole Jacobian of residuals in tangent coordinates, by batched products in eager torch.

covariance.py passes the residuals, a point and the numbers of the free coordinates, and gets Jᵀ.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from ..compiler import NotSparse, pull_back
from ..helpers.diagnostics import SlowPathWarning, warn_user
from ..helpers.hashing import normal_like
from ..helpers.stacks import repeated
from ..helpers.trees import Tree, dot, leaves, map_leaves, to_vector, unflatten, variable
from ..manifolds import Manifold
from ..problem.vector_functions import VectorFunction

_ENTRIES_AT_ONCE = 2**20  # of a batch of products, which makes many tensors of that size
_MANY_ROWS = 10_000

OfTensors: TypeAlias = Callable[[list[Tensor]], Tree]


class Jacobian:
    def __init__(self, M: Manifold, residuals: VectorFunction, x: Tree, free: Tensor) -> None:
        self._M, self._residuals, self._x, self._free = M, residuals, x, free
        self._variables = leaves(copy := variable(x))
        self._values = residuals.differentiable_value(copy if residuals.follows_autograd else x)
        self._at_once = max(_ENTRIES_AT_ONCE // (len(self._values) + len(to_vector(x))), 1)

    def transposed(self) -> Tensor:
        """Jᵀ. It has a row for each free coordinate, which is NaN if that has no finite slope."""
        x, values = self._x, self._values
        if not self._residuals.follows_autograd:
            return self._by_columns(_in_turn(lambda v: self._residuals.push(x, unflatten(x, v))))
        weights = self._random_weights()
        slopes = self._coordinates([part[None] for part in self._pull([weights])])[0]
        if not (is_finite := slopes.isfinite()).all():
            return values.new_zeros(len(slopes), len(values)).where(is_finite[:, None], torch.nan)

        def is_right(found: Tensor) -> bool:
            eps, sizes = torch.finfo(values.dtype).eps, found.norm(dim=1)
            noise = eps ** (1 / 3) * sizes + 100 * eps * sizes.max()
            return bool(((found @ weights.detach() - slopes).abs() <= noise).all())

        # Some ops have no second derivative or no rule for batches, and some then raise nothing.
        with contextlib.suppress(RuntimeError):
            _, push = self._double_backward(weights)
            for mapped in _batched, _in_turn:
                with contextlib.suppress(RuntimeError):
                    if is_right(found := self._by_columns(mapped(push))):
                        return found
        if len(values) > _MANY_ROWS:
            warn_user(
                "Autograd has no usable second derivative of these residuals, so the covariance "
                f"takes a backward pass for each of the {len(values)} of them. To avoid that, "
                "replace ops such as cdist, and backward functions that cannot be differentiated.",
                SlowPathWarning,
            )
        with contextlib.suppress(RuntimeError):
            if is_right(found := self._by_rows(_batched(self._pull))):
                return found
        return self._by_rows(_in_turn(self._pull))

    def checked_push(self) -> OfTensors:
        """The Euclidean Jv, which raises `NotSparse` if autograd's second derivative fails."""
        x, values = self._x, self._values
        if not self._residuals.follows_autograd:
            return lambda v: self._residuals.push(x, unflatten(x, v))
        pulled, unchecked = self._double_backward(weights := self._random_weights())

        def push(vector: list[Tensor]) -> Tensor:
            with contextlib.suppress(RuntimeError):
                product = unchecked(vector)
                error = (product @ weights - dot(pulled, vector)).abs()
                if error <= torch.finfo(values.dtype).eps ** (1 / 3) * product.norm():
                    return product
            raise NotSparse("autograd has no finite second derivative of them")

        return push

    def _random_weights(self) -> Tensor:
        """A vector w with an entry for each residual. Each call gives the same one."""
        return variable(normal_like(self._values.new_ones((), dtype=torch.int64), self._values)[1])

    def _double_backward(self, weights: Tensor) -> tuple[list[Tensor], OfTensors]:
        """Jᵀw, and the map from v to Jv, which is the derivative of ⟨Jᵀw, v⟩ by w."""
        pulled = pull_back([self._values], [weights], self._variables, True)
        return pulled, lambda vector: pull_back(pulled, vector, [weights], False)[0]

    def _pull(self, weights: list[Tensor]) -> list[Tensor]:
        return pull_back([self._values], weights, self._variables, False)

    def _coordinates(self, gradients: list[Tensor]) -> Tensor:
        """The slopes along the free basis vectors, for a stack of Euclidean gradients."""
        M, x = self._M, self._x
        stack = M.euclidean_to_riemannian_gradient(
            repeated(x, len(gradients[0])), unflatten(x, gradients)
        )
        return M.to_coordinates(x, stack)[:, self._free]

    def _units(self, numbers: Tensor, length: int) -> Tensor:
        return (numbers[:, None] == torch.arange(length, device=numbers.device)).to(self._values)

    def _by_columns(self, push: OfTensors) -> Tensor:
        M, found = self._M, self._values.new_empty(len(self._free), len(self._values))
        batches = found.split(self._at_once), self._free.split(self._at_once)
        for rows, numbers in zip(*batches, strict=True):
            basis = M.from_coordinates(self._x, self._units(numbers, M.dim))
            rows.copy_(push(leaves(M.point_velocity(repeated(self._x, len(numbers)), basis))))
        return found

    def _by_rows(self, pull: OfTensors) -> Tensor:
        every = torch.arange(count := len(self._values), device=self._free.device)
        rows = (pull([self._units(numbers, count)]) for numbers in every.split(self._at_once))
        return torch.cat([self._coordinates(each).T for each in rows], 1)


def _in_turn(function: OfTensors) -> OfTensors:
    def mapped(batch: list[Tensor]) -> Tree:
        results = [function(list(one)) for one in zip(*batch, strict=True)]
        return map_leaves(lambda *parts: torch.stack(parts), *results)

    return mapped


def _batched(function: OfTensors) -> OfTensors:
    def mapped(batch: list[Tensor]) -> Tree:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # torch then loops
            return torch.vmap(function)(batch)

    return mapped
