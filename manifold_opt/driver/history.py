"""The log of a solve."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..helpers.extras import new_axes, optional_module

_COLUMNS = "cost", "gradient_norm", "step_size"


class History:
    """One entry for the start, and one for each iteration after it.

    In a batch each entry has a value for each instance, and one that has ended repeats its last.
    """

    def __init__(self, chunks: list[Tensor], spans: tuple[Tensor, Tensor] | None = None) -> None:
        """`spans` are the iterations of a resumed batch after the first chunk, and at the end."""
        # The list may grow, and a callback that ignores the history must not pay for joining it.
        self._chunks, self._count = chunks, len(chunks)
        self._spans = spans

    @functools.cached_property
    def _rows(self) -> Tensor:
        rows = self._chunks[0] if self._count == 1 else torch.cat(self._chunks[: self._count])
        if not rows.numel():
            return rows[:0]
        if self._spans is None:
            return rows
        # An instance that had ended early goes on from its own last entry, not from the repeats.
        then, now = (iterations.to(rows.device) for iterations in self._spans)
        steps = torch.arange(int(now.max()) + 1, device=rows.device)[:, None]
        repeats = (steps > then) * (len(self._chunks[0]) - 1 - then)
        return rows.take_along_dim((steps + repeats).clamp(max=len(rows) - 1)[..., None], 0)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        if not len(self):
            return "History(empty, since a batch keeps it only with keep_history=True)"
        return f"History({len(self)} entries of iteration, cost, gradient_norm, step_size)"

    @property
    def iteration(self) -> Tensor:
        """0, 1, 2 and so on."""
        return torch.arange(len(self), device=self._rows.device)

    @property
    def cost(self) -> Tensor:
        """The cost at each iterate."""
        return self._rows[..., 0]

    @property
    def gradient_norm(self) -> Tensor:
        """The norm of the Riemannian gradient at each iterate."""
        return self._rows[..., 1]

    @property
    def step_size(self) -> Tensor:
        """The length of the step to each iterate: 0 at the start, and if it was rejected."""
        return self._rows[..., 2]

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each iteration, and in a batch for each instance."""
        pandas = optional_module("pandas", "to_dataframe")
        rows = self._rows.numpy(force=True)
        frame = pandas.DataFrame(rows.reshape(-1, 3), columns=_COLUMNS, copy=True)
        if rows.ndim == 2:
            return frame.rename_axis("iteration")
        axes, names = map(range, rows.shape[:2]), ["iteration", "instance"]
        return frame.set_index(pandas.MultiIndex.from_product(list(axes), names=names))

    def plot(self, column: str | None = None, ax: Any = None, **style: Any) -> Any:
        """Draw a column against the iterations, on matplotlib's axes `ax` or new ones. Gives those.

        By default it is the gradient norm, or the cost if there is none. `style` goes to `ax.plot`.
        """
        column = column or ("cost" if self.gradient_norm.isnan().all() else "gradient_norm")
        if column not in _COLUMNS:
            raise ValueError(f"column must be one of {_COLUMNS}, but is {column!r}.")
        values, ax = getattr(self, column).numpy(force=True), ax or new_axes()
        ax.plot(values, **style)
        ax.set(xlabel="iteration", ylabel=column.replace("_", " "))
        if not (values < 0).any() and (values > 0).any():
            ax.set_yscale("log", nonpositive="mask")
        return ax
