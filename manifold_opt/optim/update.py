"""One step of all parameters, as one compiled program.

optimizer.py passes `Stack`s of alike parameters, whose weights and moments are overwritten.
The arithmetic is that of the stochastic solvers, and is written in the `Rule` of each optimizer.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..compiler import CompiledFunction, NotCompiled, Window, copy_each, memory_order, overwrite
from ..helpers.diagnostics import Diagnostic
from ..manifolds import Euclidean, Manifold
from ..manifolds.foreign import wrapped_part
from ..manifolds.layout import Layout, flat_layout
from ..manifolds.manifold import spread_over
from ..method.settings import pack, structure, unpack
from ..staging.cache import updates

Moments = dict[str, Tensor]

_EAGERLY = "the optimizer's step runs eagerly"
_DOUBLE = torch.empty(0, dtype=torch.float64, device="cpu")
_IN_C = torch.float32, torch.float64
_WORTH_ITS_OWN_LOOP = 2**11  # flat entries, which stacking would only copy to and fro
_kind_of = operator.attrgetter("dtype", "shape", "device")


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
    """Parameters of one group, shape, dtype and manifold, which share their kernels."""

    layout: Layout
    rule: Any
    names: tuple[str, ...]  # of the moments
    gradients: list[Tensor]
    columns: list[Sequence[Tensor]]  # the weights, and then each moment, of all the parameters
    steps: list[int]


def gradient_at(M: Manifold, x: Tensor, euclidean: Tensor, maximize: bool) -> Tensor:
    gradient: Tensor = M.euclidean_to_riemannian_gradient(x, -euclidean if maximize else euclidean)
    return gradient


def _stepped(
    layout: Layout, rule: Rule, names: tuple[str, ...], stacks: list[Tensor], steps: Tensor
) -> list[Tensor]:
    """From the gradients, weights and moments to the new weights and moments."""
    if type(layout.manifold) is Euclidean:  # so that one loop runs along memory
        layout = flat_layout((layout.manifold.dim,))
        stacks = [stack.reshape(len(steps), -1) for stack in stacks]
    gradients, weights, *old = stacks
    moments = dict(zip(names, old, strict=True))
    x = weights.to(dtype := torch.promote_types(weights.dtype, torch.float32))
    if (precise := moments.pop(PRECISE, None)) is not None:
        # Where the two differ by more than rounding, the weight has been written to since.
        x = torch.where(precise.to(weights.dtype) == weights, precise, x)
    x, gradient = layout.point(x), layout.point(gradients.to(dtype))
    moments = {name: layout.point(m) if name in VECTORS else m for name, m in moments.items()}
    x, moments = rule.step(layout.manifold, x, gradient, moments, spread_over(steps, x))
    moments = {name: layout.weight(m) if name in VECTORS else m for name, m in moments.items()}
    moments[PRECISE] = weights = layout.weight(x)
    for name, before in zip(names, old, strict=True):
        if before.numel() != moments[name].numel():
            raise ValueError(
                f"The optimizer's state {name!r} does not fit its parameter on {layout.manifold}. "
                "Load a state that was saved for the same parameters and manifolds."
            )
    return [weights, *(moments[name] for name in names)]


class Update(NamedTuple):
    run: Callable[..., contextlib.AbstractContextManager[list[Tensor]]]
    backend: str
    diagnostics: Sequence[Diagnostic]


class _Form(NamedTuple):
    """How the tensors of a stack enter the program. Its tuples have the gradients first."""

    names: tuple[str, ...]
    length: int  # the number of parameters
    # A state that was loaded, or made before a call of `to`, may be of any dtype, shape and device.
    kinds: tuple[frozenset[tuple[torch.dtype, torch.Size, torch.device]], ...]
    # If each tensor enters as it lies in memory, and is written in place: its axes, slowest first.
    # Otherwise torch stacks the tensors, and copies the results back.
    orders: tuple[tuple[int, ...], ...] = ()

    @property
    def is_complex(self) -> list[bool]:
        return [any(dtype.is_complex for dtype, _, _ in kinds) for kinds in self.kinds]


def _form(stack: Stack) -> _Form:
    columns, like = (stack.gradients, *stack.columns), stack.gradients[0]
    kinds = tuple([frozenset(map(_kind_of, column)) for column in columns])
    orders = []
    # A subclass that wraps other tensors has no address.
    if like.is_cpu and like.dtype in _IN_C and like.data_ptr():
        for column, ((dtype, shape, device), *others) in zip(columns, kinds, strict=True):
            strides, *more = set(map(Tensor.stride, column))
            if dtype != like.dtype or device != like.device or others or more:
                break
            if (order := _order(shape, strides)) is not None:
                orders.append(order)
    return _Form(stack.names, len(stack.steps), kinds, tuple(orders) * (len(orders) == len(kinds)))


@functools.lru_cache(maxsize=1024)
def _order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """() if it is row-major, and None if it has gaps or overlaps."""
    order = memory_order(Window(tuple(shape), strides))
    return () if order == tuple(range(len(shape))) else order


def _inputs(stack: Stack, form: _Form, *, by_address: bool) -> list[Tensor]:
    columns, inputs = (stack.gradients, *stack.columns), list[Tensor]()
    for column, order in zip(columns, form.orders, strict=False):
        inputs += (
            [tensor.permute(order) for tensor in column] if order and not by_address else column
        )
    if form.orders:
        return inputs
    stacked = (_stacked(column).as_subclass(Tensor) for column in columns)
    return [part.contiguous() for tensor in stacked for part in _parts(tensor)]


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(tuple(tensors)) if len(tensors) > 1 else tensors[0][None]


def _parts(tensor: Tensor) -> list[Tensor]:
    return [tensor.real, tensor.imag] if tensor.is_complex() else [tensor]


def _whole(parts: Iterator[Tensor], is_complex: bool) -> Tensor:
    return torch.complex(next(parts), next(parts)) if is_complex else next(parts)


def _in_place(
    layout: Layout, rule: Rule, form: _Form, steps: Tensor, inputs: Iterator[Tensor]
) -> list[Tensor]:
    orders = [(0, *(1 + axis for axis in order)) if order else () for order in form.orders]
    is_flat = type(layout.manifold) is Euclidean
    if is_flat and len(set(orders)) == 1:
        orders = [()] * len(orders)  # since the order of flat entries does not matter
    columns = [[*itertools.islice(inputs, form.length)] for _ in orders]
    size = 1 if is_flat and layout.manifold.dim >= _WORTH_ITS_OWN_LOOP else form.length
    results: list[list[Tensor]] = [[] for _ in columns[1:]]
    for start in range(0, form.length, size):
        stacks = [_stacked(column[start : start + size]) for column in columns]
        stacks = [
            x.movedim(tuple(range(x.ndim)), order) if order else x
            for x, order in zip(stacks, orders, strict=True)
        ]
        new = _stepped(layout, rule, form.names, stacks, steps[start : start + size])
        for column, x, old, order in zip(results, new, stacks[1:], orders[1:], strict=True):
            column += (x.reshape(old.shape).permute(order) if order else x).to(old.dtype).unbind()
    return [*itertools.chain(*results)]


def _program(
    layouts: Sequence[Layout], rules: tuple[Rule, ...], forms: Sequence[_Form]
) -> Callable[..., list[Tensor]]:
    """It holds no parameter, since it is cached. The results that overwrite inputs come first."""
    counts = [form.length for form in forms]

    def function(settings: Tensor, *inputs: Tensor) -> list[Tensor]:
        own = unpack(rules, settings[: -sum(counts)], settings)
        all_steps, remaining = settings[-sum(counts) :].split(counts), iter(inputs)
        first, last = list[Tensor](), list[Tensor]()
        for layout, rule, form, steps in zip(layouts, own, forms, all_steps, strict=True):
            if form.orders:
                first += _in_place(layout, rule, form, steps, remaining)
                continue
            stacks = [_whole(remaining, is_complex) for is_complex in form.is_complex]
            last += (
                x for new in _stepped(layout, rule, form.names, stacks, steps) for x in _parts(new)
            )
        return first + last

    return function


def update(stacks: Sequence[Stack], backend: str, report: Callable[[Update], None]) -> None:
    """Takes the step. `report` learns what will run, and may raise before anything is written."""
    layouts, rules = [stack.layout for stack in stacks], tuple(stack.rule for stack in stacks)
    forms, device = tuple(map(_form, stacks)), stacks[0].gradients[0].device
    # In float64, since 1 − β would lose half the digits of float32.
    numbers = (rules, [float(count) for stack in stacks for count in stack.steps])
    settings = pack(numbers, _DOUBLE).to(device, non_blocking=True)
    keys = tuple(layout.key for layout in layouts)
    key: Hashable = keys, forms, structure(rules), backend
    is_cached = None not in keys and not any(wrapped_part(layout.manifold) for layout in layouts)
    chosen = updates.get(key) if is_cached else None

    inputs, overwrites = [settings], list[int]()
    for stack, form in zip(stacks, forms, strict=True):
        first_column = len(inputs) + form.length
        inputs += _inputs(stack, form, by_address=chosen is not None and chosen.backend == "native")
        overwrites += range(first_column, len(inputs)) if form.orders else ()
    if not is_cached:
        chosen = _uncached(_program(layouts, rules, forms), overwrites, layouts, backend)
    elif chosen is None:
        chosen = _compiled(_program(layouts, rules, forms), overwrites, inputs, backend)
        updates.put(key, chosen)
    report(chosen)
    with chosen.run(*inputs) as results:
        _copy_back(stacks, forms, iter(results))


def _copy_back(stacks: Sequence[Stack], forms: Sequence[_Form], results: Iterator[Tensor]) -> None:
    targets, values = list[Tensor](), list[Tensor]()
    for stack, form in zip(stacks, forms, strict=True):
        if not form.orders:
            for column, is_complex in zip(stack.columns, form.is_complex[1:], strict=True):
                targets += column
                values += _whole(results, is_complex).reshape(-1, *column[0].shape).unbind()
    copy_each(targets, values)


def _eager(
    function: Callable[..., list[Tensor]], overwrites: list[int], diagnostics: Sequence[Diagnostic]
) -> Update:
    def run(*inputs: Tensor) -> contextlib.AbstractContextManager[list[Tensor]]:
        return contextlib.nullcontext(overwrite([inputs[i] for i in overwrites], function(*inputs)))

    return Update(run, "eager", diagnostics)


def _uncached(
    function: Callable[..., list[Tensor]],
    overwrites: list[int],
    layouts: Sequence[Layout],
    backend: str,
) -> Update:
    M = next(x.manifold for x in layouts if x.key is None or wrapped_part(x.manifold))
    cause = f"{M} may change between steps, or computes in NumPy, so its update cannot be compiled."
    remedy = "Write it in torch and give it a geometry_key, or pass backend='eager'."
    why = Diagnostic("manifold_in_python", cause, remedy, _EAGERLY)
    return _eager(function, overwrites, [why] * (backend != "eager"))


def _compiled(
    function: Callable[..., list[Tensor]], overwrites: list[int], inputs: list[Tensor], backend: str
) -> Update:
    if backend == "eager":
        return _eager(function, overwrites, ())
    try:
        with torch.inference_mode(False):
            compiled = CompiledFunction(
                function, inputs, backend=backend, inline=True, overwrites=overwrites
            )
    except NotCompiled as error:
        why = dataclasses.replace(error.diagnostic, code="manifold_in_python", consequence=_EAGERLY)
        why = dataclasses.replace(why, subject="A method of a parameter's manifold")
        return _eager(function, overwrites, [why])
    executable = compiled.executable(inputs)
    return Update(compiled.update, executable.name, executable.diagnostics)
