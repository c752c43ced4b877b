"""How a solve says that it cannot take the fast path."""

import warnings
from collections.abc import Sequence

from .frames import user_frame


class SlowPathWarning(UserWarning):
    """The solve goes on by a slower path. The message gives the cause and the remedy."""


class SlowPathError(RuntimeError):
    """Raised in place of a `SlowPathWarning` under `strict=True`."""


class Notes:
    """The slow paths of one solve. It has already warned of those that are `said`."""

    def __init__(self, said: Sequence[str] = ()) -> None:
        self.causes: list[str] = []
        self._said = said

    def step_down(self, cause: str, consequence: str, *, strict: bool) -> None:
        if strict:
            raise SlowPathError(f"{cause} Without strict=True, {consequence}.")
        if cause not in self._said:
            message = f"{cause} Meanwhile, {consequence}."
            warnings.warn(message, SlowPathWarning, stacklevel=user_frame()[1])
        self.causes.append(cause)
