"""Random numbers as a hash of a counter, since torch's would repeat on each trip of a graph."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...helpers.hashing import hashed, significant_bits, top_bits
from .builder import Builder
from .evaluate import call_arguments
from .passes import rewrite
from .program import ExternalCall, Node, Program, Value
from .term import Term


def _uniform(counters: Term, like: Value) -> Term:
    """Numbers in [0, 1), which stay below 1 in `like`'s dtype."""
    digits = significant_bits(like.dtype if like.dtype.is_floating_point else torch.float64)
    bits = top_bits(hashed(counters), digits)
    return (bits.to(torch.float64) * 2.0**-digits).reshape(*like.shape)


def _normal(u: Term, v: Term, *_: Any) -> Term:
    return (-2 * (-u).apply("log1p")).apply("sqrt") * (2 * math.pi * v).apply("cos")


def _integers(u: Term, v: Term, *bounds_and_size: Any) -> Term:
    low, high = (0, *bounds_and_size[:-1])[-2:]
    return low + (u * (high - low)).apply("floor")


def _dropout(u: Term, v: Term, x: Term, p: float, train: bool | None) -> list[Term]:
    p = 0 if train is False else p
    return [x * (u >= p) * (1 / (1 - p) if p < 1 else 0), u >= p]


# From two independent uniform arrays, and the op's own arguments.
_DRAWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["rand", "rand_like"], lambda u, *_: u),
    **dict.fromkeys(["randn", "randn_like"], _normal),
    "uniform_": lambda u, v, _, low=0.0, high=1.0: low + (high - low) * u,
    "normal_": lambda u, v, _, mean=0.0, std=1.0: mean + std * _normal(u, v),
    "bernoulli": lambda u, v, x, p=None: u < (x if p is None else p),
    "bernoulli_": lambda u, v, _, p=0.5: u < p,
    "randint": _integers,
    "native_dropout": _dropout,
}


def can_hash(node: Node) -> bool:
    return node.op == "call" and node.name in _DRAWS and not node.outputs[0].dtype.is_complex


def hash_draws(program: Program) -> None:
    """Each draw gets a counter, which starts at a number from the generator it would have used."""
    seeds: list[Node] = []

    def by_hash(builder: Builder, node: Node) -> list[Value] | None:
        if not (node.effect and can_hash(node)):
            return None
        like, generator = node.outputs[0], dict(node.attribute.kwargs).get("generator")
        seed = Value((), torch.int64, like.device)
        call = ExternalCall("seed", functools.partial(_seed, generator, like.device), ())
        seed.node = Node("call", [], [seed], call, effect=True)
        seeds.append(seed.node)
        (first,) = builder.add(Node("counter", [seed], [seed.like()], 2 * like.size, effect=True))
        counters = Term(builder, builder.emit("iota", [], seed.like((like.size,)), like.size))
        counters += Term(builder, first)
        args, _ = call_arguments(node.attribute, [Term(builder, value) for value in node.inputs])
        uniforms = _uniform(counters, like), _uniform(counters + like.size, like)
        drawn = _DRAWS[node.name](*uniforms, *args)
        pairs = zip(drawn if isinstance(drawn, list) else [drawn], node.outputs, strict=True)
        return [term.to(value.dtype).value for term, value in pairs]

    rewrite(program.body, by_hash)
    program.body.nodes[:0] = seeds


def _seed(generator: torch.Generator | None, device: torch.device) -> Tensor:
    source = generator.device if generator else device
    return torch.randint(2**62, (), generator=generator, device=source).to(device)
