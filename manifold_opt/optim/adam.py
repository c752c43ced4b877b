"""`Adam` and `AdamW`: the steps of `mo.adam`, in the form of `torch.optim`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..manifolds import Manifold
from ..method.settings import not_negative
from ..solvers.adam import Adam as Method
from ..solvers.adam import checked_betas
from ..solvers.stochastic import Decay, move
from .optimizer import Group, Optimizer
from .update import Moments, gradient_at


class _Rule(NamedTuple):
    method: Method
    amsgrad: bool
    maximize: bool

    @property
    def moments(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * self.amsgrad

    def step(
        self, M: Manifold, x: Tensor, euclidean: Tensor, moments: Moments, steps: Tensor
    ) -> tuple[Tensor, Moments]:
        adam = self.method
        gradient = adam.decay.gradient(M, x, gradient_at(M, x, euclidean, self.maximize))
        mean, squares = adam.averages(M, x, gradient, moments["exp_avg"], moments["exp_avg_sq"])
        new = {"exp_avg_sq": squares}
        if self.amsgrad:
            new["max_exp_avg_sq"] = squares = torch.maximum(moments["max_exp_avg_sq"], squares)
        direction = adam.direction(M, x, mean, squares, steps)
        x, new["exp_avg"] = move(M, x, adam.learning_rate, direction, mean)
        return x, new


class Adam(Optimizer):
    """`torch.optim.Adam` for parameters on manifolds. On flat ones it takes torch's steps.

    A parameter's manifold comes from `mo.constrain`, from geoopt's `ManifoldParameter`, or from the
    key "manifold" of its group. The arguments are torch's. `foreach`, `fused` and geoopt's
    `stabilize` change nothing, and `capturable` and `differentiable` are refused. `backend` and
    `strict` are as for a solver.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        stabilize: int | None = None,
        backend: str = "auto",
        strict: bool = False,
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"amsgrad": amsgrad, "maximize": maximize, "capturable": capturable}
        defaults |= {"differentiable": differentiable}
        defaults |= {"decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, defaults, backend, strict)

    def _rule(self, group: Group, sparse_step: int | None) -> _Rule:
        (beta1, beta2), eps = checked_betas(group["betas"]), not_negative("eps", group["eps"])
        if sparse_step is not None:  # SparseAdam adds it before it corrects the bias
            eps /= (1 - beta2**sparse_step) ** 0.5
        decay = Decay.of(group["weight_decay"], is_decoupled=group["decoupled_weight_decay"])
        method = Method(not_negative("lr", group["lr"]), beta1, beta2, eps, decay)
        return _Rule(method, bool(group["amsgrad"]), bool(group["maximize"]))


class AdamW(Adam):
    """`torch.optim.AdamW` for parameters on manifolds: `Adam` with decoupled weight decay."""

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        stabilize: int | None = None,
        backend: str = "auto",
        strict: bool = False,
    ) -> None:
        super().__init__(
            *(params, lr, betas, eps, weight_decay, amsgrad),
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            decoupled_weight_decay=True,
            backend=backend,
            strict=strict,
        )
