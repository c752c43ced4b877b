"""Peak resident memory of a process together with its descendants, on Linux.

getrusage will not do: a child inherits its parent's peak, and children that overlap are not summed.
"""

import os
from contextlib import suppress
from pathlib import Path


def peak_bytes(pid: int | str = "self") -> int:
    """The most that one process has held so far, or 0 where that cannot be read."""
    with suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return 0


class Family:
    """Follows a process and the compilers that it starts. Call `sample` often."""

    def __init__(self, pid: int) -> None:
        self.pid, self.peak = pid, 0
        self._members = {pid}
        self._seen = _processes() - {pid}  # Only new processes are read, to keep a sample cheap.

    def sample(self) -> None:
        living = _processes()
        for pid in sorted(living - self._seen):
            with suppress(OSError):
                parent = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
                if parent in self._members:
                    self._members.add(pid)
        self._seen = living
        self._members &= living
        # Between fork and exec a child shows its parent's program, and its memory too.
        root = _program(self.pid)
        children = (pid for pid in self._members if _program(pid) != root)
        self.peak = max(self.peak, peak_bytes(self.pid) + sum(map(peak_bytes, children)))


def _processes() -> set[int]:
    with suppress(OSError):
        return {int(name) for name in os.listdir("/proc") if name.isdigit()}
    return set()


def _program(pid: int) -> bytes:
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""
