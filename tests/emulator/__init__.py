"""An emulated card: `scripts/emulate SCRIPT.py` gives a script a cuda:0 that runs on the CPU.

It works beneath torch and cuda-bindings, and knows nothing of manifold_opt. `card` holds the
counts and faults of state.py, and is None in a process that is not emulated.
"""

import os
import sys
from pathlib import Path

from . import state
from .build import why_unavailable
from .state import RuleBroken

__all__ = ["EMULATE", "RuleBroken", "bindings_12", "card", "why_unavailable"]

EMULATE = Path(__file__).parents[2] / "scripts" / "emulate"

card = state.card if os.environ.get("EMULATOR_ACTIVE") else None


def bindings_12():
    """The folder to put first on PYTHONPATH for cuda-bindings 12.9, or None if there is none."""
    folder = Path(os.environ.get("EMULATOR_BINDINGS_12") or Path(sys.prefix) / "cuda-bindings-12")
    return folder if (folder / "cuda" / "bindings").is_dir() else None
