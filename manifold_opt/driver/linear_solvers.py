"""Chooses between the sparse and the iterative solver of `levenberg_marquardt`.

solve.py calls `analyse` as it prepares a call whose method asks for the sparse one, and
`take_iterative` if a step shows that it does not suit.
"""

import dataclasses
from typing import Any

import torch

from ..compiler import NotSparse, ToolchainError
from ..helpers.trees import leaves
from ..problem.sparsity import SparseSystem, Unsuitable
from .call import Call

# Operations of a factorisation for each entry of J, beyond which conjugate gradients cost less.
_WORTH_FACTORISING = 10**5
_NEVER_DENSE = 10_000  # parameters, beyond which the residuals need not be counted
_THREADS = 8  # that share a batch, typically. The true number would make results depend on it.


def analyse(call: Call) -> None:
    method: Any = call.task.method
    try:
        call.sparse_system = system = _system(call)
    except NotSparse as why:
        take_iterative(call, why)
    except Exception as error:  # of the user's function, which staging raises again with its notes
        if method.requires_sparsity:
            raise
        take_iterative(call, error)
    else:
        limit = _WORTH_FACTORISING * system.equations.jacobian_entries
        if system.equations.operations > limit and not method.requires_sparsity:
            take_iterative(call, NotSparse())


def take_iterative(call: Call, why: Exception) -> None:
    method: Any = call.task.method
    if method.requires_sparsity:
        raise ValueError(
            f"The sparse solver cannot take these residuals: {why}. Pass linear_solver='iterative'."
        ) from None
    # A dense factorisation would fail where the sparse one has.
    size = None if isinstance(why, Unsuitable) else size_of(call)
    call.task = dataclasses.replace(call.task, method=method.without_sparsity(size))
    call.sparse_system = None


def size_of(call: Call) -> tuple[int, int, int] | None:
    """The entries of x, the residuals, and the instances that are solved at one time."""
    task, instance = call.task, call.at(0)
    entries = sum(leaf.numel() for leaf in leaves(instance.inputs.start))
    if entries > _NEVER_DENSE:
        return None
    count = len(call.instance.like) if task.is_batch else 1
    if call.instance.like.is_cpu and task.backend in ("auto", "native", "eager"):
        count = min(count, _THREADS)
    if task.share and task.share.residuals:
        return entries, sum(task.share.residuals), count
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            (residuals,) = task.oracle(instance).values(instance.inputs.start)
    except Exception:  # of the user's function, which staging raises again with its notes
        return None
    return entries, len(residuals), count


def _system(call: Call) -> SparseSystem:
    task, start = call.task, call.instance.inputs.start
    obstacles = {
        "it runs only on the CPU": not call.instance.like.is_cpu,
        "it takes no batch=": task.is_batch,
        "it takes no group=": call.options.group is not None,
        "it takes no jacobian=": task.functions.jacobian is not None,
        "it takes no NumPy function": task.takes_numpy,
        "they need plain backward": task.in_python is not None,
    }
    for why in filter(obstacles.__getitem__, obstacles):
        raise NotSparse(why)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        try:
            return SparseSystem(task.manifold, task.oracle(call.instance), start)
        except ToolchainError as error:
            raise NotSparse(f"it needs a C compiler ({str(error).rstrip('.')})") from None
