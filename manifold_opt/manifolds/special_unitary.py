"""`SpecialUnitaryGroup`: unitary matrices of determinant 1.

Its geodesics are those of `UnitaryGroup` whose skew-Hermitian tangent has trace 0.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..helpers.control import while_loop
from ..helpers.derivatives import eigh_any_signs, frozen, with_derivatives_of
from .coordinates import coordinates_across, vector_across
from .groups import UnitaryGroup
from .matrices import diagonal_of, identity_like, or_one, real_product
from .real_view import Parts, joined, split
from .rotation_angles import rotation_log


class SpecialUnitaryGroup(UnitaryGroup):
    """Unitary n×n matrices of determinant 1; for k > 1, stacks of k of them.

    A tangent vector V at X is skew-Hermitian with trace 0, and stands for the velocity XV.
    """

    def __init__(self, n: int, k: int = 1, *, retraction: str = "qr") -> None:
        super().__init__(n, k=k, retraction=retraction)
        self.dim -= math.prod(self._stack_shape)

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return _traceless(super().projection(point, vector))

    def to_tangent_space(self, point: Tensor, vector: Tensor) -> Tensor:
        return _traceless(super().to_tangent_space(point, vector))

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        arguments = point, euclidean_gradient, euclidean_hessian, tangent_vector
        return _traceless(super().euclidean_to_riemannian_hessian(*arguments))

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        moved = super().retraction(point, tangent_vector)
        return _turned(moved, -_angle_of_determinant(moved) / self.shape[-1])

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return _with_unit_determinant(super().exp(point, _traceless(tangent_vector)))

    def project_point(self, point: Tensor) -> Tensor:
        return _with_unit_determinant(super().project_point(point))

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        change, n = self._change(point_a, point_b), self.shape[-1]
        principal = rotation_log(frozen(change))
        hermitian = torch.where(principal.isfinite(), -1j * principal, 0)  # eigh raises on NaN
        angles, basis = eigh_any_signs(hermitian)
        # The angles add up to some whole turns. Those farthest out go the other way round.
        turns = (angles.sum(-1, keepdim=True) / math.tau).round()
        index = torch.arange(n, dtype=angles.dtype, device=angles.device)
        shifts = math.tau * ((index < -turns).to(index) - (index >= n - turns).to(index))
        value = principal + 1j * (basis * shifts[..., None, :]) @ basis.mH
        # About their middle the angles lie within ±π, where the principal logarithm is smooth.
        middle = ((angles + shifts).amax(-1) + (angles + shifts).amin(-1)) / 2
        identity = identity_like(change)
        centred = _turned(change + identity, -middle[..., None, None]) - identity
        return _traceless(with_derivatives_of(value, rotation_log(centred)))

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        log = self.log(point_a, point_b)
        return self._total(real_product(log, log))

    def _violation(self, point: Tensor) -> Tensor:
        # Errors in the entries add up in the determinant.
        excess = _angle_of_determinant(point).abs() / self.shape[-1]
        return torch.maximum(super()._violation(point).abs(), excess)

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        n = self.shape[-1]
        sizes = [math.comb(n, 2), n, math.comb(n, 2)]
        real, diagonal, imaginary = super()._in_closed_basis(point, vector).split(sizes, -1)
        return torch.cat([real, coordinates_across(real.new_ones(n), diagonal), imaginary], -1)

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        n = self.shape[-1]
        real, diagonal, imaginary = coordinates.split([math.comb(n, 2), n - 1, math.comb(n, 2)], -1)
        whole = torch.cat([real, vector_across(real.new_ones(n), diagonal), imaginary], -1)
        return super()._from_closed_basis(point, whole)


def _traceless(matrix: Tensor) -> Tensor:
    mean = diagonal_of(matrix).sum(-1)[..., None, None] / matrix.shape[-1]
    return matrix - mean * identity_like(matrix)


def _turned(matrix: Tensor, angle: Tensor) -> Tensor:
    return matrix * torch.complex(angle.cos(), angle.sin())


def _with_unit_determinant(unitary: Tensor) -> Tensor:
    angle = torch.linalg.det(unitary).angle()[..., None, None]
    return _turned(unitary, -angle / unitary.shape[-1])


def _angle_of_determinant(unitary: Tensor) -> Tensor:
    """The angle of the determinant, in a form that compiles, which torch's complex `det` does not.

    Householder's reflection takes the first column to the phase of its first entry, and leaves a
    unitary matrix of one row less. The determinant is the product of those phases.
    """

    def reflect(state: tuple[Parts, Parts, Tensor]) -> tuple[Parts, Parts, Tensor]:
        q, determinant, count = joined(state)
        head = q[..., :1, :1]
        size = head.abs()
        phase = torch.complex(torch.where(size == 0, 1.0, head.real), head.imag) / or_one(size)
        rest = q[..., 1:, 1:] - q[..., 1:, :1] * (q[..., :1, 1:] * phase.conj() / (1 + size))
        padded = Parts(*(pad(part, (0, 1, 0, 1)) for part in split(rest)))
        return padded, split(determinant * phase), count + 1

    # A compiled loop holds only real tensors.
    one = torch.ones_like(unitary.real[..., :1, :1])
    start = split(unitary), Parts(one, torch.zeros_like(one)), one.new_zeros(())
    _, determinant, _ = while_loop(lambda state: state[2] < unitary.shape[-1], reflect, start)
    return torch.atan2(determinant.im, determinant.re)
