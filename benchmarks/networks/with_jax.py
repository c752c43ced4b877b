"""The leapfrog network in JAX, with `lax.scan`, on the parameters and data of the torch one."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import torch
from jax import Array

from ..contestants import jax_setup  # noqa: F401
from . import leapfrog
from .leapfrog import DT

Parameters = dict[str, Array]
State = tuple[Array, Array]


def loss(p: Parameters, inputs: Array, targets: Array, checkpoint: bool) -> Array:
    # What does not depend on the state is computed before the loop, in one product.
    coupling = (p["W"] + p["W"].T) / (2 * p["beta"])
    drives = p["b"] + inputs @ p["W_in"]

    def step(state: State, drive: Array) -> tuple[State, Array]:
        phi, pi = state
        h = phi + DT * pi / 2
        t = jnp.tanh(p["beta"] * h)
        g = p["alpha"] * h + (1 - t**2) * (t @ coupling) + drive * (1 - jnp.tanh(h) ** 2)
        pi = pi - DT * g
        phi = h + DT * pi / 2
        return (phi, pi + p["epsilon"]), phi

    rest = jnp.zeros_like(drives[0])
    body = jax.checkpoint(step, prevent_cse=False) if checkpoint else step
    _, phi = jax.lax.scan(body, (rest, rest), drives)
    means = jnp.concatenate([inputs.mean(0), phi.mean(0)], axis=-1)
    logits = means @ p["readout.weight"].T + p["readout.bias"]
    return -(targets * jax.nn.log_softmax(logits)).sum(-1).mean()


def measure(steps: int, checkpoint: bool, repeats: int) -> dict[str, float]:
    network = leapfrog.build(scan=False, steps=steps)
    named = dict(network.module.named_parameters())
    p = {name: jnp.asarray(value.detach().numpy()) for name, value in named.items()}
    data = [jnp.asarray(part.numpy()) for part in leapfrog.examples(steps)[0]]

    def gradient(p: Parameters, *data: Array) -> tuple[Array, Parameters]:
        return jax.value_and_grad(loss)(p, *data, checkpoint)

    def product(p: Parameters, v: Parameters, *data: Array) -> Parameters:
        return jax.jvp(lambda p: gradient(p, *data)[1], (p,), (v,))[1]

    def linearize(p: Parameters, *data: Array) -> Any:
        return jax.linearize(lambda p: gradient(p, *data)[1], p)[1]

    figures = {}

    def timed(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        compiled = jax.jit(function).lower(*arguments).compile()
        figures[f"{name}_compile"] = time.perf_counter() - began
        answer, samples = jax.block_until_ready(compiled(*arguments)), []
        for _ in range(repeats):
            began = time.perf_counter()
            jax.block_until_ready(compiled(*arguments))
            samples.append(time.perf_counter() - began)
        figures[name] = median(samples)
        return answer

    value, slope = timed("gradient", gradient, p, *data)
    whole = timed("product", product, p, p, *data)
    # A solver takes many products at one point, so it can keep what they share.
    shared = timed("linearized", lambda linear, v: linear(v), jax.jit(linearize)(p, *data), p)

    # The times count only if this is the same network.
    parameters, expected = list(named.values()), network.loss()
    first = torch.autograd.grad(expected, parameters, create_graph=True)
    second = torch.autograd.grad(first, parameters, [part.detach() for part in parameters])
    numpy.testing.assert_allclose(value, expected.item(), rtol=1e-4)
    for got, wanted in ((slope, first), (whole, second), (shared, second)):
        for name, part in zip(named, wanted, strict=True):
            scale = max(other.abs().max().item() for other in wanted)
            numpy.testing.assert_allclose(got[name], part.detach(), atol=1e-3 * scale)
    return figures
