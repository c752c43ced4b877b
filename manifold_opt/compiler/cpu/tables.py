"""A tensor laid out for gathers and scatters: what one index picks is a row of whole vectors."""

from ..loops.arrays import Array, Literal, round_up
from ..loops.steps import Transposition
from ..windows import Window, whole
from .schedule import VectorSchedule

MAX_WIDTH = 64


class Table:
    def __init__(
        self, schedule: VectorSchedule, like: Array, axis: int, *, reuse: bool = False
    ) -> None:
        """With `reuse`, it takes the memory of `like`, if that is such a table already."""
        lanes, count = schedule.target.lanes(like.dtype), like.shape[axis]
        width = like.window.size // count
        pitch = 1 if width == 1 else round_up(width, lanes)
        strides = list(whole(like.shape[:axis] + like.shape[axis + 1 :]).strides)
        strides.insert(axis, pitch)
        window = Window(like.shape, tuple(strides)).canonical()
        # The lanes past the last index go to a spare row.
        size = round_up(count + 1, lanes) * pitch
        is_reused = reuse and like.window == window and like.buffer.size == size
        buffer = (like if is_reused else schedule.allocate_row_major((size,), like.dtype)).buffer
        self.entries = Array(buffer, window)
        self._schedule, self._axis = schedule, axis
        self._rows = Array(buffer, Window((count, width), (pitch, 1)))

    @classmethod
    def copy_of(cls, schedule: VectorSchedule, source: Array, axis: int) -> "Table":
        """Made where `source` gets its value, and shared by all who ask for it."""
        home, key = schedule.home.get(source.buffer, schedule.top), (source, axis, cls)
        if key not in home.derived:
            with schedule.inside(home):
                home.derived[key] = cls(schedule, source, axis)
                home.derived[key].fill(source)
        return home.derived[key]

    def fill(self, source: Array | Literal) -> None:
        buffer, axis = self.entries.buffer, self._axis
        if isinstance(source, Array) and self._rows.shape[1] > 1:
            source = self._schedule.in_columns(source, axis)
        if isinstance(source, Literal):
            self._schedule.copy(source, Array(buffer, whole((buffer.size,))))
        elif source == self.entries:
            return
        elif source.strides[axis] == 1 < self._rows.shape[1] and source.buffer.parameter is None:
            order = [a for a, n in enumerate(source.shape) if n > 1 and a != axis]
            columns = source.seen_as(source.window.permute([*order, axis]))
            self._schedule.add(Transposition("store", self._rows, columns))
        else:
            self._schedule.copy(source, self.entries)

    def gather(self, columns: Array, index: Array) -> None:
        self._schedule.add_gather(Transposition("load", self._rows, columns, index))

    def add(self, columns: Array, index: Array) -> None:
        if columns.strides[-1] != 1 or columns.buffer.parameter is not None:
            columns = self._schedule.contiguous_along(columns, -1)
        self._schedule.add(Transposition("add", self._rows, columns, index))
