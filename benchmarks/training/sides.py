"""The two ways to train a `Training`: `mo.fit`, and a loop over torch.optim and geoopt.

Each side's `train` starts from the same weights, and leaves the trained ones in the model.
"""

import copy
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, func
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from .base import LeastSquares, Training

MEMORY = 50  # of L-BFGS
SCORED_ROWS = 2048


class Run(NamedTuple):
    seconds: float
    steps: int
    backend: str


class Side:
    def __init__(self, training: Training, clock: Callable[[], float] = time.perf_counter) -> None:
        self.training, self._clock = training, clock
        self._start = copy.deepcopy(training.model.state_dict())

    def train(self, steps: int) -> Run:
        self.training.model.load_state_dict(self._start)
        torch.manual_seed(0)
        began = self._clock()
        taken, backend = self._train(steps)
        return Run(self._clock() - began, taken, backend)

    def _train(self, steps: int) -> tuple[int, str]:
        raise NotImplementedError

    def score(self) -> float:
        """The loss without dropout, on rows from all over the data."""
        model = self.training.model
        rows = [tensor[:: 1 + len(tensor) // SCORED_ROWS] for tensor in self.training.data]
        model.eval()
        loss = self.training.loss(*rows).item()
        model.train()
        return loss


class Ours(Side):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        import manifold_opt

        self._mo = manifold_opt

    def _train(self, steps: int) -> tuple[int, str]:
        mo, t = self._mo, self.training
        options: dict[str, Any] = {"solver": mo.lbfgs, "memory": MEMORY, "min_gradient_norm": 0}
        if t.batch_size:
            options = {"solver": mo.adam, "learning_rate": t.learning_rate}
            options |= {"args": t.data, "batch_size": t.batch_size}
        if t.least_squares:
            options = {"solver": mo.levenberg_marquardt, "linear_solver": "dense"}
        loss = t.least_squares.residuals if t.least_squares else t.loss
        options["manifolds"] = {name: getattr(mo, kind) for name, kind in t.manifolds.items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", mo.SlowPathWarning)  # The table names them.
            result = mo.fit(t.model, loss, max_iterations=steps, **options | t.fit_options)
        codes = sorted({diagnostic.code for diagnostic in result.diagnostics})
        return int(result.iterations), ", ".join([result.backend, *codes])


class Peer(Side):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._geoopt: Any = None
        if self.training.manifolds:
            import geoopt

            self._geoopt = geoopt

    def _train(self, steps: int) -> tuple[int, str]:
        if self.training.least_squares:
            return self._levenberg_marquardt(steps, self.training.least_squares)
        return self._adam(steps) if self.training.batch_size else self._lbfgs(steps)

    def _adam(self, steps: int) -> tuple[int, str]:
        t = self.training
        weights = {name: p for name, p in t.model.named_parameters() if p.requires_grad}
        aliases = {weights.pop(name): self._alias(name) for name in t.manifolds}
        optimizers: list[torch.optim.Optimizer] = []
        if weights:
            optimizers.append(torch.optim.Adam(weights.values(), t.learning_rate, fused=True))
        if aliases:
            is_sparse = any(getattr(module, "sparse", False) for module in t.model.modules())
            kind = "SparseRiemannianAdam" if is_sparse else "RiemannianAdam"
            optimizers.append(getattr(self._geoopt.optim, kind)(aliases.values(), t.learning_rate))
        for rows in itertools.islice(self._batches(), steps):
            t.model.zero_grad()
            t.loss(*(tensor[rows] for tensor in t.data)).backward()
            for weight, alias in aliases.items():
                alias.grad = weight.grad if weight.grad.is_sparse else _tall(weight.grad)
            for optimizer in optimizers:
                optimizer.step()
        return steps, " + ".join(type(optimizer).__name__ for optimizer in optimizers)

    def _alias(self, name: str) -> Tensor:
        """geoopt's parameter in the weight's own memory, so both sides run the same model."""
        geoopt, weight = self._geoopt, self.training.model.get_parameter(name).data
        if self.training.manifolds[name] == "PoincareBall":
            return geoopt.ManifoldParameter(weight, manifold=geoopt.PoincareBall())
        return geoopt.ManifoldParameter(_tall(weight), manifold=geoopt.Stiefel(canonical=False))

    def _batches(self) -> Iterator[Tensor]:
        count, size = len(self.training.data[0]), self.training.batch_size
        while True:
            yield from torch.randperm(count)[: count - count % size].split(size)

    def _lbfgs(self, steps: int) -> tuple[int, str]:
        t = self.training
        optimizer = torch.optim.LBFGS(
            weights := list(t.model.parameters()),
            max_iter=steps,
            max_eval=25 * steps,
            tolerance_grad=0,
            tolerance_change=0,
            history_size=MEMORY,
            line_search_fn="strong_wolfe",
        )

        def closure() -> Tensor:
            optimizer.zero_grad()
            (loss := t.loss()).backward(inputs=weights)
            return loss.detach()

        optimizer.step(closure)
        return optimizer.state[weights[0]]["n_iter"], "LBFGS"

    def _levenberg_marquardt(self, steps: int, problem: LeastSquares) -> tuple[int, str]:
        """As ours does, it counts a rejected step, and forms J anew after one."""
        model, damping = self.training.model, 1.0
        for _ in range(steps):
            weights = {name: p.detach() for name, p in model.named_parameters()}
            parts = [
                func.vmap(func.grad_and_value(residual), (None, *[0] * len(data)))(weights, *data)
                for residual, data in problem.per_sample
            ]
            J = torch.cat([torch.cat([g.flatten(1) for g in gs.values()], 1) for gs, _ in parts])
            r, x = (
                torch.cat([values for _, values in parts]),
                parameters_to_vector(weights.values()),
            )
            step = torch.linalg.solve(J.T @ J + damping * torch.eye(len(x)), -(r @ J))
            vector_to_parameters(x + step, model.parameters())
            is_better = self.training.loss() < r @ r
            vector_to_parameters(x + step if is_better else x, model.parameters())
            damping *= 1 / 3 if is_better else 4
        return steps, "torch.func.vmap"


def _tall(weight: Tensor) -> Tensor:
    matrix = weight.flatten(1)
    return matrix.T if len(matrix) < matrix.shape[1] else matrix


SIDES = {"ours": Ours, "peer": Peer}
