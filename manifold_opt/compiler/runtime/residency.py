"""Which ops would make a GPU wait for the host, or cannot be captured. This needs no GPU."""

import math
from collections.abc import Iterator

import torch

from ...helpers.diagnostics import Diagnostic
from ..ir import draws
from ..ir.factorizations import is_for_jacobi
from ..ir.program import Node, Operand, Program
from ..ir.subroutines import inlined
from ..trace.reads import INDEXING
from ..trace.tape import COLLECTIVE

_READS_STATUS = "reads its status on the host"
_SPECTRAL = (
    "Use a formula in products, traces or cholesky_ex, or optimise over the vectors themselves "
    "on a Stiefel manifold."
)
_SHAPE = "reads the size of its result on the host", "Multiply by a mask, or use torch.where."

_ALWAYS: dict[str, tuple[str, str]] = {
    **dict.fromkeys(
        ["_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_eigvals", "_linalg_svd"],
        (_READS_STATUS, _SPECTRAL),
    ),
    **dict.fromkeys(
        ["linalg_pinv", "linalg_lstsq"],
        (_READS_STATUS, "Use linalg.qr and linalg.solve_triangular."),
    ),
    "linalg_matrix_exp": (
        "picks its degree on the host",
        "Use a Taylor polynomial of fixed degree with scaling and squaring, or the Cayley map.",
    ),
    **dict.fromkeys(
        ["cholesky", "cholesky_inverse", "triangular_solve", "linalg_ldl_factor_ex"],
        (_READS_STATUS, "Use linalg.cholesky_ex and linalg.solve_triangular."),
    ),
    **dict.fromkeys(
        ["masked_select", "nonzero", "bincount", "repeat_interleave", "_unique2", "unique_dim"],
        _SHAPE,
    ),
    **dict.fromkeys(["unique_consecutive", "unique_dim_consecutive"], _SHAPE),
    **dict.fromkeys(
        ["histc", "_ctc_loss", "_ctc_loss_backward"],
        ("reads its bounds on the host", "Write it with pointwise ops and sums."),
    ),
}
_LU = {"linalg_lu_factor_ex", "linalg_lu", "linalg_lu_solve", "_linalg_solve_ex", "linalg_inv_ex"}
_LU |= {"_linalg_det", "_linalg_slogdet"}


def audit(program: Program, *, has_kernels: bool = True) -> dict[Node, Diagnostic]:
    """The nodes inside the main loop that cannot stay on the device.

    Without `has_kernels` every op is torch's own, and none is generated.
    """
    inside = list(inlined(program).main_loop.blocks[0].walk())
    made_inside = {value for node in inside for value in node.outputs}
    found = {}
    for node in inside:
        if why := next(_reasons(node, has_kernels), None):
            found[node] = blocker(node, *why)
        elif node.op == "sparse_matmul" and node.inputs[0] in made_inside:
            why = "multiplies by a sparse matrix that changes", "Use index_add on its values."
            found[node] = blocker(node, *why)
    return found


def blocker(node: Node, reason: str, rewrite: str) -> Diagnostic:
    return Diagnostic("needs_host", reason, rewrite, subject=node.name, site=node.site)


def needs_host(program: Program, *, has_kernels: bool = True) -> set[Node]:
    """Those of the audit, and their like before the main loop, where the host may help."""
    return {node for node in program.body.walk() if any(_reasons(node, has_kernels))}


def _reasons(node: Node, has_kernels: bool) -> Iterator[tuple[str, str]]:
    if node.op != "call" or (has_kernels and is_for_jacobi(node)):
        return
    values = (*node.inputs, *node.outputs)
    name, call = node.name, node.attribute
    if any(value.layout is not torch.strided for value in values):
        yield "works on a sparse tensor", "Use the sparse matrix only in products with dense ones."
    if name in _ALWAYS:
        yield _ALWAYS[name]
    if dict(call.kwargs).get("check_errors"):
        yield _READS_STATUS, "Leave out check_errors."
    if name in INDEXING and any(
        node.inputs[index.position].dtype in (torch.bool, torch.uint8)
        for index in call.args[1]
        if isinstance(index, Operand)
    ):
        yield "counts a mask that depends on x on the host", "Use torch.where."
    is_batched = bool(node.inputs) and len(node.inputs[0].shape) > 2
    if name == "cholesky_solve" and is_batched:
        yield "syncs on a batch", "Use linalg.solve_triangular twice."
    if name in _LU and _goes_to_magma(node.inputs[0].shape):
        yield "syncs at this size", "Use linalg.cholesky_ex or linalg.qr, or loop over the batch."
    if name == COLLECTIVE:
        yield "is called by the host", "Give each rank enough data to hide that."
    if node.effect and node.outputs and not draws.can_hash(node):
        yield "would draw the same numbers on each trip", "Derive them from rand or randn."
    if call.is_custom:
        yield "is no op of torch's, so it may do anything", "Write it with torch's own ops."


def _goes_to_magma(shape: tuple[int, ...]) -> bool:
    """torch's rule for an LU factorisation. MAGMA syncs, where cuSOLVER and cuBLAS do not."""
    batch, (m, n) = math.prod(shape[:-2]), shape[-2:]
    return not (m == n and (batch == 1 or m <= 16 or (m <= 128 and batch <= 16)))
