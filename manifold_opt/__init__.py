"""Riemannian optimisation on PyTorch that compiles the whole solve.

The names in `__all__` are the public API. The subpackages' other contents may change.
"""

from .compiler.cache import cache_info
from .compiler.scan import scan
from .driver import stop
from .driver.batches.multistart import multistart
from .driver.building.programs import clear_cache
from .driver.check_result import CheckResult
from .driver.checks.derivatives import check_gradient, check_hessian
from .driver.checks.manifold import check_manifold
from .driver.checks.retraction import check_retraction
from .driver.compiled import CompiledSolve
from .driver.entry import compile
from .driver.result import Result, Status
from .fitting import fit
from .helpers import schedules
from .helpers.slow_path import RecompileWarning, SlowPathError, SlowPathWarning
from .manifolds import (
    BuresWasserstein,
    ComplexCircle,
    ComplexEuclidean,
    ComplexGrassmann,
    DoublyStochastic,
    Elliptope,
    EmbeddedManifold,
    Euclidean,
    FixedRankEmbedded,
    GeneralizedGrassmann,
    GeneralizedStiefel,
    Grassmann,
    HermitianPositiveDefinite,
    LogEuclidean,
    Lorentz,
    Manifold,
    Oblique,
    PoincareBall,
    Positive,
    Power,
    Product,
    PSDFixedRank,
    PSDFixedRankComplex,
    Simplex,
    SkewSymmetric,
    SpecialEuclideanGroup,
    SpecialHermitianPositiveDefinite,
    SpecialOrthogonalGroup,
    Sphere,
    SphereSubspaceComplementIntersection,
    SphereSubspaceIntersection,
    Stiefel,
    Symmetric,
    SymmetricPositiveDefinite,
    UnitaryGroup,
)
from .solvers import (
    adam,
    adaptive_cubic,
    augmented_lagrangian,
    conjugate_gradient,
    gradient_descent,
    lbfgs,
    levenberg_marquardt,
    nelder_mead,
    particle_swarm,
    stochastic_gradient,
    trust_regions,
)

__all__ = [
    "BuresWasserstein",
    "CheckResult",
    "CompiledSolve",
    "ComplexCircle",
    "ComplexEuclidean",
    "ComplexGrassmann",
    "DoublyStochastic",
    "Elliptope",
    "EmbeddedManifold",
    "Euclidean",
    "FixedRankEmbedded",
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
    "RecompileWarning",
    "Result",
    "Simplex",
    "SkewSymmetric",
    "SlowPathError",
    "SlowPathWarning",
    "SpecialEuclideanGroup",
    "SpecialHermitianPositiveDefinite",
    "SpecialOrthogonalGroup",
    "Sphere",
    "SphereSubspaceComplementIntersection",
    "SphereSubspaceIntersection",
    "Status",
    "Stiefel",
    "Symmetric",
    "SymmetricPositiveDefinite",
    "UnitaryGroup",
    "adam",
    "adaptive_cubic",
    "augmented_lagrangian",
    "cache_info",
    "check_gradient",
    "check_hessian",
    "check_manifold",
    "check_retraction",
    "clear_cache",
    "compile",
    "conjugate_gradient",
    "fit",
    "gradient_descent",
    "lbfgs",
    "levenberg_marquardt",
    "multistart",
    "nelder_mead",
    "particle_swarm",
    "scan",
    "schedules",
    "stochastic_gradient",
    "stop",
    "trust_regions",
]
