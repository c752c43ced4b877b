"""How fast a function of the step t parts from its Taylor polynomial (Boumal, §4.8 and §6.8).

derivatives.py samples a function here, and gets the `Remainder` of a polynomial, and from that the
`CheckResult` that the user sees.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..helpers.extras import new_axes

_PER_DOUBLING = 2  # steps
_CLEAR_OF_ROUNDOFF = 6  # times its estimate
_LEAP = 24  # in one doubling of the step, which is more than t⁴ grows
_SHORT = 1e-6  # a step that is too short for curvature, yet changes a cost that is float32 inside


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckResult:
    """The verdict of a Taylor test. It is true if the test passed."""

    passed: bool
    """Whether every test held, of which the slope is only one."""
    slope: float
    """Of log error against log step: infinite if all errors are roundoff, NaN if there are none."""
    expected_slope: int
    """What a right derivative gives. A higher slope passes too."""
    message: str
    """What was found and, unless the test passed, what to try."""
    steps: Tensor = field(repr=False)
    """The lengths t that were tried, from the shortest up."""
    errors: Tensor = field(repr=False)
    """The error of the Taylor model at each step t: the larger of those at t and at −t."""
    fitted: slice = field(repr=False)
    """The steps that `slope` is fitted to."""

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return f"{'Passed' if self.passed else 'Failed'}. {self.message}"

    def plot(self, ax: Any = None) -> Any:
        """Draw the errors against the steps, on matplotlib's axes `ax` or new ones. Gives those."""
        ax = ax or new_axes()
        steps, errors = self.steps.numpy(), self.errors.numpy()
        ax.set(xscale="log", yscale="log", xlabel="step", ylabel="error of the Taylor model")
        ax.set_title("Passed" if self.passed else "Failed")
        ax.plot(steps[errors > 0], errors[errors > 0], ".-", color="0.6", label="error")
        if len(fitted := steps[self.fitted]):
            ax.plot(fitted, errors[self.fitted], "o", label=f"fitted: slope {self.slope:.2f}")
            limits = ax.get_ylim()  # the straight line would stretch them by many decades
            line = errors[self.fitted][0] * (steps / fitted[0]) ** self.expected_slope
            ax.plot(steps, line, "k--", linewidth=1, label=f"expected: slope {self.expected_slope}")
            ax.set_ylim(limits)
        ax.legend()
        return ax


class Remainder(NamedTuple):
    """The error of a polynomial of degree k, which falls as t^(k+1) or faster if it is right."""

    degree: int
    steps: Tensor
    errors: Tensor
    fitted: slice
    slope: float  # infinite if the errors are roundoff, up to any kink
    discrepancy: float  # in the k-th derivative; 0 if none shows

    @property
    def is_right(self) -> bool:
        return self.slope > self.degree + 0.5 and not self.discrepancy


