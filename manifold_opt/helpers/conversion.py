"""Numbers, lists and NumPy arrays as tensors."""

import numbers

import numpy
import torch
from torch import Tensor

from .trees import leaves


def as_tensor(value: object) -> Tensor | None:
    """`value` if it is a tensor, else a copy as one, or None if it holds anything but numbers."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (list, tuple)) and any(isinstance(x, Tensor) for x in leaves(value)):
        # Stacking, unlike torch.tensor, keeps autograd's graph.
        parts = [part for item in value if (part := as_tensor(item)) is not None]
        fits = len(parts) == len(value) and len({part.shape for part in parts}) == 1
        return torch.stack(parts) if fits else None
    if not isinstance(value, (numbers.Number, numpy.ndarray, numpy.generic, list, tuple)):
        return None
    try:
        array = numpy.array(value, order="C")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError):
        return None
