"""The algorithms, one to a file. They know no concrete manifold and no back end."""

from .gradient_descent import gradient_descent
from .trust_regions import trust_regions

__all__ = ["gradient_descent", "trust_regions"]
