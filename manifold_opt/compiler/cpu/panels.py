"""A solver's large symmetric matrices: AAᵀ, its Cholesky factor, and substitutions with that.

matmul.py and factorizations.py pass in what is too large for C, and get a call of torch's BLAS on
panels of columns. Torch alone would compute both triangles of AAᵀ, and would spend longer on
transposing a factor and clearing its other triangle than on computing it.
"""

import torch
from torch import Tensor

from ...helpers.matmul_precision import in_full_precision
from ..ir.evaluate import evaluator
from ..ir.program import Node
from ..loops.arrays import Array
from ..loops.steps import Callback
from .schedule import VectorSchedule

_NARROWEST, _LEAST_PANELS, _MOST_PANELS = 128, 3, 16


def has_panels(node: Node, a: Array) -> bool:
    """The user's own ops stay torch's, to the last digit."""
    is_large = len(a.shape) == 2 and a.shape[0] >= _LEAST_PANELS * _NARROWEST
    return is_large and node.site is None and a.dtype.is_floating_point


def gram(schedule: VectorSchedule, node: Node, a: Array, out: Array) -> None:
    schedule.add(Callback(node, _gram, [a], [out], takes_outputs=True))


def cholesky(schedule: VectorSchedule, node: Node, a: Array) -> list[Array]:
    # Torch would copy a factor with padded rows in each substitution.
    outputs = [schedule.allocate_row_major(a.shape, a.dtype), schedule.allocate((), torch.int32)]
    schedule.add(Callback(node, _cholesky, [a], [*outputs], takes_outputs=True))
    return outputs


def substitution(schedule: VectorSchedule, node: Node, triangle: Array, b: Array) -> list[Array]:
    call, out = node.attribute._replace(any_strides=True), schedule.allocate_result(node.outputs[0])
    solve = evaluator(Node("call", node.inputs, node.outputs, call))
    schedule.add(Callback(node, solve, [triangle, b], [out]))
    return [out]


def _panels(n: int) -> list[tuple[int, int]]:
    width = _NARROWEST * -(-n // (_NARROWEST * _MOST_PANELS))
    return [(start, start + width) for start in range(0, n, width)]


@in_full_precision
def _gram(a: Tensor, out: Tensor) -> None:
    for i, j in _panels(len(a)):
        torch.mm(a[i:], a[i:j].T, out=out[i:, i:j])
        out[i:j, j:] = out[j:, i:j].T


@in_full_precision
def _cholesky(a: Tensor, low: Tensor, info: Tensor) -> None:
    info.zero_()
    for i, j in _panels(len(a)):
        panel = torch.addmm(a[i:, i:j], low[i:, :i], low[i:j, :i].T, alpha=-1)
        top, failure = torch.linalg.cholesky_ex(panel[: j - i])
        if failure:
            info.copy_(i + failure)
            low[:, i:] = torch.nan
            return
        low[:i, i:j], low[i:j, i:j] = 0, top
        low[j:, i:j] = torch.linalg.solve_triangular(top.T, panel[j - i :], upper=True, left=False)