class Samples:
    """A function's values at ±t, for t from roundoff to the size of the point or 1.

    `function` gives float64 vectors, computed with precision `eps` from a point whose largest
    entry is `size`. `magnitude` is that of the terms which may cancel in them.
    """

    def __init__(
        self, function: Callable[[float], Tensor], eps: float, size: float, magnitude: float
    ) -> None:
        size = max(size, 1e-12) if size else 1.0
        longest = max(size, 1.0)
        count = math.ceil(_PER_DOUBLING * math.log2(longest / (eps * size)))
        steps = [longest * 2 ** (-i / _PER_DOUBLING) for i in range(count, -1, -1)]
        centre, changes = function(0.0), []
        for step in steps:
            try:
                pair = torch.stack([function(step), function(-step)]) - centre
            except Exception:  # the edge of the function's domain
                break
            if not pair.isfinite().all():
                break
            changes.append(pair)
        self.is_usable = len(changes) > 8 * _PER_DOUBLING
        """Whether the function is defined far enough on both sides."""
        self.steps = torch.tensor(steps[: len(changes)], dtype=torch.float64, device="cpu")
        both = torch.stack(changes) if changes else centre.new_zeros(0, 2, len(centre))
        ahead, behind = both.unbind(1)
        self._odd, self._even = (ahead - behind) / 2, (ahead + behind) / 2
        self.changes = _norms(self._odd) + _norms(self._even)
        # The last term is what rounding the point does, which matters where the centre is a zero.
        rounding = magnitude + centre.norm() + self.changes * (1 + size / self.steps)
        self.roundoff = (eps * rounding).clamp(min=self._measured_noise(size))

    def _measured_noise(self, size: float) -> float:
        """What is left, over short steps, once any parabola is taken out."""
        if not self.is_usable or not self.changes.any():
            return 0.0
        # A function that cancels digits is constant up to some step, and then jumps by its noise.
        first_change = self.steps[self.changes > 0][0].item()
        limit = min(max(16 * first_change, _SHORT * min(size, 1)), 1e-2 * max(size, 1))
        n = _PER_DOUBLING
        odd = _norms(self._odd[n:] - 2 * self._odd[:-n]) / 2
        even = _norms(self._even[n:] - 4 * self._even[:-n]) / 3
        return torch.maximum(odd, even)[self.steps[n:] <= limit].max().item()

    def allow_rounded_constants(self, steepness: float) -> None:
        """Count as roundoff what a float32 constant in a derivative of this size would cause."""
        relative = torch.finfo(torch.float32).eps / _CLEAR_OF_ROUNDOFF
        self.roundoff = self.roundoff + relative * (self.changes + steepness * self.steps)

    @property
    def is_flat(self) -> bool:
        """Whether roundoff hides every change of the function."""
        return not (self.changes > 2 * _CLEAR_OF_ROUNDOFF * self.roundoff).any()

    def remainder(self, first: Tensor, second: Tensor | None = None) -> Remainder:
        """Compare with the polynomial that has these derivatives at 0."""
        t = self.steps[:, None]
        degree, odd, even = 1, self._odd - t * first, self._even
        if second is not None:
            degree, even = 2, even - t**2 / 2 * second
        # The larger error of the two sides: on one side alone, two terms can cancel.
        errors = _norms(odd) + _norms(even)
        fitted = self._first_stretch(errors, doublings=2)
        # Of the terms that could hide a wrong derivative, the largest has the other parity.
        # Without it, float32 still shows an error of 1%.
        own = (odd if degree == 1 else even) / t**degree
        stretch = own[self._first_stretch(_norms(odd if degree == 1 else even), doublings=1.5)]
        discrepancy = 0.0
        if len(stretch) > _PER_DOUBLING:
            mean = stretch.mean(0)
            if _norms(stretch - mean).max() < 0.25 * mean.norm():
                discrepancy = math.factorial(degree) * mean.norm().item()
        slope = _slope(self.steps[fitted], errors[fitted])
        return Remainder(degree, self.steps, errors, fitted, slope, discrepancy)

    def _first_stretch(self, errors: Tensor, doublings: float) -> slice:
        """The shortest steps whose errors are all clear of roundoff: longer ones are nonlinear."""
        threshold = _CLEAR_OF_ROUNDOFF * self.roundoff
        clear = (errors > threshold).tolist()
        length = round(doublings * _PER_DOUBLING) + 1
        for start in range(len(clear) - 1):
            if all(clear[start : start + length]):
                # A wrong derivative's error rises gently. One that leaps has met a kink.
                leaps = start and errors[start - 1 + _PER_DOUBLING] > _LEAP * threshold[start - 1]
                return slice(0, 0) if leaps else slice(start, start + length)
        return slice(0, 0)


def _norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=-1)


def _slope(steps: Tensor, errors: Tensor) -> float:
    if not len(steps):
        return math.inf
    x = steps.log() - steps.log().mean()
    return (x @ errors.log() / (x @ x)).item()


def verdict(
    remainder: Remainder, name: str, truth: str, derivative: Tensor, remedy: str
) -> CheckResult:
    slope, expected = remainder.slope, remainder.degree + 1
    found = f"slope is {slope:.2f}, where about {expected} or more is right"
    if remainder.is_right:
        found = "model is exact to roundoff near x" if slope == math.inf else found
        return result_of(remainder, f"{name} agrees with {truth}: the {found}.", passed=True)
    if remainder.discrepancy:
        claimed = derivative.item() if len(derivative) == 1 else derivative.norm().item()
        which = "derivative" if remainder.degree == 1 else "second derivative"
        detail = f"its {which} along v, {claimed:.6g}, is off by about {remainder.discrepancy:.2g}"
        # The other parity's term can keep the slope up, though the error is certain.
        detail = detail if slope > expected - 0.5 else f"the {found}; {detail}"
        return result_of(
            remainder, f"{name} disagrees with {truth}: {detail}. {remedy}", passed=False
        )
    message = f"{name} disagrees with {truth}, or there is a kink near x: the {found}."
    return result_of(remainder, f"{message} Try another x. {remedy}", passed=False)


def result_of(remainder: Remainder, message: str, *, passed: bool) -> CheckResult:
    return CheckResult(
        passed=passed,
        slope=remainder.slope,
        expected_slope=remainder.degree + 1,
        message=message,
        steps=remainder.steps,
        errors=remainder.errors,
        fitted=remainder.fitted,
    )


def untested(expected_slope: int, message: str) -> CheckResult:
    none = torch.zeros(0, dtype=torch.float64, device="cpu")
    remainder = Remainder(expected_slope - 1, none, none, slice(0, 0), math.nan, 0.0)
    return result_of(remainder, message, passed=False)
