"""Hand-written Riemannian derivatives in NumPy and SciPy.

Each class is a cost at one point, so what cost, gradient and Hessian share is computed once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

from ..workloads import Workload
from .numpy_network import SwishNet
from .numpy_sparse import Completion, Poses, Rotations, connection_laplacian, pattern, pose_matrix


class Rayleigh:
    def __init__(self, x: np.ndarray, A: np.ndarray) -> None:
        self.x, self.A, self.Ax = x, A, A @ x
        self.cost = -(x @ self.Ax)

    def gradient(self) -> np.ndarray:
        return -2 * (self.Ax + self.cost * self.x)

    def hessian(self, v: np.ndarray) -> np.ndarray:
        w = self.A @ v + self.cost * v
        return 2 * ((self.x @ w) * self.x - w)


class Brockett:
    def __init__(self, X: np.ndarray, A: np.ndarray, N: np.ndarray) -> None:
        self.X, self.A, self.weights = X, A, 2 * N.diagonal()
        self.euclidean_gradient = A @ X * self.weights
        self.multipliers = _symmetric_part(X.T @ self.euclidean_gradient)
        self.cost = self.multipliers.trace() / 2

    def gradient(self) -> np.ndarray:
        return self.euclidean_gradient - self.X @ self.multipliers

    def hessian(self, V: np.ndarray) -> np.ndarray:
        W = self.A @ V * self.weights - V @ self.multipliers
        return W - self.X @ _symmetric_part(self.X.T @ W)


class Eigenspace:
    def __init__(self, X: np.ndarray, A: np.ndarray) -> None:
        self.X, self.A, self.AX = X, A, A @ X
        self.multipliers = X.T @ self.AX
        self.cost = -self.multipliers.trace() / 2

    def gradient(self) -> np.ndarray:
        # Near a solution this difference cancels most digits, and what is left is not tangent.
        return self._project(self.X @ self.multipliers - self.AX)

    def hessian(self, V: np.ndarray) -> np.ndarray:
        return self._project(V @ self.multipliers - self.A @ V)

    def _project(self, W: np.ndarray) -> np.ndarray:
        return W - self.X @ (self.X.T @ W)


class MaxCut:
    def __init__(self, Y: np.ndarray, L: csr_array) -> None:
        self.Y, self.C = Y, L * -0.5
        self.euclidean_gradient = (self.C @ Y.T).T
        self.multipliers = _column_dots(Y, self.euclidean_gradient)
        self.cost = self.multipliers.sum() / 2

    def gradient(self) -> np.ndarray:
        return self.euclidean_gradient - self.Y * self.multipliers

    def hessian(self, V: np.ndarray) -> np.ndarray:
        W = np.ascontiguousarray((self.C @ V.T).T)
        W -= V * self.multipliers
        W -= self.Y * _column_dots(self.Y, W)
        return W


class Thomson:
    def __init__(self, X: np.ndarray) -> None:
        # On the sphere ‖xᵢ − xⱼ‖² = 2 − 2⟨xᵢ, xⱼ⟩.
        squares = 2 - 2 * X.T @ X
        np.fill_diagonal(squares, np.inf)
        inverse = 1 / np.sqrt(squares)
        self.X, self.cost, self.slopes = X, inverse.sum() / 2, inverse / squares
        self.bends = 3 * self.slopes / squares
        self.euclidean_gradient = X @ self.slopes
        self.multipliers = _column_dots(X, self.euclidean_gradient)

    def gradient(self) -> np.ndarray:
        return self._project(self.euclidean_gradient - self.X * self.multipliers)

    def hessian(self, V: np.ndarray) -> np.ndarray:
        change = self.X.T @ V
        W = V @ self.slopes + self.X @ (self.bends * (change + change.T))
        return self._project(W - V * self.multipliers)

    def _project(self, W: np.ndarray) -> np.ndarray:
        return W - self.X * _column_dots(self.X, W)


class Karcher:
    """In the eigenbasis of each whitened matrix, its Hessian scales entries by z·coth z."""

    def __init__(self, X: np.ndarray, matrices: np.ndarray) -> None:
        low = np.linalg.cholesky(X)
        whitening = np.linalg.inv(low)
        values, vectors = np.linalg.eigh(whitening @ matrices @ whitening.T)
        self.logs, self.back, self.forth = np.log(values), low @ vectors, whitening.T @ vectors
        self.cost = np.vdot(self.logs, self.logs) / 2
        z = np.maximum(np.abs(self.logs[:, :, None] - self.logs[:, None, :]) / 2, 1e-20)
        self.scales = z / np.tanh(z)

    def gradient(self) -> np.ndarray:
        return -self._total(self.back * self.logs[:, None, :])

    def hessian(self, V: np.ndarray) -> np.ndarray:
        return self._total(self.back @ (self.scales * (self.forth.swapaxes(1, 2) @ V @ self.forth)))

    def _total(self, halves: np.ndarray) -> np.ndarray:
        return _symmetric_part((halves @ self.back.swapaxes(1, 2)).sum(0))


AT_POINT: dict[str, Callable[..., Any]] = {
    "rayleigh": Rayleigh,
    "brockett": Brockett,
    "eigenspace": Eigenspace,
    "swish-net": SwishNet,
    "maxcut": MaxCut,
    "thomson": Thomson,
    "karcher": Karcher,
    "karcher-dist": Karcher,
    "rotations": Rotations,
    "pose-graph": Poses,
    "completion": Completion,
}
# From a workload's arguments to those of its class. It is done once, and is not timed.
PREPARE: dict[str, Callable[..., tuple[Any, ...]]] = {
    "rotations": lambda *pairs: (connection_laplacian(*pairs),),
    "pose-graph": lambda *graph: (pose_matrix(*graph),),
    "completion": pattern,
}


class Derivatives:
    """A workload's cost, Riemannian gradient and Riemannian Hessian, as functions of the point."""

    def __init__(self, w: Workload) -> None:
        args = [_to_numpy(arg) for arg in w.args]
        if w.name in PREPARE:
            args = PREPARE[w.name](*args)
        at_point = partial(AT_POINT[w.name], **w.constants)
        self._evaluate = lambda x: at_point(x, *args)
        self.reset()

    def reset(self) -> None:
        """Begin a solve, with nothing kept from the last."""
        self.hessian_products = 0
        self._recent: list[tuple[np.ndarray, Any]] = []

    def cost(self, x: np.ndarray) -> float:
        return self._at(x).cost

    def gradient(self, x: np.ndarray) -> np.ndarray:
        return self._at(x).gradient()

    def hessian(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        self.hessian_products += 1
        return self._at(x).hessian(v)

    def _at(self, x: np.ndarray) -> Any:
        # Two points are kept, since a rejected step returns to the one before. pymanopt passes
        # the same array each time, which is the quick test; SciPy passes copies.
        for index, (point, evaluation) in enumerate(self._recent):
            if point is x or (isinstance(x, np.ndarray) and point.tobytes() == x.tobytes()):
                self._recent[index] = self._recent[0]
                self._recent[0] = (x, evaluation)
                return evaluation
        self._recent = [(x, self._evaluate(x)), *self._recent[:1]]
        return self._recent[0][1]


def _to_numpy(tensor: torch.Tensor) -> np.ndarray | csr_array:
    if tensor.layout != torch.sparse_csr:
        return tensor.numpy()
    indices = (i.numpy().astype(np.int32) for i in (tensor.col_indices(), tensor.crow_indices()))
    return csr_array((tensor.values().numpy(), *indices), shape=tuple(tensor.shape))


def _symmetric_part(a: np.ndarray) -> np.ndarray:
    return (a + a.T) / 2


def _column_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b)
