"""Nonlinear regression problems of NIST's Statistical Reference Datasets."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from examples.text_files import read_lines

from .base import data_file


def _rational(b: Tensor, x: Tensor) -> Tensor:
    degree = len(b) // 2
    numerator = sum(b[k] * x**k for k in range(degree + 1))
    return numerator / (1 + sum(b[degree + k] * x**k for k in range(1, degree + 1)))


def _saturation(b: Tensor, x: Tensor) -> Tensor:
    return b[0] * (1 - torch.exp(-b[1] * x))


def _three_decays(b: Tensor, x: Tensor) -> Tensor:
    return b[0::2] @ torch.exp(-b[1::2, None] * x)


def _cycles(b: Tensor, x: Tensor) -> Tensor:
    def cycle(period: Tensor | float, weights: Tensor) -> Tensor:
        angle = 2 * math.pi * x / period
        return weights[0] * angle.cos() + weights[1] * angle.sin()

    return b[0] + cycle(12, b[1:3]) + cycle(b[3], b[4:6]) + cycle(b[6], b[7:9])


def _peaks(b: Tensor, x: Tensor) -> Tensor:
    peaks = (b[k] * torch.exp(-(((x - b[k + 1]) / b[k + 2]) ** 2)) for k in (2, 5))
    return b[0] * torch.exp(-b[1] * x) + sum(peaks)


MODELS: dict[str, Callable[..., Tensor]] = {
    "BoxBOD": _saturation,
    "Chwirut2": lambda b, x: torch.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _cycles,
    "Gauss1": _peaks,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos1": _three_decays,
    "Lanczos3": _three_decays,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * torch.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * torch.exp(-x * b[3]) + b[2] * torch.exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Nelson": lambda b, time, heat: b[0] - b[1] * time * torch.exp(-b[2] * heat),
    "Rat42": lambda b, x: b[0] / (1 + torch.exp(b[1] - b[2] * x)),
    "Roszman1": lambda b, x: b[0] - b[1] * x - torch.atan(b[2] / (x - b[3])) / math.pi,
    "Thurber": _rational,
}


class Regression(NamedTuple):
    residuals: Callable[[Tensor], Tensor]
    starts: Tensor
    certified: Tensor

    def digits(self, b: Tensor) -> float:
        """The least count of right digits among the parameters."""
        return -torch.log10((b / self.certified - 1).abs().max()).item()


def regression(name: str) -> Regression:
    """A problem named in MODELS. Raises MissingData without its file."""
    parameters, (y, *predictors) = read_dataset(data_file(f"nist/{name}.dat"))
    y = y.log() if name == "Nelson" else y
    return Regression(lambda b: MODELS[name](b, *predictors) - y, parameters[:2], parameters[2])


def read_dataset(path: Path) -> tuple[Tensor, Tensor]:
    """The columns of the parameters' table (two starts, value, deviation), and of the data."""
    parameters: list[list[float]] = []
    rows: list[list[float]] = []
    width = 0  # of the data, once their header has come
    promised = None  # the line that counts them
    for line in read_lines(path):
        if parameters and line.fields[0] == "Data:":
            width = len(line.fields) - 1
        elif width:
            rows.append(line.numbers(width))
        elif found := re.match(r"b(\d+) ?=(.*)", " ".join(line.fields)):
            if int(found[1]) != len(parameters) + 1:
                raise line.error(f"should give b{len(parameters) + 1}")
            parameters.append(line._replace(fields=found[2].split()).numbers(4))
        elif line.fields[:3] == ["Number", "of", "Observations:"]:
            promised = line
    if not rows:
        raise ValueError(f"{path} lacks lines such as 'b1 = ...', and rows under 'Data:'.")
    if promised and promised.numbers(1, skip=3) != [len(rows)]:  # The file may have been cut short.
        raise promised.error(f"should count the {len(rows)} rows of data")
    first, second = (torch.tensor(table, dtype=torch.float64).T for table in (parameters, rows))
    return first, second.contiguous()
