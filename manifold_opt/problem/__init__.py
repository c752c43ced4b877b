"""The user's functions, completed by autodiff and seen through a manifold's geometry."""

from .problem import Evaluations, Iterate, Problem

__all__ = ["Evaluations", "Iterate", "Problem"]
