"""How a solve says that it cannot take the fast path."""

import warnings

from .frames import user_frame


class SlowPathWarning(UserWarning):
    """The solve goes on by a slower path. The message gives the cause and the remedy."""


class SlowPathError(RuntimeError):
    """Raised in place of a `SlowPathWarning` under `strict=True`."""


def step_down(cause: str, consequence: str, *, strict: bool) -> None:
    """Warn, or raise if `strict`."""
    if strict:
        raise SlowPathError(f"{cause} Without strict=True, {consequence}.")
    message = f"{cause} Meanwhile, {consequence}."
    warnings.warn(message, SlowPathWarning, stacklevel=user_frame()[1])
