"""Riemannian optimisation on PyTorch that compiles the whole solve.

The names in `__all__` are the public API. The subpackages' other contents may change.
"""

from .compiler.cache import cache_info
from .compiler.scan import scan
from .driver import stop
from .driver.check_result import CheckResult
from .driver.checks import check_gradient, check_hessian, check_retraction
from .driver.compiled import CompiledSolve
from .driver.entry import compile
from .driver.programs import clear_cache
from .driver.result import Result, Status
from .fitting import fit
from .helpers import schedules
from .helpers.slow_path import RecompileWarning, SlowPathError, SlowPathWarning
from .manifolds import Euclidean, Grassmann, Manifold, Oblique, Product, Sphere, Stiefel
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
    "CheckResult",
    "CompiledSolve",
    "Euclidean",
    "Grassmann",
    "Manifold",
    "Oblique",
    "Product",
    "RecompileWarning",
    "Result",
    "SlowPathError",
    "SlowPathWarning",
    "Sphere",
    "Status",
    "Stiefel",
    "adam",
    "adaptive_cubic",
    "augmented_lagrangian",
    "cache_info",
    "check_gradient",
    "check_hessian",
    "check_retraction",
    "clear_cache",
    "compile",
    "conjugate_gradient",
    "fit",
    "gradient_descent",
    "lbfgs",
    "levenberg_marquardt",
    "nelder_mead",
    "particle_swarm",
    "scan",
    "schedules",
    "stochastic_gradient",
    "stop",
    "trust_regions",
]
