"""pymanopt's optimizers, for its `Problem`s, on this package's solvers."""

from .optimizers import OPTIMIZERS as OPTIMIZERS
from .optimizers import ConjugateGradient, NelderMead, ParticleSwarm, SteepestDescent, TrustRegions

__all__ = ["ConjugateGradient", "NelderMead", "ParticleSwarm", "SteepestDescent", "TrustRegions"]
