"""ATen operators in terms of the program's primitives. One that has no rule stays a call.

Splitting an operator lets its pieces fuse, and lets those that depend only on the point leave
the inner loop.
"""

from . import (
    activations,
    arithmetic,
    complex_numbers,
    indexing,
    losses,
    normalization,
    products,
    reductions,
    structure,
)
from .table import COMPLEX_RULES, RULES, Rule

__all__ = [
    "COMPLEX_RULES",
    "RULES",
    "Rule",
    "activations",
    "arithmetic",
    "complex_numbers",
    "indexing",
    "losses",
    "normalization",
    "products",
    "reductions",
    "structure",
]
