"""Optimizers in the form of `torch.optim`, for parameters on manifolds."""

from .adam import Adam, AdamW
from .sgd import SGD

__all__ = ["SGD", "Adam", "AdamW"]
