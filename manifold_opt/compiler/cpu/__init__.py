"""The whole program as C, built by the system's compiler.

lowering (layouts, templates) -> nests and strips as C -> plan (memory, instructions) -> toolchain
"""

from .batch import NativeBatch
from .executable import Native
from .toolchain import ToolchainError

__all__ = ["Native", "NativeBatch", "ToolchainError"]
