"""One step of all parameters, as one compiled program.

optimizer.py passes `Stack`s of parameters that are alike, and gets their new values and moments.
The arithmetic is that of the stochastic solvers, and is written in the `Rule` of each optimizer.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..compiler import CompiledFunction, NotCompiled
from ..helpers.diagnostics import Diagnostic
from ..helpers.trees import Tree, leaves, map_leaves, unflatten
from ..manifolds import Manifold
from ..manifolds.foreign import wrapped_part
from ..manifolds.layout import Layout
from ..manifolds.manifold import spread_over
from ..manifolds.real_view import joined, split
from ..method.settings import pack, structure, unpack
from ..staging.cache import updates

Moments = dict[str, Tensor]

_EAGERLY = "the optimizer's step runs eagerly"


class Rule(Protocol):
    """The options of a parameter group, as a tuple of settings."""

    @property
    def moments(self) -> tuple[str, ...]:
        """Those that it keeps, by torch's names."""

    def step(
        self, M: Manifold, x: Tensor, euclidean: Tensor, moments: Moments, steps: Tensor
    ) -> tuple[Tensor, Moments]:
        """The next point and moments. `steps` counts this one, and broadcasts against `x`."""


VECTORS = "exp_avg", "momentum_buffer"
"""These moments are tangent vectors. They are kept in the shape of the weight, as in torch."""

PRECISE = "float32_copy"
"""Among the moments of a constrained weight of half precision: its value before rounding."""


class Stack(NamedTuple):
    """Parameters of one group, shape, dtype and manifold, along a new first axis."""

    layout: Layout
    rule: Any
    weights: Tensor
    gradients: Tensor
    moments: Moments
    steps: list[int]


def gradient_at(M: Manifold, x: Tensor, euclidean: Tensor, maximize: bool) -> Tensor:
    gradient: Tensor = M.euclidean_to_riemannian_gradient(x, -euclidean if maximize else euclidean)
    return gradient


def _stepped(layout: Layout, rule: Rule, stack: Tree, steps: Tensor) -> Tree:
    weights, gradients, old = joined(stack)
    moments, dtype = dict(old), torch.promote_types(weights.dtype, torch.float32)
    x = weights.to(dtype)
    if (precise := moments.pop(PRECISE, None)) is not None:
        # Where the two differ by more than rounding, the weight has been written to since.
        x = torch.where(precise.to(weights.dtype) == weights, precise, x)
    x, gradient = layout.point(x), layout.point(gradients.to(dtype))
    moments = {name: layout.point(m) if name in VECTORS else m for name, m in moments.items()}
    x, moments = rule.step(layout.manifold, x, gradient, moments, spread_over(steps, x))
    moments = {name: layout.weight(m) if name in VECTORS else m for name, m in moments.items()}
    if precise is not None:
        moments[PRECISE] = layout.weight(x)
    return split([layout.weight(x), *(moments[name] for name in old)])


class Update(NamedTuple):
    results: Callable[..., contextlib.AbstractContextManager[Tree]]
    backend: str
    diagnostics: Sequence[Diagnostic]


@contextlib.contextmanager
def updated(stacks: Sequence[Stack], backend: str) -> Iterator[tuple[Tree, Update]]:
    """For each stack a list of its new weights and moments, good inside the block. And what ran."""
    layouts, rules = [stack.layout for stack in stacks], tuple(stack.rule for stack in stacks)
    like = stacks[0].weights
    # In float64, since 1 − β would lose half the digits of float32.
    numbers = (rules, [float(count) for stack in stacks for count in stack.steps])
    settings = pack(numbers, torch.empty(0, dtype=torch.float64)).to(like.device, non_blocking=True)
    trees = split([[stack.weights, stack.gradients, stack.moments] for stack in stacks])
    inputs = [settings, *(leaf.contiguous() for leaf in leaves(trees))]
    sizes, outline = [len(stack.steps) for stack in stacks], map_leaves(lambda _: None, trees)

    def function(settings: Tensor, *tensors: Tensor) -> Tree:
        own = unpack(rules, settings[: -sum(sizes)], settings)
        steps = settings[-sum(sizes) :].split(sizes)
        return list(map(_stepped, layouts, own, unflatten(outline, tensors), steps))

    keys = tuple(layout.key for layout in layouts)
    # A state that was loaded, or made before a call of `to`, may be of any shape and dtype.
    kinds = *(tuple(s.moments) for s in stacks), *((x.shape, x.dtype, x.device) for x in inputs)
    key: Hashable = keys, kinds, structure(rules), like.device, backend
    if None in keys or any(wrapped_part(layout.manifold) for layout in layouts):
        chosen = _uncached(function, layouts, backend)
    elif (known := updates.get(key)) is not None:
        chosen = known
    else:
        updates.put(key, chosen := _compiled(function, inputs, backend))
    with chosen.results(*inputs) as results:
        yield joined(results), chosen


def _eager(function: Callable[..., Tree], diagnostics: Sequence[Diagnostic]) -> Update:
    return Update(lambda *inputs: contextlib.nullcontext(function(*inputs)), "eager", diagnostics)


def _uncached(function: Callable[..., Tree], layouts: Sequence[Layout], backend: str) -> Update:
    M = next(x.manifold for x in layouts if x.key is None or wrapped_part(x.manifold))
    cause = f"{M} may change between steps, or computes in NumPy, so its update cannot be compiled."
    remedy = "Write it in torch and give it a geometry_key, or pass backend='eager'."
    why = Diagnostic("manifold_in_python", cause, remedy, _EAGERLY)
    return _eager(function, [why] * (backend != "eager"))


def _compiled(function: Callable[..., Tree], inputs: list[Tensor], backend: str) -> Update:
    if backend == "eager":
        return _eager(function, ())
    try:
        with torch.inference_mode(False):
            compiled = CompiledFunction(function, inputs, backend=backend, inline=True)
    except NotCompiled as error:
        why = dataclasses.replace(error.diagnostic, code="manifold_in_python", consequence=_EAGERLY)
        why = dataclasses.replace(why, subject="A method of a parameter's manifold")
        return _eager(function, [why])
    executable = compiled.executable(inputs)
    return Update(compiled.results, executable.name, executable.diagnostics)
