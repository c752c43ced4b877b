"""Classifiers of scikit-learn's 8×8 digits: dense, convolutional and recurrent."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

from .base import Training

BATCH_SIZE = 64


def _classifier(
    model: nn.Module, shape: tuple[int, ...], steps: int, orthogonal: tuple[str, ...] = ()
) -> Training:
    pixels, digits = load_digits(return_X_y=True)
    count = len(digits) // BATCH_SIZE * BATCH_SIZE
    images = torch.tensor(pixels[:count] / 16, dtype=torch.float32).view(count, *shape)
    for name in orthogonal:
        nn.init.orthogonal_(model.get_parameter(name))
    return Training(
        model,
        lambda x, y: F.cross_entropy(model(x), y),
        (images, torch.tensor(digits[:count])),
        steps,
        BATCH_SIZE,
        learning_rate=3e-3,
        manifolds=dict.fromkeys(orthogonal, "Stiefel"),
    )


def mlp(tiny: bool) -> Training:
    width = 16 if tiny else 280
    model = nn.Sequential(
        *(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1)),
        *(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1)),
        nn.Linear(width, 10),
    )
    return _classifier(model, (64,), steps=280)


def cnn(tiny: bool) -> Training:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    a, b, c = (2, 4, 8) if tiny else (16, 32, 64)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(c, 10)
    model = nn.Sequential(*block(1, a), *block(a, b), *block(b, c), *head)
    return _classifier(model, (1, 8, 8), steps=84, orthogonal=("3.weight", "6.weight"))


class _Reader(nn.Module):
    def __init__(self, kind: str, inputs: int, width: int) -> None:
        super().__init__()
        self.recurrence = getattr(nn, kind)(inputs, width, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, sequences: Tensor) -> Tensor:
        return self.head(self.recurrence(sequences)[0][:, -1])


def recurrent(tiny: bool, kind: str) -> Training:
    """It reads one pixel in each of 64 steps."""
    length, width = (2, 8) if tiny else (64, 64)
    orthogonal = ("recurrence.weight_hh_l0",) * (kind == "RNN")
    return _classifier(_Reader(kind, 64 // length, width), (length, 64 // length), 140, orthogonal)
