"""Public problems with known answers, solved by the generated kernels."""

import pytest
import torch

import manifold_opt as mo
from benchmarks.workloads import brockett, gset, nist, pose_graphs, rayleigh, swish_net
from benchmarks.workloads.base import data_file, map_parts

from ..support.data import or_skip
from ..support.manifold_examples import seeded
from ..support.problems import EXHAUSTIVE
from ..support.sampling import long_tail


def solved(workload, backend, expected):
    there, M = workload.to("cuda"), workload.manifold_from(mo)
    options = {"args": there.args, "min_gradient_norm": workload.tolerance, "strict": True}
    result = mo.trust_regions(M, workload.cost, None, there.starts[0], backend=backend, **options)
    assert (result.backend, result.converged) == (expected, True)
    assert workload.fault(map_parts(torch.Tensor.cpu, result.point)) is None


@pytest.mark.parametrize("make", [rayleigh, brockett, swish_net])
def test_small_problem_is_one_kernel(make):
    solved(make(), "auto", "cuda_kernel")


def test_max_cut_of_a_bipartite_graph():
    """The best cut takes every edge. It is as large as G14, and needs far fewer products."""
    i, j = torch.randint(400, (2, 4000), generator=seeded())
    laplacian = gset.laplacian_of(i, 400 + j, torch.ones(4000, dtype=torch.float64), 800)
    solved(gset.maxcut_of(laplacian, 4000.0, "bipartite"), "auto", "cuda_graph")


@long_tail
def test_max_cut():
    solved(or_skip(gset.maxcut, "G14"), "auto", "cuda_graph")


@pytest.mark.parametrize("name", ["cuda_kernel", "cuda_graph"])
def test_pose_graph(name):
    solved(or_skip(pose_graphs.pose_graph, "smallGrid3D"), name, name)


@pytest.mark.parametrize("name", nist.MODELS if EXHAUSTIVE else ["Misra1a", "MGH09", "Thurber"])
def test_batch_of_nist_fits(name):
    """Both of NIST's starts, in one batch."""
    parameters, data = nist.read_dataset(or_skip(data_file, f"nist/{name}.dat"))
    y, *predictors = data.cuda()
    result = mo.levenberg_marquardt(
        mo.Euclidean(parameters.shape[1]),
        lambda b, y, *x: nist.MODELS[name](b, *x) - y,
        x0=parameters[:2].contiguous().cuda(),
        args=(y.log() if name == "Nelson" else y, *predictors),
        batch=(None,) * len(data),
        strict=True,
    )
    assert (result.backend, result.converged.tolist()) == ("cuda_kernel", [True, True])
    torch.testing.assert_close(result.point.cpu(), parameters[2].expand(2, -1), rtol=1e-6, atol=0)
