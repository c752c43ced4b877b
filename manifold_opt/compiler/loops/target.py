"""The machine that code is generated for."""

from typing import NamedTuple

import torch


class Target(NamedTuple):
    vector_bytes: int = 0  # 0 if a thread works on one number at a time
    registers: int = 0  # for vectors
    threads: int = 1  # that share one nest, and can wait for one another at a barrier
    teams: int = 1  # the most groups of that many threads that one nest may be spread over
    flags: tuple[str, ...] = ()  # for the compiler
    # Whether no digit of a result may depend on what is fused with it. Ranks with unequal shares of
    # the data fuse their ops differently, and must still agree to the bit.
    fixes_rounding: bool = False

    def lanes(self, dtype: torch.dtype) -> int:
        # A mask has as many lanes as the numbers beside it, and the narrowest have four bytes.
        return max(1, self.vector_bytes // max(dtype.itemsize, 4))
