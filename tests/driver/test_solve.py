"""What the one path owes to every feature: it holds nothing back, and keeps nothing alive."""

import dataclasses
import gc
import threading
import weakref

import numpy
import pytest
import torch

import manifold_opt as mo

from ..support.problems import tensor

R2, START = mo.Euclidean(2), tensor(2, 1)


def distance(x, target):
    return (x - target).square().sum()


@pytest.mark.parametrize("batch", [False, True])
def test_a_solve_with_a_checkpoint_lets_go_of_its_data_at_once(batch, tmp_path):
    def solve():
        target = torch.ones((3, 2) if batch else 2, dtype=torch.float64)
        options = {"args": (target,), "batch": batch, "checkpoint": tmp_path / "run"}
        return mo.lbfgs(R2, distance, None, START, **options), weakref.ref(target)

    solve(), solve()
    gc.disable()
    try:
        result, target = solve()
        assert result.backend == "native" and target() is None
    finally:
        gc.enable()


def test_an_exception_that_cannot_be_changed_passes_as_itself():
    @dataclasses.dataclass(frozen=True)
    class Enough(Exception):
        pass

    def callback(_):
        raise Enough

    with pytest.raises(Enough) as raised:
        mo.lbfgs(R2, distance, None, START, args=(-START,), callback=callback)
    assert raised.value.result.iterations == 1


def test_a_cost_may_wait_for_a_batch_in_another_thread():
    def batch(cost):
        return mo.lbfgs(R2, cost, None, START, args=(torch.eye(2).double(),), batch=True)

    other = threading.Thread(target=batch, args=(distance,), daemon=True)

    def waiting(x, target):
        if other.ident is None:
            other.start()
            other.join(60)
            assert not other.is_alive()
        return distance(x, target)

    assert batch(waiting).converged.all()


def test_a_repeated_batch_in_sequence_is_not_recorded_for_each_instance():
    matrices, calls = torch.eye(2).double().repeat(6, 1, 1).to_sparse(), []

    def cost(x, A):
        calls.append(None)
        return (A @ x[:, None] - 1).square().sum()

    counts = []
    for _ in range(3):
        with pytest.warns(mo.SlowPathWarning, match="sparse"):
            mo.lbfgs(R2, cost, None, START, args=(matrices,), batch=True, callback=lambda _: None)
        counts.append(len(calls))
        calls.clear()
    assert counts[2] <= counts[0]


def test_a_gradient_of_zero_reaches_no_preconditioner_as_nan():
    def preconditioner(x, v, target):
        return torch.from_numpy(numpy.asarray_chkfinite(v.detach().numpy()))

    target = tensor(1, 3).requires_grad_()
    options = {"args": (target,), "preconditioner": preconditioner, "differentiable": True}
    result = mo.trust_regions(R2, distance, None, START, backend="eager", **options)
    (0 * result.point).sum().backward()
    assert not target.grad.any()


def test_ctrl_c_while_all_the_data_are_evaluated_keeps_the_result():
    def cost(x, rows):
        if len(rows) == 8:
            raise KeyboardInterrupt
        return (x - rows).square().mean()

    with pytest.raises(KeyboardInterrupt) as raised:
        mo.adam(R2, cost, None, START, args=(torch.ones(8, 2).double(),), batch_size=2, epochs=1)
    assert raised.value.result.iterations == 4
