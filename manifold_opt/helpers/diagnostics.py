"""The record of a slow path or a doubt, and the warnings that tell the user of it.

The recorder, the back ends, staging and the driver all make `Diagnostic`s. A solve passes them to
its `SlowPathWarner`, and hands them to the user as `result.diagnostics`.
"""

import dataclasses
import warnings
from collections.abc import Container, Iterable, Sequence
from typing import Literal, TypeAlias

from .frames import Line, user_frame

Code: TypeAlias = Literal[
    # A function runs in Python.
    "reads_value",
    "dynamic_shape",
    "random_draw",
    "too_many_ops",
    "tensor_subclass",
    "unsupported_memory",
    "shared_tensor",
    "crosses_scan",
    "manifold_loop",
    "nested_solve",
    "numpy_function",
    "unfaithful_recording",
    "plain_backward",
    # Other slow paths.
    "gradient_by_differences",
    "hessian_by_differences",
    "scan_unrolled",
    "manifold_in_python",
    "batch_in_sequence",
    "recorded_anew",
    "varied_batches",
    "backend_unavailable",
    "cache_unusable",
    "needs_host",
    # Doubts.
    "wrong_gradient",
    "constant_cost",
    "cost_changed",
    "not_at_minimum",
    "dense_embedding",
    "nothing_to_resume",
    "sparse_solver_failed",
]
"""Users' programs compare these, so none is ever renamed. docs/troubleshooting.md lists them."""


class SlowPathWarning(UserWarning):
    """The solve goes on by a slower path. The message gives the cause and the remedy."""


class SlowPathError(RuntimeError):
    """Raised in place of a `SlowPathWarning` under `strict=True`."""


class RecompileWarning(UserWarning):
    """One cost has been compiled many times for one manifold. The message says what changes."""


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnostic:
    """A slow path that a solve has taken, or a doubt about its answer."""

    code: Code
    """A short name for its kind, which later releases keep."""
    reason: str  # whole sentences, or else what `subject` does: "reads a value that depends on x"
    remedy: str = ""
    consequence: str = ""  # the slower path, as a clause; a doubt has none
    line: str | None = None
    """The user's line that it comes from, as "file:number", if that is known."""
    subject: str = ""  # the function or the op that cannot be compiled
    site: int | None = None  # in place of `line` in a cached program, which many callers share

    @property
    def message(self) -> str:
        """The cause, and what to do about it."""
        cause = self.reason
        if self.subject and self.code == "needs_host":
            cause = f"{self.subject}{at(self.line)} {cause}."
        elif self.subject:
            cause = f"{self.subject} {cause}{at(self.line)}, so it cannot be compiled."
        return f"{cause} {self.remedy}".strip()

    @property
    def is_slow_path(self) -> bool:
        """Whether it is a slow path, and not a doubt."""
        return bool(self.consequence)

    def located(self, lines: Sequence[Line | None]) -> "Diagnostic":
        """A copy with the user's line for its `site`, looked up in one recording's `lines`."""
        if self.site is None:
            return self
        return dataclasses.replace(self, line=text_of(lines[self.site]), site=None)

    def __repr__(self) -> str:
        return f"Diagnostic(code={self.code!r}, message={self.message!r}, line={self.line!r})"

    def __str__(self) -> str:
        meanwhile = f" Meanwhile, {self.consequence}." if self.consequence else ""
        return f"{self.code}: {self.message}{meanwhile}"


class SlowPathWarner:
    """Warns of each slow path once. Under `strict` it raises an error in its place."""

    def __init__(self, *, strict: bool, expected: Container[str] = ()) -> None:
        """`expected` are the codes that need no warning."""
        self._strict, self._expected = strict, expected
        self._warned: set[Diagnostic] = set()

    def warn(self, diagnostics: Iterable[Diagnostic]) -> None:
        """Give one warning for all the new slow paths. Doubts are for `warn_of_doubt`."""
        new = [each for each in dict.fromkeys(diagnostics) if each.is_slow_path]
        if not self._strict:
            new = [d for d in new if d not in self._warned and d.code not in self._expected]
        if not new:
            return
        last = {each.remedy: each for each in new}  # which says a shared remedy for all
        told = [d if last[d.remedy] is d else dataclasses.replace(d, remedy="") for d in new]
        cause = " ".join(each.message for each in told)
        consequence = ", and ".join(dict.fromkeys(each.consequence for each in new))
        if self._strict:
            raise SlowPathError(f"{cause} Without strict=True, {consequence}.")
        warn_user(f"{cause} Meanwhile, {consequence}.", SlowPathWarning)
        self._warned.update(new)


def warn_of_doubt(doubt: Diagnostic) -> None:
    warn_user(doubt.message, RuntimeWarning)


def warn_user(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, stacklevel=user_frame()[1])


def text_of(line: Line | None) -> str | None:
    return str(line) if line else None


def at(line: Line | str | None) -> str:
    return f" at {line}" if line else ""
