"""Random numbers as a hash of a counter: those of torch would repeat on each trip of a graph."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ir.evaluate import call_arguments
from ..ir.program import Node, Value

# SplitMix64 (Steele, Lea and Flood, 2014), with its constants as signed integers.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)


def _shifted(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & (2 ** (64 - count) - 1)  # torch's shift copies the sign


def _uniforms(counter: Tensor, like: Value) -> Tensor:
    """Two arrays of numbers in [0, 1), which stay below 1 in `like`'s dtype."""
    bits = (counter + torch.arange(2 * like.size, device=like.device)) * _GAMMA
    for count, multiplier in _ROUNDS:
        bits = (bits ^ _shifted(bits, count)) * multiplier
    real = like.dtype if like.dtype.is_floating_point else torch.float64
    digits = 1 - round(math.log2(torch.finfo(real).eps))
    return (_shifted(bits, 64 - digits).double() * 2.0**-digits).reshape(2, *like.shape)


def _normal(u: Tensor, *_: Any) -> Tensor:
    return (-2 * torch.log1p(-u[0])).sqrt() * torch.cos(2 * math.pi * u[1])


def _integers(u: Tensor, *bounds_and_size: Any) -> Tensor:
    low, high = (0, *bounds_and_size[:-1])[-2:]
    return low + (u[0] * (high - low)).floor()


def _dropout(u: Tensor, x: Tensor, p: float, train: bool | None) -> list[Tensor]:
    p = 0 if train is False else p
    return [x * (u[0] >= p) * (1 / (1 - p) if p < 1 else 0), u[0] >= p]


_DRAWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["rand", "rand_like"], lambda u, *_: u[0]),
    **dict.fromkeys(["randn", "randn_like"], _normal),
    "uniform_": lambda u, _, low=0.0, high=1.0: low + (high - low) * u[0],
    "normal_": lambda u, _, mean=0.0, std=1.0: mean + std * _normal(u),
    "bernoulli": lambda u, x, p=None: u[0] < (x if p is None else p),
    "bernoulli_": lambda u, _, p=0.5: u[0] < p,
    "randint": _integers,
    "native_dropout": _dropout,
}


def can_hash(node: Node) -> bool:
    return node.op == "call" and node.name in _DRAWS and not node.outputs[0].dtype.is_complex


def seed(node: Node) -> Tensor:
    """A first counter, from the generator that the node would have used."""
    generator = dict(node.attribute.kwargs).get("generator")
    return torch.randint(2**62, (), generator=generator, device=node.outputs[0].device)


def draw(node: Node, counter: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The next counter, and then the node's outputs."""
    args, _ = call_arguments(node.attribute, inputs)
    drawn = _DRAWS[node.name](_uniforms(counter, node.outputs[0]), *args)
    drawn = drawn if isinstance(drawn, list) else [drawn]
    outputs = [tensor.to(value.dtype) for tensor, value in zip(drawn, node.outputs, strict=True)]
    return [counter + 2 * node.outputs[0].size, *outputs]
