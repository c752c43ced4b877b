"""`HessianOperator`: the Riemannian Hessian at one point, as the host uses it.

It stages method/lanczos.py on a user's functions, as a solver's call would be staged, and then runs
stretches of it. spectrum.py and eigenpairs.py get their products and their Lanczos steps from it.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..driver.options import Options, Request
from ..driver.solve import explaining_errors, prepare, with_retries
from ..helpers.precision import PRECISION
from ..helpers.trees import Tree, add_scaled, leaves, map_leaves, scale, to_numpy
from ..manifolds import Manifold
from ..manifolds.real_view import joined, real_view
from ..method.curvature import random_direction
from ..method.lanczos import MAX_STEPS, Lanczos, Recurrence, State, Steps, Stretch
from ..method.settings import Fixed
from ..problem.functions import Functions

_RESIDUAL = {torch.float64: 1e-12, torch.float32: 1e-6}  # relative to the Hessian's size
_DRAWS = 2**40  # counters for each random direction


class HessianOperator:
    """The Hessian times `gain`, a power of two which makes its size about 1."""

    def __init__(
        self,
        M: Manifold,
        functions: Functions,
        x: Tree,
        args: Sequence[Any],
        *,
        rows: int,
        backend: str,
        takes_numpy: bool,
        stack: contextlib.ExitStack,
    ) -> None:
        """It can be used until `stack` is closed. `rows` is how many eigenvectors it can sum."""
        self.manifold, self.point, self.like = real_view(M), x, leaves(x)[0]
        self.rows, self._draws, self._zero = rows, 0, self.manifold.zero_vector(x)
        none = self.like.new_zeros((), dtype=torch.int64)
        self.no_vectors = map_leaves(lambda leaf: leaf.new_zeros(rows, *leaf.shape), self._zero)
        weights = self.like.new_zeros(MAX_STEPS, rows)
        start, one = self.starting_at(self._zero), self.like.new_ones(())
        self._given = Stretch(start, none, one, self.no_vectors, none, weights)

        options = Options(args=args, max_iterations=0, backend=backend)
        request = Request("hessian_spectrum", M, functions, Lanczos(Fixed(rows)), options)
        x0 = to_numpy(joined(x)) if takes_numpy else joined(x)
        call = prepare(request._replace(given=self._given), x0)
        stack.enter_context(explaining_errors(call))
        self._plan = with_retries(call, None, lambda plan: plan, may_skip=True)
        # One run serves all stretches, so that what depends only on the data is computed once.
        self._program = call.begin(self._plan, stack)
        self._program.advance(0)
        self._first = self._program.snapshot().state

        first = self._run(start=self.starting_at(self.random_direction()), steps=1)
        self.gain = _gain(first)
        self._given = self._given._replace(gain=self.gain * one)
        self._roundoff = 4 * torch.finfo(one.dtype).eps * self.gain * first.cancelled.item()
        self._asymmetry = self._measured_asymmetry()

    def tolerance(self, size: float) -> float:
        """The residual to aim for, if no eigenvalue is much larger than `size`."""
        reachable = _RESIDUAL[self.like.dtype] * (size or 1)
        return max(reachable, self._roundoff, 2 * self._asymmetry)

    def is_accurate(self, residual: float, size: float) -> bool:
        """Whether half of the digits hold, or as many as differences of the gradient can give."""
        error = torch.finfo(self.like.dtype).eps ** 0.5
        if not self._plan.hessian.is_exact:
            error = 100 * PRECISION[self.like.dtype].difference_probe
        return max(residual, self._asymmetry) <= error * size + 100 * self._roundoff

    def _measured_asymmetry(self) -> float:
        """About ‖(H − Hᵀ)v‖, which shows the error of the products. No residual gets below it."""
        M, x = self.manifold, self.point
        vectors = [self.random_direction() for _ in range(3)]
        pairs = itertools.combinations([(v, self.times(v)) for v in vectors], 2)
        gaps = [M.inner_product(x, u, hv) - M.inner_product(x, v, hu) for (u, hu), (v, hv) in pairs]
        return math.sqrt(M.dim) * torch.stack(gaps).abs().mean().item()

    def random_direction(self) -> Tree:
        """The next of a fixed sequence of unit vectors, which leaves torch's generators alone."""
        self._draws += 1
        counter = self._given.steps + self._draws * _DRAWS
        return random_direction(self.manifold, self.point, counter)

    def starting_at(self, vector: Tree) -> Recurrence:
        return Recurrence(vector, self._zero, self.like.new_zeros(()))

    def stretch(
        self, start: Recurrence, steps: int, known: Tree, deflated: int, weights: Tensor | None
    ) -> Steps:
        """Take up to `MAX_STEPS` Lanczos steps. The arguments are the fields of a `Stretch`."""
        sums = {} if weights is None else {"weights": pad(weights, (0, 0, 0, MAX_STEPS - steps))}
        found = self._run(start=start, steps=steps, known=known, deflated=deflated, **sums).steps
        _require_finite(found.alphas.sum().item(), found.betas.sum().item())
        return found

    def rayleigh(self, unit: Tree) -> tuple[float, float]:
        """The quotient θ = ⟨v, Hv⟩ of a unit vector, and the residual ‖Hv − θv‖."""
        found = self.stretch(self.starting_at(unit), 1, self.no_vectors, 0, None)
        return found.alphas[0].item(), found.betas[0].item()

    def times(self, unit: Tree) -> Tree:
        found = self.stretch(self.starting_at(unit), 1, self.no_vectors, 0, None)
        return add_scaled(scale(found.alphas[0], unit), found.end.beta, found.end.vector)

    def _run(self, **changes: Any) -> State:
        def as_input(like: Tensor, value: Any) -> Tensor:
            return torch.as_tensor(value, dtype=like.dtype, device=like.device).contiguous()

        stretch = map_leaves(as_input, self._given, self._given._replace(**changes))
        # The outer loop's tests are of the point, which stays put. So the host asks for each step.
        running = torch.zeros_like(self._first.outcome)
        state: State = self._first.state._replace(stretch=stretch)
        self._program.load(self._first._replace(state=state, outcome=running), running == 0)
        self._program.advance(1)
        state = self._program.snapshot().state.state
        return state


def _gain(first: State) -> float:
    """A power of two, from one step with no gain, in which β may have overflowed or vanished."""
    alpha, beta = first.steps.alphas[0].item(), first.steps.betas[0].item()
    _require_finite(first.iterate.cost.item(), alpha)
    if not (size := max(abs(alpha), beta if beta < math.inf else 0)):
        return 1
    return math.ldexp(1, -math.frexp(max(size, torch.finfo(first.cancelled.dtype).tiny))[1])


def _require_finite(*numbers: float) -> None:
    if not all(map(math.isfinite, numbers)):
        raise ValueError(
            "The cost or its derivatives are NaN or infinite at x, so it has no Hessian there. "
            "Look for such entries in the data, and for a log, a norm or a division at 0."
        )
