"""What the emulated card has done, and the faults that a test can give it.

The rest of the emulator writes to `card`, and tests read it. This imports no torch.
"""

import os
from collections import Counter
from typing import NamedTuple

SANITIZER = os.environ.get("EMULATOR_SANITIZE") or None

# Ops whose CUDA kernels wait for the card: to read a value, a size or a library's status.
SYNCING = frozenset(
    {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"}
    | {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
    | {"_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq", "linalg_matrix_exp"}
    | {"_coalesce", "_to_sparse", "_to_sparse_csr", "_to_sparse_csc"}
)


class RuleBroken(BaseException):
    """Not an Exception, so that no fallback can hide it."""


def require(condition, rule):
    if not condition:
        raise RuleBroken(rule)


class Launch(NamedTuple):
    """One launch by the host. A graph has no name, grid or block."""

    kind: str  # "kernel" or "graph"
    stream: int
    name: str | None = None
    grid: int | None = None
    block: int | None = None


class Card:
    def __init__(self):
        self.handles = {}  # the live modules, graphs and executable graphs, and the kind of each
        self.memory = None  # the allocator's counters, once torch is imported
        self.reset()

    def reset(self):
        """Removes every fault, and clears the counts."""
        self.driver_version = 13000
        self.syncing = set(SYNCING)
        self.uncapturable = set()  # ops that spoil a capture
        self.allocating = set()  # ops whose capture adds a MEM_ALLOC node
        self.skips_loops = False  # inner conditional nodes never run: only a comparison finds it
        self.nvrtc_fails = False
        self.memory_limit = int(os.environ.get("EMULATOR_MEMORY_LIMIT", 0)) or None
        self.clear()

    def clear(self):
        """Clears the counts."""
        self.launches = []
        self.nodes = Counter()  # executed graph nodes, by kind, such as "KERNEL"
        self.kernels = Counter()  # executed NVRTC kernels, in graphs or not, by name
        self.ops = Counter()  # executed captured ops of torch, by name
        self.eager_ops = Counter()  # ops of torch that the host launched, by name
        self.copies = Counter()  # "to_host" and "to_device"
        self.captures = self.syncs = self.compilations = 0

    @property
    def memory_limit(self):
        """Bytes that may be allocated in all, or None."""
        return self._memory_limit

    @memory_limit.setter
    def memory_limit(self, limit):
        self._memory_limit = limit
        if self.memory is not None:
            self.memory.limit = 2**63 - 1 if limit is None else limit


card = Card()
