"""Callbacks, the table, the bar and the history."""

import time

import matplotlib
import numpy
import pytest
import torch

import manifold_opt as mo
from manifold_opt import stop

from ..support.rayleigh import START, A, solve

backends = pytest.mark.parametrize("backend", ["native", "replay", "eager"])


@backends
def test_a_callback_sees_each_result_and_changes_nothing(backend):
    seen = []
    result = solve(callback=seen.append, backend=backend)
    assert torch.equal(result.point, solve(backend=backend).point)
    assert [int(r.iterations) for r in seen] == list(range(1, int(result.iterations) + 1))
    assert [r.status.name for r in seen[-2:]] == ["RUNNING", "CONVERGED"]
    assert torch.equal(seen[2].point, solve(max_iterations=3, backend=backend).point)
    assert torch.equal(seen[2].history.cost, result.history.cost[:4])


def test_a_callback_at_an_interval():
    seen = []
    solve(callback=lambda r: seen.append(int(r.iterations)), callback_interval=4, max_iterations=10)
    assert seen == [4, 8, 10]


def test_only_true_stops_the_solve():
    result = solve(callback=lambda r: r.iterations == 3)
    assert (result.status, result.iterations) == (mo.Status.STOPPED, 3)
    assert "callback" in result.message
    assert solve(callback=lambda r: 17).converged


@pytest.mark.parametrize("options", [{}, {"batch_size": 2}], ids=str)
def test_a_callback_that_changes_the_cost_is_reported(options):
    weight, seen = [1.0], []

    def anneal(result):
        seen.append(int(result.iterations))
        weight[0] /= 2

    options = options | {"args": (A,), "callback": anneal, "max_iterations": 3}
    with pytest.warns(RuntimeWarning, match="has changed since the solve began"):
        mo.adam(mo.Sphere(12), lambda x, A: weight[0] * (A @ x).square().sum(), **options)
    assert seen == [1, 2, 3]


def test_a_schedule_that_has_ended_takes_small_steps():
    options = {"schedule": mo.schedules.cosine(50), "max_iterations": 99}
    assert solve(mo.adam, stop=stop.step_size(0), **options).iterations == 51


def test_an_error_in_a_callback_keeps_the_result():
    with pytest.raises(ZeroDivisionError) as caught:
        solve(callback=lambda r: 1 / (int(r.iterations) - 5))
    assert caught.value.result.iterations == 5


def test_a_callback_gets_numpy_for_a_numpy_start():
    seen = []
    solve(x0=START.numpy(), callback=seen.append, max_iterations=1)
    assert isinstance(seen[0].point, numpy.ndarray)


def test_silent_by_default(capfd):
    solve()
    assert capfd.readouterr() == ("", "")


def test_the_table(capsys):
    result = solve(verbose=10, max_iterations=25)
    header, *rows, summary, message = capsys.readouterr().out.splitlines()
    assert header.split()[:2] == ["iteration", "cost"]
    assert [int(row.split()[0]) for row in rows] == [0, 10, 20]
    assert float(rows[1].split()[1]) == pytest.approx(result.history.cost[10].item(), rel=1e-9)
    assert f"{summary}\n{message}" == str(result)
    assert "Raise max_iterations" in message


def test_the_bar(capsys):
    def slowly(result):
        time.sleep(0.01)

    solve(progress=0.001, max_iterations=5, callback=slowly)
    out, err = capsys.readouterr()
    assert out == ""
    assert all(words in err for words in ("3/5", "5/5", "gradient norm", "MAX_ITERATIONS"))


def test_history_as_a_dataframe_and_a_plot():
    matplotlib.use("agg")
    history = solve().history
    frame = history.to_dataframe()
    assert (frame.index.name, *frame) == ("iteration", "cost", "gradient_norm", "step_size")
    assert frame["cost"].tolist() == history.cost.tolist()
    ax = history.plot(label="descent")
    assert ax.get_yscale() == "log"
    assert ax.lines[0].get_ydata().tolist() == history.gradient_norm.tolist()
    assert history.plot("cost").get_yscale() == "linear"
    assert solve(mo.nelder_mead).history.plot(ax=ax).get_ylabel() == "cost"
