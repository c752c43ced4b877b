"""The sets to optimise over. Solvers see them only through the public members of `Manifold`.

Most files hold one family of manifolds. These are the others:

- The interface: manifold.py, and internal.py for what the rest of the package derives from it.
- Base classes: tensors.py, embedded.py, and tensor_networks.py with bonds.py and observed.py.
- Wrappers that solvers see: real_view.py, restricted.py with box.py, and flat.py.
- Other libraries' and users' manifolds: foreign.py, wrapped.py, from_geoopt.py and subclasses.py.
- The parts of a point: factors.py, copies.py, blocks.py, layout.py and tangents.py.
- Numerics: arcs.py, broyden.py, coordinates.py, jacobi.py, matrices.py, motions.py, nearby.py,
  orthonormal.py, rotation_angles.py, spectral.py and stiefel_geodesics.py.
"""

from .correlation import Correlation
from .cut_spheres import SphereSubspaceComplementIntersection, SphereSubspaceIntersection
from .embedded import EmbeddedManifold
from .essential import Essential
from .euclidean import ComplexEuclidean, Euclidean, SkewSymmetric, Symmetric
from .fixed_rank import FixedRankEmbedded
from .flag import Flag
from .generalized import GeneralizedGrassmann, GeneralizedStiefel
from .grassmann import ComplexGrassmann, Grassmann
from .groups import SpecialEuclideanGroup, SpecialOrthogonalGroup, UnitaryGroup
from .hyperbolic import Lorentz, PoincareBall
from .manifold import Manifold
from .positive import Positive
from .positive_definite import (
    HermitianPositiveDefinite,
    SpecialHermitianPositiveDefinite,
    SymmetricPositiveDefinite,
)
from .power import Power
from .probabilities import DoublyStochastic, Simplex
from .product import Product
from .psd import Elliptope, PSDFixedRank, PSDFixedRankComplex
from .quaternions import UnitQuaternions
from .spd_metrics import BuresWasserstein, LogEuclidean
from .special_unitary import SpecialUnitaryGroup
from .spheres import ComplexCircle, ComplexSphere, Oblique, Sphere
from .stiefel import ComplexStiefel, Stiefel
from .symplectic import SymplecticStiefel
from .tensor_train import FixedRankTensorTrain
from .tucker import FixedRankTucker

__all__ = [
    "BuresWasserstein",
    "ComplexCircle",
    "ComplexEuclidean",
    "ComplexGrassmann",
    "ComplexSphere",
    "ComplexStiefel",
    "Correlation",
    "DoublyStochastic",
    "Elliptope",
    "EmbeddedManifold",
    "Essential",
    "Euclidean",
    "FixedRankEmbedded",
    "FixedRankTensorTrain",
    "FixedRankTucker",
    "Flag",
    "GeneralizedGrassmann",
    "GeneralizedStiefel",
    "Grassmann",
    "HermitianPositiveDefinite",
    "LogEuclidean",
    "Lorentz",
    "Manifold",
    "Oblique",
    "PSDFixedRank",
    "PSDFixedRankComplex",
    "PoincareBall",
    "Positive",
    "Power",
    "Product",
    "Simplex",
    "SkewSymmetric",
    "SpecialEuclideanGroup",
    "SpecialHermitianPositiveDefinite",
    "SpecialOrthogonalGroup",
    "SpecialUnitaryGroup",
    "Sphere",
    "SphereSubspaceComplementIntersection",
    "SphereSubspaceIntersection",
    "Stiefel",
    "Symmetric",
    "SymmetricPositiveDefinite",
    "SymplecticStiefel",
    "UnitQuaternions",
    "UnitaryGroup",
]
