"""Hand-written Riemannian derivatives of the problems that SciPy's sparse matrices serve."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import (
    block_diag,
    bsr_array,
    csr_array,
    diags_array,
    eye_array,
    hstack,
    kron,
    vstack,
)

from examples.chordal import differences

from .pymanopt_geometry import FixedRankTangent, ProductTangent


def connection_laplacian(i: np.ndarray, j: np.ndarray, measured: np.ndarray) -> csr_array:
    """The Q for which the cost is yᵀQy/2, where y flattens the Rᵢᵀ."""
    turns = differences(i, j, _transposed(measured), max(i.max(), j.max()) + 1)
    return _normal_matrix(turns, np.ones(turns.shape[0]), measured.shape[-1])


def pose_matrix(*graph: np.ndarray) -> csr_array:
    """The Q for which the cost is yᵀQy/2, where y flattens the Rᵢᵀ and then the tᵢᵀ."""
    i, j, rotations, translations, kappa, tau = graph
    (edges, d), n = translations.shape, max(i.max(), j.max()) + 1
    edge, axis = np.indices((edges, d)).reshape(2, -1)
    levers = csr_array((-translations.ravel(), (edge, i[edge] * d + axis)), shape=(edges, n * d))
    turns = hstack([differences(i, j, _transposed(rotations), n), csr_array((edges * d, n))])
    shifts = hstack([levers, differences(i, j, np.ones((edges, 1, 1)), n)])
    return _normal_matrix(vstack([turns, shifts]), np.concatenate([kappa.repeat(d), tau]), d)


def pattern(rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> tuple[Any, ...]:
    """Completion's arguments, from entries that are sorted by row."""
    return rows, columns, csr_array((values, (rows.astype(np.int32), columns.astype(np.int32))))


class Rotations:
    """For a cost yᵀQy/2. Whatever follows the Rᵢᵀ in y is free, as translations are.

    The Hessian is assembled once at each point, in the coordinates of the tangent space. That is
    several times as fast as NumPy's products of stacks of small matrices on each step of CG.
    """

    def __init__(self, R: np.ndarray, Q: csr_array, *free: np.ndarray) -> None:
        self.R, self.Q, (n, d, _) = R, Q, R.shape
        self.basis = _skew_basis(d)
        Y = np.concatenate([_transposed(R).reshape(-1, d), *free])
        self.derivative = (Q @ Y.reshape(-1)).reshape(-1, d)
        self.inner = self.derivative[: n * d].reshape(R.shape) @ R  # GᵀR
        self.cost = np.vdot(Y, self.derivative) / 2

    def gradient(self) -> Any:
        return (self.inner.swapaxes(1, 2) - self.inner) / 2

    def hessian(self, omega: Any) -> Any:
        return self._skew(self.matrix @ self._coordinates(omega))

    @cached_property
    def matrix(self) -> csr_array:
        (n, d, _), size = self.R.shape, self.Q.shape[0]
        basis = self.basis.reshape(-1, d, d)
        velocities = np.einsum("nac,pcb->nbap", self.R, basis).reshape(n, d * d, -1)
        bends = np.einsum("pab,qac,ncb->npq", basis, basis, self.inner, optimize=True)
        free = size - n * d * d
        J = block_diag([_block_diagonal(velocities), eye_array(free)], "csr")
        bend = _block_diagonal((bends + bends.swapaxes(1, 2)) / 2)
        return _compact(J.T.tocsr() @ self.Q @ J - block_diag([bend, csr_array((free, free))]))

    def _coordinates(self, omega: np.ndarray) -> np.ndarray:
        return (omega.reshape(len(omega), -1) @ self.basis.T).ravel()

    def _skew(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates.reshape(len(self.R), -1).dot(self.basis).reshape(self.R.shape)


class Poses(Rotations):
    def __init__(self, poses: Any, Q: csr_array) -> None:
        super().__init__(poses[0], Q, poses[1])

    def gradient(self) -> Any:
        return ProductTangent([super().gradient(), self.derivative[-len(self.R) :]])

    def hessian(self, vector: Any) -> Any:
        omega, v = vector
        product = self.matrix @ np.concatenate([self._coordinates(omega), v.ravel()])
        return ProductTangent([self._skew(product[: -v.size]), product[-v.size :].reshape(v.shape)])


class Completion:
    """By Vandereycken (2013), proposition 2.2."""

    def __init__(self, point: Any, rows: np.ndarray, columns: np.ndarray, seen: csr_array) -> None:
        self.u, self.s, vt = point
        self.v, self.rows, self.columns, self.seen = _transposed(vt), rows, columns, seen
        # Every Hessian product reads these again.
        self.u_rows, self.v_rows = self.u.take(rows, 0), self.v.take(columns, 0)
        residual = np.einsum("ek,k,ek->e", self.u_rows, self.s, self.v_rows) - seen.data
        self.residual, self.cost = self._sparse(residual), residual @ residual / 2

    def gradient(self) -> Any:
        left = self.residual @ self.v
        return self._tangent(left, self.u.T @ left, self.residual.T @ self.u)

    def hessian(self, vector: Any) -> Any:
        Up, M, Vp = vector
        entries = np.einsum("ek,ek->e", (self.u @ M + Up).take(self.rows, 0), self.v_rows)
        entries += np.einsum("ek,ek->e", self.u_rows, Vp.take(self.columns, 0))
        change = self._sparse(entries)
        left, right = change @ self.v, change.T @ self.u
        bend_left, bend_right = self.residual @ Vp / self.s, self.residual.T @ Up / self.s
        return self._tangent(left + bend_left, self.u.T @ left, right + bend_right)

    def _sparse(self, entries: np.ndarray) -> csr_array:
        seen = self.seen
        return csr_array((entries, seen.indices, seen.indptr), shape=(len(self.u), len(self.v)))

    def _tangent(self, left: np.ndarray, core: np.ndarray, right: np.ndarray) -> Any:
        u, v = self.u, self.v
        return FixedRankTangent(left - u @ (u.T @ left), core, right - v @ (v.T @ right))


def _normal_matrix(A: Any, weights: np.ndarray, columns: int) -> csr_array:
    """Twice AᵀWA, whose product is the derivative, for a flattened matrix of so many columns."""
    return _compact(kron(A.T @ diags_array(2 * weights) @ A, eye_array(columns), "csr"))


def _compact(matrix: Any) -> csr_array:
    A = csr_array(matrix)
    return csr_array((A.data, A.indices.astype(np.int32), A.indptr.astype(np.int32)), shape=A.shape)


def _block_diagonal(blocks: np.ndarray) -> bsr_array:
    return bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1)))


def _skew_basis(d: int) -> np.ndarray:
    """Orthonormal skew-symmetric matrices, each flattened to a row."""
    (rows, columns), units = np.triu_indices(d, 1), np.eye(d * d)
    return (units[rows * d + columns] - units[columns * d + rows]) / np.sqrt(2)


def _transposed(a: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(a.swapaxes(-1, -2))
