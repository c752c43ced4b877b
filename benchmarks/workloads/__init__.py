"""The problems: data, a torch cost and an answer check each. They need only torch and NumPy."""

from .base import MissingData, Workload
from .eigenproblems import brockett, eigenspace, rayleigh
from .gset import maxcut
from .network import swish_net

__all__ = ["MissingData", "Workload", "brockett", "eigenspace", "maxcut", "rayleigh", "swish_net"]
