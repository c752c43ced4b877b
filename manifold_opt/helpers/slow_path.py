"""How a solve says that it cannot take the fast path."""

import warnings
from collections.abc import Iterable, Sequence

from .frames import user_frame


class SlowPathWarning(UserWarning):
    """The solve goes on by a slower path. The message gives the cause and the remedy."""


class SlowPathError(RuntimeError):
    """Raised in place of a `SlowPathWarning` under `strict=True`."""


class RecompileWarning(UserWarning):
    """One cost has been compiled many times for one manifold. The message says what changes."""


def warn_user(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, stacklevel=user_frame()[1])


def step_down(slow_paths: Iterable[tuple[str, str]], said: Sequence[str], *, strict: bool) -> None:
    """Give one warning for all pairs of cause and consequence whose cause is not `said` yet."""
    new = [path for path in slow_paths if strict or path[0] not in said]
    if not new:
        return
    causes, consequences = (dict.fromkeys(column) for column in zip(*new, strict=True))
    cause, consequence = " ".join(filter(None, causes)), ", and ".join(consequences)
    if strict:
        raise SlowPathError(f"{cause} Without strict=True, {consequence}.")
    warn_user(f"{cause} Meanwhile, {consequence}.", SlowPathWarning)
