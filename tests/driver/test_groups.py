"""Data-parallel solves, by real processes that talk over the loopback interface."""

import contextlib
import os
import subprocess
import sys
import tempfile

import pytest
import torch

import manifold_opt as mo

from ..support.forks import Fork
from ..support.manifold_examples import assert_near
from ..support.problems import ROOT
from ..support.ranks import SOLVES, regression, trained_by_optimizer
from ..support.sampling import in_long_tail

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
ENVIRONMENT = os.environ | LOOPBACK


def launch(size, folder, *arguments):
    """Gives each rank's exit status and errors."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        shared = size, f"{scratch}/store", str(folder), *arguments
        scripts = [f"from tests.support.ranks import main; main{r, *shared}" for r in range(size)]
        processes = [stack.enter_context(Fork(script, **LOOPBACK)) for script in scripts]
        codes, _, errors = zip(*(process.wait() for process in processes), strict=True)
    return codes, errors


def results_of(size, folder, name):
    codes, errors = launch(size, folder, name)
    assert not any(codes), "\n".join(errors)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(size)]


@pytest.fixture(scope="module", params=[in_long_tail(2), 3])
def ranks(request, tmp_path_factory):
    return results_of(request.param, tmp_path_factory.mktemp("ranks"), "solves")


def test_an_optimizer_under_distributed_data_parallel(ranks):
    first, *others = (results["optimizer"] for results in ranks)
    assert all(torch.equal(other, first) for other in others)
    assert_near(first, trained_by_optimizer(None), 1e-12)


@pytest.mark.parametrize("name", SOLVES)
def test_ranks_reach_the_answer_of_one_process_at_identical_points(ranks, name):
    alone, (first, *others) = SOLVES[name](None), [results[name] for results in ranks]
    assert first.converged, first.message
    assert first.backend == alone.backend == (name if name in ("replay", "eager") else "native")
    assert_near(first.point, alone.point, 1e-5)
    assert_near(first.cost, alone.cost, 1e-9)
    for other in others:
        assert_near(other.point, first.point, 0)
        assert other.message == first.message


def test_one_rank_can_end_the_solve_for_all(ranks):
    for results in ranks:
        assert results["called off"].status is mo.Status.STOPPED
        assert results["called off"].iterations == 2
        assert results["timed out"].status is mo.Status.MAX_TIME


def test_minibatches_resume_from_the_file_of_the_first_rank(ranks):
    for results in ranks:
        assert results["minibatches resumed"].iterations == 20
        assert torch.equal(results["minibatches resumed"].point, ranks[0]["minibatches"].point)
        assert torch.equal(results["loader resumed"].point, ranks[0]["loader"].point)


def test_a_mistake_on_one_rank_is_an_error_on_all(ranks):
    for results in ranks:
        assert "All ranks must solve alike" in results["memory"]
        assert "There is no checkpoint" in results["path"]


@pytest.mark.parametrize("how", ["killed", "raises"])
def test_a_lost_rank_ends_the_others_and_the_run_resumes(how, tmp_path):
    codes, errors = launch(2, tmp_path, "failure", how)
    assert all(codes)
    assert "Another rank has probably" in errors[0]
    assert regression(mo.lbfgs, None, resume=tmp_path / "run", max_iterations=0).iterations == 3
    for resumed, whole in results_of(2, tmp_path, "failure"):
        assert resumed.converged
        assert torch.equal(resumed.history.cost, whole.history.cost)
        assert torch.equal(resumed.point, whole.point)


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("examples.distributed_pca", "features: 0.99"),
        in_long_tail("benchmarks.ranks --samples 500 --repeats 1", "gain"),
    ],
)
def test_scripts_for_torchrun(command, text):
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m"
    words = [sys.executable, *torchrun.split(), *command.split()]
    assert text in subprocess.check_output(words, cwd=ROOT, env=ENVIRONMENT, text=True, timeout=300)


def test_a_group_must_be_one():
    with pytest.raises(TypeError, match="init_process_group"):
        mo.lbfgs(mo.Sphere(2), lambda x: x[0], group=True)
