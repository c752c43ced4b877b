"""Where the arrays of a one-kernel solve lie: in registers, in shared memory or in global."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import torch

from ..loops.allocation import ALIGNMENT, allocate
from ..loops.arrays import Array, Buffer, round_up
from ..loops.steps import If, Step, While
from ..loops.target import Target
from ..loops.text import TYPES
from .phases import VISIBLE, buffers_of, is_uniform, steps_inside

_SHARED_BYTES = 46 * 2**10  # every GPU has 48 KiB, and reductions take a little
_TRIPS = 8  # that a loop is guessed to take


class KernelMemory:
    """Its pointers use the kernel's `team`, `instance`, `workspace`, `saved_*` and `input*`."""

    def __init__(
        self, steps: Sequence[Step], lasting: Iterable[Buffer], target: Target, teams: int
    ) -> None:
        """`teams` share one block."""
        self._target = target
        self._uses: list[list[Buffer]] = []
        self._loops: list[tuple[int, int]] = []
        self._frequency: Counter[Buffer] = Counter()
        for step in steps:
            self._visit(step, 1)
        self._slots, _ = allocate(self._uses, self._loops, (b for b in lasting if b.size))
        self.pointers: dict[Buffer, str] = {}
        self.declarations: list[str] = []
        self.workspace_bytes = 0  # of one team, in global memory
        self.private_bytes = 0  # of one thread's arrays
        self._declare_slots(teams)
        # What the host can see of an instance is its row of one tensor for each dtype.
        self.saved_sizes: Counter[torch.dtype] = Counter()
        self.saved_offsets: dict[Buffer, int] = {}
        self.parameters: list[int] = []  # the positions of those that the kernel reads

    def place_outside(self, unused: Iterable[Buffer], is_batched: Sequence[bool]) -> None:
        """Give a pointer to each parameter and visible buffer that has none yet."""
        for buffer in dict.fromkeys([*self._frequency, *unused]):
            if buffer.parameter is None or buffer in self.pointers:
                continue
            if buffer.parameter == VISIBLE:
                self.saved_offsets[buffer] = offset = self.saved_sizes[buffer.dtype]
                self.saved_sizes[buffer.dtype] += buffer.size
                self.pointers[buffer] = f"saved_{TYPES[buffer.dtype]} + {offset}"
            else:
                self.parameters.append(position := buffer.parameter)
                stride = f" + instance * {buffer.size}" * is_batched[position]
                self.pointers[buffer] = f"input{position}{stride}"

    def pointer(self, array: Array) -> str:
        first, offset = self.pointers[array.buffer], array.window.offset
        return f"{first} + {offset}" if offset else first

    def region(self, buffer: Buffer) -> Hashable | None:
        """Equal for buffers that share memory, and None if no thread can race on it."""
        is_input = buffer.parameter not in (None, VISIBLE)
        return None if is_input or is_uniform(buffer, self._target) else self.pointers[buffer]

    def _visit(self, step: Step, frequency: int) -> None:
        head = len(self._uses)
        is_control = isinstance(step, (While, If))
        self._uses.append(
            [step.flag.buffer] if isinstance(step, (While, If)) else buffers_of([step])
        )
        self._frequency.update(dict.fromkeys(self._uses[-1], frequency))
        for inner in steps_inside(step) if is_control else ():
            self._visit(inner, frequency * _TRIPS if isinstance(step, While) else frequency)
        if isinstance(step, While):
            self._loops.append((head, len(self._uses) - 1))

    def _declare_slots(self, teams: int) -> None:
        """What is used most often for its size lies in shared memory, and the rest in global."""
        slots: dict[int, list[Buffer]] = {}
        for buffer, slot in self._slots.items():
            slots.setdefault(slot, []).append(buffer)

        def merit(alike: list[Buffer]) -> float:
            return sum(self._frequency[buffer] for buffer in alike) / alike[0].size

        room = _SHARED_BYTES // teams
        for number, alike in enumerate(sorted(slots.values(), key=merit, reverse=True)):
            name, kind, count = f"m{number}", TYPES[alike[0].dtype], alike[0].size
            size = round_up(count * alike[0].dtype.itemsize, 8)
            if is_uniform(alike[0], self._target):
                self.declarations.append(f"{kind} {name}[1] = {{}};")
            elif self._target.threads == 1:
                self.declarations.append(f"{kind} {name}[{count}];")
                self.private_bytes += size
            elif size <= room:
                self.declarations.append(f"__shared__ {kind} {name}[{teams}][{count}];")
                name, room = f"{name}[team]", room - size
            else:
                name = f"({kind} *)(workspace + {self.workspace_bytes})"
                self.workspace_bytes += round_up(size, ALIGNMENT)
            self.pointers.update(dict.fromkeys(alike, name))
