"""The sets to optimise over. Solvers see them only through `Manifold`."""

from .euclidean import Euclidean
from .manifold import Manifold
from .product import Product
from .spheres import Oblique, Sphere
from .stiefel import Grassmann, Stiefel

__all__ = ["Euclidean", "Grassmann", "Manifold", "Oblique", "Product", "Sphere", "Stiefel"]
