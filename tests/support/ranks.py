"""What each process of a group does in test_groups.py. Without a group it has all the data."""

import datetime
import os
import signal
from functools import partial

import torch
from torch import distributed, nn

import manifold_opt as mo

from .manifold_examples import seeded
from .problems import normal, unit
from .solver_examples import ALL, cost_for, options_for

DATA, TARGETS, SPHERE = normal(41, 4) / 6, normal(41, seed=1) / 6, mo.Sphere(4)
CUTS = {1: [], 2: [30], 3: [1, 17]}  # the shares are uneven


def share(group):
    rank, size = (group.rank(), group.size()) if group else (0, 1)
    return tuple(tensor.tensor_split(CUTS[size])[rank] for tensor in (DATA, TARGETS))


def regression(solver, group, **options):
    cost = cost_for(solver, lambda x, A, b: (A @ x).sinh() - b)
    x0 = unit(4, seed=group.rank() if group else 0)  # only the first counts
    if solver is mo.augmented_lagrangian:
        options["inequality"] = lambda x, *_: 0.3 - x[0]
    options = options_for(solver) | options
    return solver(SPHERE, cost, None, x0, args=share(group), group=group, **options)


def fit(group):
    torch.manual_seed(group.rank() if group else 0)
    model, (X, y) = nn.Sequential(nn.Linear(4, 1), nn.Tanh()).double(), share(group)
    result = mo.fit(model, lambda: (model(X)[:, 0] - y).square().sum(), group=group)
    assert torch.equal(result.point["0.weight"], model[0].weight)
    return result


SOLVES = {solver.__name__: partial(regression, solver) for solver in ALL} | {
    "fit": fit,
    "replay": partial(regression, mo.trust_regions, backend="replay"),
    "eager": partial(regression, mo.trust_regions, backend="eager"),
    "differences": partial(regression, mo.trust_regions, hess="differences"),
}


def trained_by_optimizer(group):
    """Each rank begins with other weights, which DDP replaces by those of the first."""
    torch.manual_seed(group.rank() if group else 0)
    layer = mo.constrain(nn.Linear(4, 1).double(), "weight", mo.Sphere)
    model = nn.parallel.DistributedDataParallel(layer) if group else layer
    optimizer, (A, b) = mo.optim.Adam(model.parameters(), 0.1, backend="native"), share(group)
    for _ in range(5):
        optimizer.zero_grad()
        ((model(A)[:, 0] - b).square().sum() * (group.size() if group else 1)).backward()
        optimizer.step()
    return layer.weight.detach()


def solves(group, folder):
    is_last = group.rank() == group.size() - 1
    results = {name: solve(group) for name, solve in SOLVES.items()}
    results["optimizer"] = trained_by_optimizer(group)
    lbfgs = partial(regression, mo.lbfgs, group)
    results["called off"] = lbfgs(callback=(lambda r: r.iterations == 2) if is_last else None)
    results["timed out"] = lbfgs(max_time=0 if is_last else None)
    minibatches = partial(regression, mo.adam, group, batch_size=8, generator=seeded(group.rank()))
    path = f"{folder}/minibatches" if group.rank() == 0 else f"{folder}/nowhere"
    minibatches(max_iterations=7, checkpoint=path, generator=seeded())
    results["minibatches"] = minibatches(max_iterations=20, generator=seeded())
    results["minibatches resumed"] = minibatches(max_iterations=20, resume=path)

    def loaded(**options):
        data = list(zip(*(tensor.split(4) for tensor in share(group)), strict=True))
        cost = cost_for(mo.adam, lambda x, A, b: A @ x - b)
        return mo.adam(SPHERE, cost, None, unit(4), data=data, group=group, **options)

    results["loader"] = loaded(max_iterations=20)
    results["loader resumed"] = loaded(max_iterations=20, resume=loaded(max_iterations=9))
    for name, options in {"memory": {"memory": 3 + is_last}, "path": {"resume": folder}}.items():
        try:
            lbfgs(**options)
        except (ValueError, OSError) as error:
            results[name] = str(error)
    return results


def failure(group, folder, how=None):
    def callback(result):
        if result.iterations == 3 and group.rank() == 1:
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError

    path = f"{folder}/run"
    options = {"checkpoint": path, "resume": path, "callback": callback if how else None}
    return regression(mo.lbfgs, group, **options), regression(mo.lbfgs, group)


def main(rank, size, store, folder, name, *arguments):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(seconds=120), size, rank
    )
    torch.save(globals()[name](distributed.group.WORLD, folder, *arguments), f"{folder}/{rank}.pt")
    distributed.destroy_process_group()
