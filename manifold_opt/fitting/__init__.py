"""`fit`: a solver applied to the parameters of a model."""

from .fit import fit

__all__ = ["fit"]
