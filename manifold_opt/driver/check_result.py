"""What a check returns."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..helpers.extras import new_axes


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
