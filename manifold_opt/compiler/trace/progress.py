"""Shows that a long recording is under way, and which of the user's lines makes it long."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...helpers.frames import Line

OPS_PER_UPDATE = 4096
QUIET_SECONDS = 5.0


class RecordingProgress:
    def __init__(self) -> None:
        self._bar: Any = None

    def update(self, lines: Sequence[Line | None]) -> None:
        """`lines` has an entry for each op so far."""
        if self._bar is None:
            from tqdm.auto import tqdm  # here, since few recordings are this long

            line = Counter(lines[-OPS_PER_UPDATE:]).most_common(1)[0][0]
            loop = f"the loop at {line}, which mo.scan would record only once"
            # With no line of the user's, the ops are those of a manifold or a solver.
            own = "the solver. If a Product has many equal factors, Power is much quicker"
            self._bar = tqdm(
                desc=f"Recording {loop if line else own}",
                bar_format="{desc}: {n:,} ops in {elapsed}",
                delay=QUIET_SECONDS,
                leave=False,
            )
        self._bar.update(len(lines) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
