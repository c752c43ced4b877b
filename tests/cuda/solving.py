"""Solves on cuda:0, and their comparison with the native back end."""

import pytest
import torch

import manifold_opt as mo
from manifold_opt.helpers.trees import leaves, map_leaves

from ..support.manifold_examples import seeded
from ..support.problems import quadratic_form, symmetric, unit

A, SPHERE, X0 = symmetric(6), mo.Sphere(6), unit(6)


def on(device, tree):
    return map_leaves(lambda leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf, tree)


def compiled(
    backend, cost=quadratic_form, solver=mo.trust_regions, M=SPHERE, x0=X0, args=(A,), **options
):
    """The costs here capture no tensor, so this puts all of a problem on the device."""
    x0, args = on("cpu" if backend == "native" else "cuda", (x0, args))
    return mo.compile(solver, M, cost, None, x0, args=args, backend=backend, **options)


def assert_as_native(result, backend, **problem):
    reference = compiled("native", **problem)(generator=seeded())
    assert (result.backend, reference.backend, result.status) == (
        backend,
        "native",
        reference.status,
    )
    assert {leaf.device.type for leaf in (*leaves(result.point), result.cost)} == {"cuda"}
    # Sums on a GPU are rounded in another order, so paths may part once steps are tiny.
    close, near = (1e-9, 1e-4) if result.cost.dtype == torch.float64 else (1e-3, 5e-2)
    torch.testing.assert_close(on("cpu", result.point), reference.point, atol=near, rtol=0)
    for figure in (lambda r: r.cost, lambda r: r.history.cost[:3]):
        torch.testing.assert_close(figure(result).cpu(), figure(reference), atol=close, rtol=close)
    assert len(result.history) == result.iterations + 1


def assert_lowest_eigenvector(result, backend, matrix=A):
    values, vectors = torch.linalg.eigh(matrix)
    assert (result.backend, result.converged) == (backend, True)
    assert result.cost.item() == pytest.approx(values[0].item(), abs=1e-9)
    assert (result.point.cpu() @ vectors[:, 0]).abs().item() == pytest.approx(1, abs=1e-9)
