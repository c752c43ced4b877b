"""Matrix products, dense and sparse."""

import warnings

import torch

from ..program import Call, Node, Operand, Value
from .table import rule
from .term import Scalar, Term, literal


def _as_csr(matrix: torch.Tensor, transpose: bool) -> torch.Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch calls CSR a beta; the user chose none
        if matrix.layout is not torch.sparse_csr or transpose:
            matrix = matrix.to_sparse_coo()
        return (matrix.t() if transpose else matrix).to_sparse_csr()


def _sparse_times_dense(sparse: Term, dense: Term, *, transpose: bool) -> Term:
    builder, matrix = sparse.builder, sparse.value
    while (call := matrix.made_by("call")) and call.name in ("t", "detach"):
        matrix, transpose = call.inputs[0], transpose != (call.name == "t")
    shape = matrix.shape[::-1] if transpose else matrix.shape
    csr = Value(shape, matrix.dtype, matrix.device, torch.sparse_csr)
    builder.add(
        Node("call", [matrix], [csr], Call("to_sparse_csr", _as_csr, (Operand(0), transpose)))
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
    out: Term, x: Term, a: Term, b: Term, beta: Scalar | float = 1, alpha: Scalar | float = 1
) -> Term | None:
    if x.value.layout is not torch.strided or (term := product(out, a, b)) is None:
        return None
    term = term.reshape(*out.shape) * alpha
    # With beta = 0 torch ignores x, even a NaN in it.
    return term if literal(beta) == 0 else term + x * beta
