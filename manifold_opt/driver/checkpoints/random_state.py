"""The state of the generators that a cost or a DataLoader draws from."""

import torch
from torch import Tensor


def random_state(device: torch.device, own: torch.Generator | None = None) -> dict[str, Tensor]:
    states = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
    return states if own is None else states | {"own": own.get_state()}


def set_random_state(
    states: dict[str, Tensor], device: torch.device, own: torch.Generator | None = None
) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)
    if own is not None and "own" in states:
        own.set_state(states["own"])
