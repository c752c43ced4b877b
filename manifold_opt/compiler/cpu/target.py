"""The vector unit to generate code for."""

import functools
from typing import NamedTuple

import torch


class Target(NamedTuple):
    vector_bytes: int
    registers: int
    flags: tuple[str, ...]

    def lanes(self, dtype: torch.dtype) -> int:
        # A mask has as many lanes as the numbers beside it, and the narrowest have four bytes.
        return self.vector_bytes // max(dtype.itemsize, 4)


_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw")
_TARGETS = {
    "AVX512": Target(64, 32, (*_AVX512, "-mprefer-vector-width=512")),
    "AVX2": Target(32, 16, _AVX2),
}
_BASELINE = Target(16, 16, ())


@functools.cache
def host() -> Target:
    """Named flags, unlike -march=native, keep a cache safe that different machines share."""
    return _TARGETS.get(torch.backends.cpu.get_cpu_capability(), _BASELINE)
