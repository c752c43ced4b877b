"""No op of a step would make a GPU wait for the host. This needs no GPU."""

import pytest
import torch
from torch import nn

import manifold_opt as mo
from manifold_opt.compiler import CompiledFunction
from manifold_opt.compiler.runtime.residency import needs_host
from manifold_opt.staging.cache import updates

ROWS = [mo.Sphere, mo.PoincareBall, mo.Lorentz, mo.Simplex]
MATRICES = [mo.Stiefel, mo.Grassmann, mo.SpecialOrthogonalGroup, mo.SymmetricPositiveDefinite]


def blockers(monkeypatch, kind, manifolds, sparse, **options):
    programs, build = [], CompiledFunction.executable
    monkeypatch.setattr(
        CompiledFunction, "executable", lambda f, x: programs.append(f.program) or build(f, x)
    )
    updates.clear()
    weights = nn.ParameterList(torch.eye(4) / 2 + 0.05 for _ in manifolds)
    for index, manifold in enumerate(manifolds):
        mo.constrain(weights, str(index), manifold)
        weights[index].grad = torch.eye(4).to_sparse(1) if sparse else torch.eye(4)
    kind(weights, weight_decay=0.1, backend="replay", strict=True, **options).step()
    assert programs
    # A function has no main loop, so all its nodes count.
    return {node.name for program in programs for node in needs_host(program)}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"), [(mo.optim.AdamW, {"amsgrad": True}), (mo.optim.SGD, {"momentum": 0.9})]
)
def test_steps_pass_the_audit(monkeypatch, kind, options, sparse):
    manifolds = [mo.Euclidean, *ROWS, *([] if sparse else MATRICES)]
    assert not blockers(monkeypatch, kind, manifolds, sparse, **options)


def test_a_retraction_by_svd_fails_it(monkeypatch):
    class BySvd(mo.Stiefel):
        def geometry_key(self):
            return ()

        def retraction(self, point, tangent_vector):
            return self.project_point(point + tangent_vector)

    assert blockers(monkeypatch, mo.optim.SGD, [BySvd], False) == {"_linalg_svd"}
