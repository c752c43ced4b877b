"""Manifolds in JAX: just what trust regions needs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Geometry(NamedTuple):
    dim: int
    first_radius: float
    max_radius: float
    project: Callable[[Array, Array], Array]
    retract: Callable[[Array, Array], Array]
    # From x and the Euclidean gradient, the map of v whose projection is the Hessian's curvature
    # term. It is curried so that what depends on x alone is computed once per outer step.
    curvature: Callable[[Array, Array], Callable[[Array], Array | float]]
    # From x, the inner product there, and the map that takes a derivative to the tangent vector
    # that stands for it. None means those of a submanifold: the plain product, and `project`.
    metric: Callable[[Array], tuple[Callable[..., Array], Callable[[Array], Array]]] | None = None

    def at(self, x: Array) -> tuple[Callable[..., Array], Callable[[Array], Array]]:
        return self.metric(x) if self.metric else (_dot, lambda g: self.project(x, g))


def Euclidean(*shape: int) -> Geometry:
    dim = math.prod(shape)
    return Geometry(
        dim, math.sqrt(dim) / 8, math.inf, lambda x, v: v, jnp.add, lambda x, g: lambda v: 0.0
    )


def Oblique(m: int, n: int) -> Geometry:
    def project(x: Array, v: Array) -> Array:
        return v - x * (x * v).sum(0)

    def retract(x: Array, v: Array) -> Array:
        return (x + v) / jnp.linalg.norm(x + v, axis=0)

    def curvature(x: Array, gradient: Array) -> Callable[[Array], Array]:
        multipliers = (x * gradient).sum(0)
        return lambda v: v * multipliers

    diameter = math.pi * math.sqrt(n)
    return Geometry((m - 1) * n, diameter / 8, diameter, project, retract, curvature)


def Sphere(n: int) -> Geometry:
    return Oblique(n, 1)  # Its sums over the first axis serve a vector as well as a column.


def Stiefel(n: int, p: int) -> Geometry:
    def project(x: Array, v: Array) -> Array:
        return v - x @ _symmetric_part(x.T @ v)

    def retract(x: Array, v: Array) -> Array:
        q, r = jnp.linalg.qr(x + v)
        return q * jnp.sign(jnp.diagonal(r))

    def curvature(x: Array, gradient: Array) -> Callable[[Array], Array]:
        multipliers = _symmetric_part(x.T @ gradient)
        return lambda v: v @ multipliers

    dim = n * p - p * (p + 1) // 2
    return Geometry(dim, math.sqrt(p) / 8, math.sqrt(p), project, retract, curvature)


def Grassmann(n: int, p: int) -> Geometry:
    # Q spans the same subspace as the polar factor, and XᵀG is symmetric already.
    return Stiefel(n, p)._replace(dim=p * (n - p), project=lambda x, v: v - x @ (x.T @ v))


def SpecialOrthogonalGroup(n: int, k: int) -> Geometry:
    """Tangents are ambient vectors, and the k copies run along the last axis."""

    def multipliers_of(x: Array, v: Array) -> Array:
        inner = small_products(x.swapaxes(0, 1), v)
        return (inner + inner.swapaxes(0, 1)) / 2

    def project(x: Array, v: Array) -> Array:
        return v - small_products(x, multipliers_of(x, v))

    def retract(x: Array, v: Array) -> Array:
        columns: list[Array] = []  # Gram-Schmidt, which is much faster than k calls of LAPACK's QR.
        for column in (x + v).swapaxes(0, 1):
            for earlier in columns:
                column -= earlier * (earlier * column).sum(0)
            columns.append(column / jnp.linalg.norm(column, axis=0))
        return jnp.stack(columns, 1)

    def curvature(x: Array, gradient: Array) -> Callable[[Array], Array]:
        multipliers = multipliers_of(x, gradient)
        return lambda v: small_products(v, multipliers)

    diameter = math.pi * math.sqrt(n * k)
    return Geometry(k * n * (n - 1) // 2, diameter / 8, diameter, project, retract, curvature)


def SymmetricPositiveDefinite(n: int) -> Geometry:
    def metric(x: Array) -> tuple[Callable[..., Array], Callable[[Array], Array]]:
        inverse = jnp.linalg.inv(x)
        return lambda u, v: _dot(inverse @ u, v @ inverse), lambda g: _symmetric_part(x @ g @ x)

    def retract(x: Array, v: Array) -> Array:
        return _symmetric_part(x + v + v @ jnp.linalg.inv(x) @ v / 2)

    def curvature(x: Array, gradient: Array) -> Callable[[Array], Array]:
        inverse, gradient = jnp.linalg.inv(x), _symmetric_part(gradient)
        return lambda v: -inverse @ v @ gradient

    dim = n * (n + 1) // 2
    return Geometry(
        dim,
        math.sqrt(dim) / 8,
        math.inf,
        lambda x, v: _symmetric_part(v),
        retract,
        curvature,
        metric,
    )


def small_products(a: Array, b: Array) -> Array:
    """Of tiny matrices stacked along the last axis, in a form that XLA fuses and vectorises."""
    first, *rest = (a[:, k, None] * b[k] for k in range(len(b)))
    return sum(rest, first)


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum()


def _symmetric_part(a: Array) -> Array:
    return (a + a.T) / 2
