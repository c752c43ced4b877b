"""The vector unit to generate code for."""

import functools

import torch

from ..loops.target import Target

_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw")
_TARGETS = {
    "AVX512": Target(64, 32, flags=(*_AVX512, "-mprefer-vector-width=512")),
    "AVX2": Target(32, 16, flags=_AVX2),
}
_BASELINE = Target(16, 16)


@functools.cache
def this_cpu() -> Target:
    """Named flags, unlike -march=native, keep a cache safe that different machines share."""
    return _TARGETS.get(torch.backends.cpu.get_cpu_capability(), _BASELINE)
