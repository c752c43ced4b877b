"""The Gauss-Newton step of residuals that each depend on a few blocks of x.

The driver analyses the residuals of each solve, which gives a `SparseSystem`, and makes that the
one in use. `sparse_step` then gives it the Jacobian from inside the solver's program.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..compiler import NormalEquations, NotSparse, PythonCode, RecordedFunction, dependence
from ..helpers import control
from ..helpers.trees import Tree, leaves, unflatten
from ..manifolds import Manifold
from ..manifolds.blocks import Blocks
from .live import LiveOracle
from .problem import Iterate, Problem

SPARSE_SOLVER = "the sparse solver"

# The least share of the diagonal that outweighs the roundoff along a null space of J.
_SHIFT = {torch.float64: 64 * 2.0**-52, torch.float32: 1e-10}
_DOUBTFUL_PIVOT, _GAUGE_PASSES, _MAX_FACTORISATIONS = 1e-5, 3, 10
_MINOR_GAIN = 1e-4  # as a share of the cost

Reals = NDArray[numpy.float64]


class Unsuitable(Exception):
    """A step has shown that the factorisation is not that of JᵀJ. The message is a clause."""


class SparseSystem:
    def __init__(self, M: Manifold, live: LiveOracle, x: Tree) -> None:
        """Raises `NotSparse`."""
        if (blocks := Blocks.of(M, x)) is None:
            raise NotSparse(f"{M} is not made of vectors, rotations or other small blocks")

        def residuals(parts: list[Tensor]) -> Tensor:
            return live.vector_function.value(unflatten(x, parts))

        pattern = dependence(residuals, leaves(x), [each.numpy() for each in blocks.numbers()])
        if not pattern.any():
            raise NotSparse("they do not depend on x")
        self.equations = NormalEquations(pattern, blocks.sizes.numpy())
        self._latest: Tensor | None = None  # the point, if `_step` is its step
        self._step: list[Tensor] = []
        self._shift, self._is_damped = 0.0, False  # of the last factorisation

    def begin(self, *point: Tensor) -> list[Tensor]:
        """The colours, and how many products are needed. After a rejected step none are."""
        x = torch.cat([part.reshape(-1) for part in point])
        if self._latest is None or not torch.equal(self._latest, x):
            self._latest, self._step = x, []
        count = 0 if self._step else len(self.equations.products)
        return [torch.from_numpy(self.equations.colours), torch.tensor(count)]

    def store(self, colour: Tensor, product: Tensor) -> list[Tensor]:
        torch.from_numpy(self.equations.products[int(colour)]).copy_(product)
        return [colour + 1]

    def solve(self, _stored: Tensor, gradient: Tensor, cost: Tensor) -> list[Tensor]:
        """The undamped step, and the diagonal of JᵀJ."""
        if not self._step:
            noise = 32 * torch.finfo(cost.dtype).eps * cost.item()
            self._shift, self._is_damped = _SHIFT[cost.dtype], False
            found = self._undamped(gradient.double().numpy(), noise), self.equations.diagonal
            self._step = [torch.from_numpy(each).to(gradient.dtype) for each in found]
        assert self._latest is not None
        size = self._latest.abs().max().clamp(min=1)
        if self._step[0].abs().max() * torch.finfo(cost.dtype).eps ** 2 > size:
            raise Unsuitable("they all but ignore some of x, which a step would throw far off")
        return self._step

    def _undamped(self, gradient: Reals, noise: float) -> Reals:
        equations = self.equations
        while not (least := equations.factorise(self._shift)):
            self._shift *= 16
            if self._shift > 1 or not numpy.isfinite(equations.diagonal).all():
                return numpy.full_like(gradient, numpy.nan)
        step = shorter = equations.solve(-gradient)
        # Each pass multiplies the part with eigenvalue λ by λ/(λ + shift). A direction that is
        # merely weak lowers the cost, and so the step that has it is kept.
        for _ in range(_GAUGE_PASSES * (least < _DOUBTFUL_PIVOT)):
            shorter = shorter - equations.solve(self._shift * equations.diagonal * shorter)
        before, after = (-(gradient * each).sum() / 2 for each in (step, shorter))
        return shorter if before - after <= noise + before / 1000 else step

    def damp(self, gradient: Tensor, squares: Tensor, radius: Tensor) -> list[Tensor]:
        """The δ with (JᵀJ + λD²)δ = -g, for a λ that keeps ‖Dδ‖ near `radius`."""
        g, weights, wanted = gradient.double().numpy(), squares.double().numpy(), radius.item()
        equations, step, damping = self.equations, self._step[0].double().numpy(), 0.0
        with numpy.errstate(all="ignore"):
            if self._is_damped:  # by a step from this point that was rejected
                equations.factorise(self._shift)
            for _ in range(_MAX_FACTORISATIONS):
                length = numpy.sqrt((step * (pulled := weights * step)).sum())
                if not length > 1.1 * wanted:
                    break
                # Newton's method on 1/‖Dδ‖, which is concave in λ, so it never overshoots.
                damping += (
                    (length / wanted - 1) * length**2 / (pulled * equations.solve(pulled)).sum()
                )
                self._is_damped = True
                if not equations.factorise(self._shift, damping * weights):
                    step = numpy.full_like(g, numpy.nan)
                    break
                step = equations.solve(-g)
        return [torch.from_numpy(step).to(gradient.dtype)]


_in_use: ContextVar[SparseSystem] = ContextVar("sparse system")


@contextlib.contextmanager
def using(system: SparseSystem) -> Iterator[None]:
    token = _in_use.set(system)
    try:
        yield
    finally:
        _in_use.reset(token)


def _begin(*arguments: Tensor) -> list[Tensor]:
    return _in_use.get().begin(*arguments)


def _store(*arguments: Tensor) -> list[Tensor]:
    return _in_use.get().store(*arguments)


def _solve(*arguments: Tensor) -> list[Tensor]:
    return _in_use.get().solve(*arguments)


def _damp(*arguments: Tensor) -> list[Tensor]:
    return _in_use.get().damp(*arguments)


def _confirm(predicted: Tensor, found: Tensor, cost: Tensor) -> list[Tensor]:
    """Both are ‖Jδ‖², for the undamped step: by the factorisation, and by the residuals."""
    is_roundoff = predicted.abs() <= 1000 * torch.finfo(cost.dtype).eps * cost
    # On a very long chain the last steps fall short, but conjugate gradients would do far worse.
    is_minor = predicted * (predicted / found).clamp(min=1) <= _MINOR_GAIN * cost
    if not (is_roundoff or is_minor or predicted / 2 <= found <= 2 * predicted):
        raise Unsuitable("JᵀJ is too ill-conditioned for it, or their pattern has changed")
    return [predicted / 2]


def _called(function: Callable[..., list[Tensor]], like: list[Tensor], *arguments: Tensor) -> Tree:
    if control.recording.get():
        return RecordedFunction(PythonCode(function, SPARSE_SOLVER), like)(*arguments)
    return function(*arguments)


class SparseStep(NamedTuple):
    step: Tree  # the undamped one
    decrease: Tensor
    squares: Tree  # of the norms of the Jacobian's columns, as `squared_component_norms` has them
    products: Tensor
    damped: Callable[[Tree, Tensor], Tree]  # the step within a radius, in the norm of these scales


def sparse_step(problem: Problem, at: Iterate, like: Tree) -> SparseStep:
    """`like` has the shapes of `squares`."""
    x, blocks = at.point, Blocks.of(problem.manifold, at.point)
    assert blocks is not None
    gradient = blocks.coordinates(bases := blocks.bases(x), at.gradient)
    none = torch.zeros_like(at.cost, dtype=torch.int64)
    colours, count = _called(_begin, [gradient.long(), none], *leaves(x))

    def store(colour: Tensor) -> Tensor:
        direction = blocks.vector(bases, (colours == colour).to(gradient.dtype), at.gradient)
        stored: Tensor = _called(_store, [colour], colour, problem.push(x, direction))[0]
        return stored

    stored = control.while_loop(lambda colour: colour < count, store, none)
    step, squares = _called(_solve, [gradient, gradient], stored, gradient, at.cost)

    def damped(scales: Tree, radius: Tensor) -> Tree:
        weights = blocks.repeated(scales).square()
        return blocks.vector(
            bases, _called(_damp, [step], gradient, weights, radius)[0], at.gradient
        )

    full = blocks.vector(bases, step, at.gradient)
    squared = -(gradient * step).sum(), problem.push(x, full).square().sum()
    (decrease,) = _called(_confirm, [at.cost], *squared, at.cost)
    return SparseStep(full, decrease, blocks.means(squares, like), count, damped)
