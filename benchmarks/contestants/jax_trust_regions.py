"""Riemannian trust regions in JAX (Absil, Baker, Gallivan 2007), to be jitted whole.

It has the same constants and floating-point safeguards as manifold_opt's solver.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .jax_geometry import Geometry

ACCEPTANCE = 0.1
KAPPA = 0.1  # With θ = 1, which makes the convergence quadratic.


class Outer(NamedTuple):
    x: Array
    cost: Array
    euclidean_gradient: Array
    gradient_norm: Array
    radius: Array
    iterations: Array
    hessian_products: Array


class Inner(NamedTuple):
    eta: Array
    model: Array
    residual: Array
    direction: Array
    r_r: Array
    # Inner products of eta (e) and the direction (d), followed by recurrence.
    e_e: Array
    e_d: Array
    d_d: Array
    steps: Array
    at_boundary: Array
    done: Array


def trust_regions(
    M: Geometry, cost: Callable[[Array], Array], x0: Array, tolerance: float, max_iterations: int
) -> Outer:
    def evaluate(x: Array) -> tuple[Array, Array, Array, Array]:
        value, gradient = jax.value_and_grad(cost)(x)
        dot, to_tangent = M.at(x)
        tangent = to_tangent(gradient)
        return x, value, gradient, jnp.sqrt(dot(tangent, tangent))

    def running(s: Outer) -> Array:
        return (s.gradient_norm > tolerance) & (s.iterations < max_iterations)

    def step(s: Outer) -> Outer:
        _, euclidean_hessian = jax.linearize(jax.grad(cost), s.x)
        curvature, (_, to_tangent) = M.curvature(s.x, s.euclidean_gradient), M.at(s.x)

        def hessian(v: Array) -> Array:
            return to_tangent(euclidean_hessian(v) - curvature(v))

        gradient = to_tangent(s.euclidean_gradient)
        inner = truncated_cg(M, s.x, gradient, hessian, s.radius, tolerance / 10)
        proposal = evaluate(M.retract(s.x, inner.eta))

        # The shift sends ρ to 1 once both decreases are lost in roundoff.
        shift = jnp.maximum(1, jnp.abs(s.cost)) * jnp.finfo(x0.dtype).eps * 1e3
        predicted = shift - inner.model
        rho = (s.cost - proposal[1] + shift) / predicted
        accept = (predicted >= 0) & (rho > ACCEPTANCE)  # False for NaN.
        grown = jnp.where(
            (rho > 0.75) & inner.at_boundary, jnp.minimum(2 * s.radius, M.max_radius), s.radius
        )
        radius = jnp.where(accept & (rho >= 0.25), grown, s.radius / 4)
        kept = [jnp.where(accept, new, old) for new, old in zip(proposal, s[:4], strict=True)]
        return Outer._make([*kept, radius, s.iterations + 1, s.hessian_products + inner.steps])

    zero = jnp.int32(0)
    first = Outer(*evaluate(x0), jnp.asarray(M.first_radius, x0.dtype), zero, zero)
    return lax.while_loop(running, step, first)


def truncated_cg(
    M: Geometry,
    x: Array,
    gradient: Array,
    hessian: Callable[[Array], Array],
    radius: Array,
    enough: float,
) -> Inner:
    dot, _ = M.at(x)
    g_g = dot(gradient, gradient)
    target = jnp.clip(g_g * g_g, enough**2, g_g * KAPPA**2)  # For the square of the residual.

    def step(s: Inner) -> Inner:
        H_d = hessian(s.direction)
        d_H_d = dot(s.direction, H_d)
        alpha = s.r_r / d_H_d
        e_e = s.e_e + 2 * alpha * s.e_d + alpha**2 * s.d_d
        at_boundary = (d_H_d <= 0) | (e_e >= radius**2)
        to_boundary = (jnp.sqrt(s.e_d**2 + s.d_d * (radius**2 - s.e_e)) - s.e_d) / s.d_d
        length = jnp.where(at_boundary, to_boundary, alpha)

        eta, residual = s.eta + length * s.direction, s.residual + length * H_d
        model = dot(eta, gradient + residual) / 2
        # Only roundoff can keep the model from falling, and then the last iterate is the best.
        improved = at_boundary | (model < s.model)

        r_r = dot(residual, residual)
        beta = r_r / s.r_r
        return Inner(
            eta=jnp.where(improved, eta, s.eta),
            model=jnp.where(improved, model, s.model),
            residual=residual,
            direction=M.project(x, beta * s.direction - residual),  # Roundoff leaves the tangents.
            r_r=r_r,
            e_e=e_e,
            e_d=beta * (s.e_d + alpha * s.d_d),
            d_d=r_r + beta**2 * s.d_d,
            steps=s.steps + 1,
            at_boundary=at_boundary,
            done=at_boundary | ~improved | (r_r <= target) | (s.steps + 1 >= M.dim),
        )

    origin, zero, no = jnp.zeros_like(x), jnp.zeros_like(g_g), jnp.bool_(False)
    first = Inner(origin, zero, gradient, -gradient, g_g, zero, zero, g_g, jnp.int32(0), no, no)
    return lax.while_loop(lambda s: ~s.done, step, first)
