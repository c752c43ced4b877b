"""The user's functions, completed by autodiff and seen through a manifold's geometry."""

from .needs import Needs
from .problem import Evaluations, Iterate, Problem

__all__ = ["Evaluations", "Iterate", "Needs", "Problem"]
