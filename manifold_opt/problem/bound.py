"""Lets a cached program call the Python functions of whichever solve is running.

The driver binds an oracle by `bound_to`. The program holds only the functions of this file, which
look that oracle up, so one program serves many costs.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from ..helpers.matmul_precision import in_users_precision
from ..helpers.trees import Tree, leaves, unflatten
from .functions import Operator, Oracle


@dataclass
class _Binding:
    oracle: Oracle
    like: Tree  # a point, for its structure
    hessian: Operator | None = None


_binding: ContextVar[_Binding] = ContextVar("binding")


@contextlib.contextmanager
def bound_to(oracle: Oracle, like: Tree) -> Iterator[None]:
    token = _binding.set(_Binding(oracle, like))
    try:
        with torch.inference_mode(False):  # autograd must work, whatever the caller's mode
            yield
    finally:
        _binding.reset(token)


class BoundOracle:
    @in_users_precision
    def call(self, name: str, *arguments: Tree) -> Tree:
        return _binding.get().oracle.call(name, *arguments)

    @in_users_precision
    def hessian_at(self, point: Tree) -> Operator:
        return in_users_precision(_binding.get().oracle.hessian_at(point))


# The same on flat lists of tensors, as nodes of a program.
@in_users_precision
def call(name: str, structure: Tree, *arguments: Tensor) -> list[Tensor]:
    return leaves(_binding.get().oracle.call(name, *unflatten(structure, arguments)))


@in_users_precision
def linearize(*point: Tensor) -> list[Tensor]:
    """Prepare the Hessian at a point, and give a token for `hessian_product`.

    The token depends only on the point, so the compiler hoists this call out of CG's loop.
    """
    binding = _binding.get()
    binding.hessian = binding.oracle.hessian_at(unflatten(binding.like, map(torch.clone, point)))
    return [point[0].new_zeros(())]


@in_users_precision
def hessian_product(structure: Tree, _token: Tensor, *vector: Tensor) -> list[Tensor]:
    binding = _binding.get()
    assert binding.hessian is not None
    return leaves(binding.hessian(unflatten(structure, vector)))
