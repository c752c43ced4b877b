"""`SGD`: the steps of `mo.stochastic_gradient`, in the form of `torch.optim`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..manifolds import Manifold
from ..method.settings import Setting, not_negative
from ..solvers.stochastic import Decay, move
from ..solvers.stochastic_gradient import StochasticGradient
from .optimizer import Group, Optimizer
from .update import Moments, gradient_at


class _Rule(NamedTuple):
    method: StochasticGradient
    dampening: Setting
    has_momentum: bool
    maximize: bool

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum_buffer",) * self.has_momentum

    def step(
        self, M: Manifold, x: Tensor, euclidean: Tensor, moments: Moments, steps: Tensor
    ) -> tuple[Tensor, Moments]:
        sgd = self.method
        gradient = sgd.decay.gradient(M, x, gradient_at(M, x, euclidean, self.maximize))
        if not self.has_momentum:
            return move(M, x, sgd.learning_rate, gradient, gradient)[0], {}
        share = torch.where(steps > 1, 1 - self.dampening, 1.0).to(x.real.dtype)
        direction, velocity = sgd.direction(share * gradient, moments["momentum_buffer"])
        x, velocity = move(M, x, sgd.learning_rate, direction, velocity)
        return x, {"momentum_buffer": velocity}


class SGD(Optimizer):
    """`torch.optim.SGD` for parameters on manifolds. On flat ones it takes torch's steps.

    The manifolds and the arguments are as for `mo.optim.Adam`.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        stabilize: int | None = None,
        backend: str = "auto",
        strict: bool = False,
    ) -> None:
        defaults: Group = {"lr": lr, "momentum": momentum, "dampening": dampening}
        defaults |= {"weight_decay": weight_decay, "nesterov": nesterov, "maximize": maximize}
        super().__init__(params, defaults | {"differentiable": differentiable}, backend, strict)

    def _rule(self, group: Group, sparse_step: int | None) -> _Rule:
        lr, momentum, dampening = (
            not_negative(n, group[n]) for n in ("lr", "momentum", "dampening")
        )
        if group["nesterov"] and (dampening or not momentum):
            raise ValueError("nesterov=True needs a momentum above 0, and no dampening.")
        decay = Decay.of(group["weight_decay"])
        method = StochasticGradient(lr, momentum, bool(group["nesterov"]), decay)
        return _Rule(method, dampening, momentum > 0, bool(group["maximize"]))
