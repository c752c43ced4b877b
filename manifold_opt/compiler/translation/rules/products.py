"""Matrix products, dense and sparse."""

from collections.abc import Callable

import torch

from ....helpers.sparse import as_csr
from ...ir.program import ExternalCall, Node, Operand, Value
from ...ir.term import Scalar, Term, TermLike
from .structure import roll
from .table import formula, rule

# The views of a sparse matrix, and whether their arguments make them its transpose.
_SWAPS_AXES: dict[str, Callable[..., bool]] = {
    "detach": lambda: False,
    "t": lambda: True,
    "transpose": lambda a, b: a % 2 != b % 2,
    "permute": lambda axes: axes[0] % 2 == 1,
}


def _sparse_times_dense(sparse: Term, dense: Term, *, transpose: bool) -> Term:
    builder, matrix = sparse.builder, sparse.value
    while (call := matrix.made_by("call")) and call.name in _SWAPS_AXES:
        swaps = _SWAPS_AXES[call.name](*call.attribute.args[1:])
        matrix, transpose = call.inputs[0], transpose != swaps
    shape = matrix.shape[::-1] if transpose else matrix.shape
    csr = Value(shape, matrix.dtype, matrix.device, torch.sparse_csr)
    builder.add(
        Node(
            "call", [matrix], [csr], ExternalCall("to_sparse_csr", as_csr, (Operand(0), transpose))
        )
    )
    product = dense.value.like((shape[0], dense.shape[1]))
    return dense.wrap(builder.emit("sparse_matmul", [csr, dense.value], product))


@rule("mm", "bmm", "mv", accepts="sparse")
def product(out: Term, a: Term, b: Term) -> Term | None:
    a_dense, b_dense = (term.value.layout is torch.strided for term in (a, b))
    if b_dense and len(b.shape) == 1:
        b = b.reshape(b.shape[0], 1)
    if a_dense and b_dense:
        return out.wrap(out.builder.matmul(a.value, b.value))
    if len(a.shape) != 2 or not (a_dense or b_dense):
        return None
    if b_dense:
        return _sparse_times_dense(a, b, transpose=False)
    return _sparse_times_dense(b, a.transposed(), transpose=True).transposed()


@rule("addmm", "baddbmm", "addmv", "_sparse_addmm", accepts="sparse")
def add_product(
    out: Term, x: Term, a: Term, b: Term, beta: TermLike = 1, alpha: TermLike = 1
) -> Term | None:
    if x.value.layout is not torch.strided or (term := product(out, a, b)) is None:
        return None
    return _plus_multiple(term.reshape(*out.shape) * alpha, x, beta)


@formula("addr")
def add_outer_product(x: Term, a: Term, b: Term, beta: TermLike = 1, alpha: TermLike = 1) -> Term:
    return _plus_multiple(a.reshape(*a.shape, 1) * alpha * b, x, beta)


def _plus_multiple(term: Term, x: Term, beta: TermLike) -> Term:
    """With beta = 0 torch ignores x, even a NaN in it."""
    if isinstance(beta, (Term, Scalar)):
        return term.where(term.coerce(beta).eq(0), term + x * beta)
    return term + x * beta if beta else term


@formula("linalg_cross")
def cross_product(a: Term, b: Term, dim: int = -1) -> Term:
    def turned(x: Term, by: int) -> Term:
        return roll(x, x, [-by], [dim])

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)
