"""The product with a SciPy `LinearOperator`, as one op of torch's that has every derivative.

linear_maps.py calls it. The op finds its operator by a handle, which is a tensor. So an operator is
an input of a program as any other data, and a new one needs no compilation.
"""

import functools
import itertools
import weakref
from typing import Any

import numpy
import torch
from torch import Tensor

_operators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


def handle_of(operator: Any, device: torch.device) -> Tensor:
    """A tensor that names `operator`. It is valid while the caller keeps the operator alive.

    No two are equal, since the operator may have changed inside since a recording read it.
    """
    _operators[id(operator)] = operator
    return torch.tensor([id(operator), next(_serial_numbers)], device=device)


def operator_product(handle: Tensor, columns: Tensor, rows: int, *, adjoint: bool) -> Tensor:
    """The operator, or its adjoint, times a matrix. The result has `rows` rows."""
    _library()
    return torch.ops.manifold_opt.linear_operator.default(columns, handle, rows, adjoint)


def _product(columns: Tensor, handle: Tensor, rows: int, adjoint: bool) -> Tensor:
    operator, given = _operators[int(handle[0])], columns.numpy(force=True)
    # Copies, since the user's code may keep or change what it is given and what it returns.
    given = given.astype(numpy.result_type(given.dtype, operator.dtype), order="C")
    if adjoint:
        found = _adjoint_product(operator, given)
    else:
        found = operator.matvec(given[:, 0]) if given.shape[1] == 1 else operator.matmat(given)
    if numpy.iscomplexobj(found) and not columns.is_complex():
        raise TypeError(f"{operator!r} returns complex numbers. Give it a complex dtype.")
    return torch.from_numpy(numpy.array(found, order="C")).to(columns).reshape(rows, -1)


def _adjoint_product(operator: Any, given: Any) -> Any:
    try:
        try:
            if given.shape[1] > 1:
                return operator.rmatmat(given)
        except TypeError:  # as SciPy raises if there is no rmatvec, which the next line shows
            operator.rmatvec(given[:, 0])
            raise
        return operator.rmatvec(given[:, 0])
    except NotImplementedError:
        raise NotImplementedError(
            f"{operator!r} has no rmatvec, which its transpose and the derivative of its product "
            "need. Pass rmatvec= to LinearOperator. For a symmetric operator it equals matvec."
        ) from None


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    columns, ctx.handle, _, ctx.adjoint = inputs
    ctx.rows = len(columns)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    pulled = operator_product(ctx.handle, gradient, ctx.rows, adjoint=not ctx.adjoint)
    return pulled, None, None, None


def _on_stack(_: Any, axes: tuple[Any, ...], columns: Tensor, *others: Any) -> tuple[Tensor, int]:
    """The rule for `vmap`: one product with all the matrices side by side."""
    (handle, rows, adjoint), stack = others, columns.movedim(axes[0], 1)
    found = operator_product(handle, stack.flatten(1), rows, adjoint=adjoint)
    return found.unflatten(1, stack.shape[1:]), 1


@functools.cache
def _library() -> torch.library.Library:
    """Register the op. `torch.library.custom_op` would import Dynamo, which takes over a second."""
    library, name = torch.library.Library("manifold_opt", "FRAGMENT"), "linear_operator"
    library.define(f"{name}(Tensor columns, Tensor handle, int rows, bool adjoint) -> Tensor")
    library.impl(name, _product, "CompositeExplicitAutograd")
    library.impl(name, lambda x, handle, rows, adjoint: x.new_empty(rows, x.shape[1]), "Meta")
    name = f"manifold_opt::{name}"
    torch.library.register_autograd(name, _backward, setup_context=_remember, lib=library)
    torch.library.register_vmap(name, _on_stack, lib=library)
    return library
