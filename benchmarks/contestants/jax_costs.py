"""The workloads in JAX, each in the fastest of the forms that were tried."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.experimental.sparse import BCSR

from ..workloads import Workload
from ..workloads.network import layers
from . import jax_setup  # noqa: F401


def rayleigh(x: Array, A: Array) -> Array:
    return -x @ A @ x


def brockett(X: Array, A: Array, N: Array) -> Array:
    return (X.T * (X.T @ A) * jnp.diagonal(N)[:, None]).sum()


def eigenspace(X: Array, A: Array) -> Array:
    return -(X * (A @ X)).sum() / 2


def swish_net_residuals(theta: Array, x: Array, y: Array, width: int) -> Array:
    # Samples run along the last axis, which XLA vectorises.
    (W1, b1), (W2, b2), (W3, b3), (W4, b4) = layers(theta, width)
    h = jax.nn.silu(W1 * x.T + b1[:, None])
    h = h + jax.nn.silu(W2 @ h + b2[:, None])
    h = h + jax.nn.silu(W3 @ h + b3[:, None])
    return W4 @ h + b4 - y.T


def swish_net(theta: Array, x: Array, y: Array, width: int) -> Array:
    return 0.5 * (swish_net_residuals(theta, x, y, width) ** 2).sum()


def maxcut(Y: Array, L: BCSR) -> Array:
    # JAX's fast sparse kernel has no transpose, so the gradient is written out from L's symmetry.
    # Autodiff through BCOO takes two to seven times as long.
    def forward(Y: Array) -> tuple[Array, Array]:
        product = (L @ Y.T).T
        return -(Y * product).sum() / 4, product

    cost = jax.custom_vjp(lambda Y: forward(Y)[0])
    cost.defvjp(forward, lambda product, seed: (-seed / 2 * product,))
    return cost(Y)


def thomson(X: Array) -> Array:
    # All pairs at once, with no gather. On the sphere ‖xᵢ − xⱼ‖² = 2 − 2⟨xᵢ, xⱼ⟩.
    is_pair = ~np.eye(X.shape[1], dtype=bool)
    return (is_pair * jax.lax.rsqrt(jnp.where(is_pair, 2 - 2 * X.T @ X, 1))).sum() / 2


def karcher(X: Array, whitening: Array) -> Array:
    # Both derivatives are written out, which saves a quarter of the time that autodiff takes.
    n = len(X)

    def spectrum(X: Array) -> tuple[Array, Array]:
        vectors, values = jax.lax.linalg.eigh(whitening @ X @ whitening.mT, symmetrize_input=False)
        return values, vectors.mT @ whitening

    def total(rows: Array, others: Array) -> Array:
        return rows.reshape(-1, n).T @ others.reshape(-1, n)

    def from_spectrum(values: Array, rows: Array) -> tuple[Array, Array]:
        logs = jnp.log(values)
        return (logs**2).sum() / 2, total(rows, (logs / values)[..., None] * rows)

    def differential(point: tuple[Array], direction: tuple[Array]) -> tuple[Any, Any]:
        # Daleckii and Krein's formula. For random data the eigenvalues' gaps are wide enough.
        (values, rows), identity = spectrum(*point), jnp.eye(n)
        logs, (value, gradient) = jnp.log(values), from_spectrum(values, rows)
        slopes, gaps = logs / values, values[..., None] - values[:, None] + identity
        quotients = (slopes[..., None] - slopes[:, None]) / gaps
        table = jnp.where(identity, ((1 - logs) / values**2)[..., None], quotients)
        change = (rows.reshape(-1, n) @ direction[0]).reshape(rows.shape) @ rows.mT
        changes = (gradient * direction[0]).sum(), total(rows, (table * change) @ rows)
        return (value, gradient), changes

    forward = jax.custom_jvp(lambda X: from_spectrum(*spectrum(X)))
    forward.defjvp(differential)
    cost = jax.custom_vjp(lambda X: forward(X)[0])
    cost.defvjp(forward, lambda gradient, seed: (seed * gradient,))
    return cost(X)


def rotations(R: Array, laplacian: Array) -> Array:
    rows = R.reshape(3, -1)

    # The gradient is written out from the matrix's symmetry, which saves a product.
    def forward(rows: Array) -> tuple[Array, Array]:
        product = rows @ laplacian
        return (rows * product).sum(), product

    cost = jax.custom_vjp(lambda rows: forward(rows)[0])
    cost.defvjp(forward, lambda product, seed: (2 * seed * product,))
    return cost(rows)


def _whitening(X: Array, matrices: Array) -> tuple[Array]:
    return (jnp.linalg.inv(jnp.linalg.cholesky(matrices)),)


def _connection_laplacian(R: Array, i: Array, j: Array, measured: Array) -> tuple[Array]:
    count = R.shape[-1]
    half = jnp.zeros((count, count, 3, 3)).at[i, j].add(-measured)
    half = half.transpose(2, 0, 3, 1).reshape(3 * count, 3 * count)
    degrees = jnp.bincount(jnp.concatenate([i, j]), length=count)
    return (half + half.T + jnp.diag(jnp.tile(degrees, 3)),)


# From a start and a workload's arguments to those of its cost here, once in each solve.
PREPARE: dict[str, Callable[..., tuple[Array, ...]]] = {
    "karcher": _whitening,
    "karcher-dist": _whitening,
    "rotations": _connection_laplacian,
}
COSTS: dict[str, Callable[..., Array]] = {
    "rayleigh": rayleigh,
    "brockett": brockett,
    "eigenspace": eigenspace,
    "swish-net": swish_net,
    "maxcut": maxcut,
    "thomson": thomson,
    "karcher": karcher,
    "karcher-dist": karcher,
    "rotations": rotations,
}


def port(w: Workload) -> tuple[Callable[..., Array], tuple[Any, ...], list[Array]]:
    """A workload's cost, its arguments and its starts."""
    cost = partial(COSTS[w.name], **w.constants)
    return cost, tuple(map(_to_jax, w.args)), list(map(_to_jax, w.starts))


def _to_jax(tensor: torch.Tensor) -> Any:
    # device_put, unlike jnp.asarray, compiles nothing.
    if tensor.layout != torch.sparse_csr:
        return jax.device_put(tensor.numpy())
    indices = (i.numpy().astype(np.int32) for i in (tensor.col_indices(), tensor.crow_indices()))
    parts = jax.device_put((tensor.values().numpy(), *indices))
    return BCSR(parts, shape=tuple(tensor.shape), indices_sorted=True, unique_indices=True)
