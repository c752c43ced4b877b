"""How a solve says that it cannot take the fast path."""

from collections.abc import Iterable, Sequence

from .diagnostics import RecompileWarning as RecompileWarning
from .diagnostics import SlowPathError as SlowPathError
from .diagnostics import SlowPathWarning as SlowPathWarning
from .diagnostics import warn_user as warn_user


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
