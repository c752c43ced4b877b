"""Embedded manifolds in JAX: just what trust regions needs."""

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


def _symmetric_part(a: Array) -> Array:
    return (a + a.T) / 2
