"""The criteria of `mo.stop`."""

import pytest

import manifold_opt as mo
from manifold_opt import stop

from ..support.rayleigh import solve

backends = pytest.mark.parametrize("backend", ["native", "replay", "eager"])


def first(holds):
    return int(holds.nonzero()[0])


def test_each_criterion_stops_at_the_first_step_that_meets_it():
    history = solve(min_gradient_norm=1e-9).history
    changes = history.cost.diff().abs()
    for criterion, status, iterations in [
        (stop.gradient_norm(1e-8), "CONVERGED", first(history.gradient_norm <= 1e-8)),
        (stop.iterations(7), "MAX_ITERATIONS", 7),
        (stop.step_size(1e-3), "STOPPED", 1 + first(history.step_size[1:] <= 1e-3)),
        (stop.cost_change(1e-5), "STOPPED", 1 + first(changes <= 1e-5)),
        (
            stop.cost_change(1e-5, relative=True),
            "STOPPED",
            1 + first(changes <= -1e-5 * history.cost[1:]),
        ),
    ]:
        result = solve(stop=criterion)
        assert (result.status.name, result.iterations) == (status, iterations)
    result = solve(stop=stop.evaluations(20))
    assert result.status is mo.Status.MAX_ITERATIONS
    assert (
        solve(max_iterations=result.iterations - 1).evaluations.cost < 20 <= result.evaluations.cost
    )


@backends
def test_criteria_are_joined(backend):
    loose, late = stop.gradient_norm(0.5), stop.iterations(30)
    early = solve(stop=loose | late, backend=backend)
    assert (early.converged, early.iterations) == (True, first(early.history.gradient_norm <= 0.5))
    both = solve(stop=loose & late, backend=backend)
    assert (both.converged, both.iterations) == (True, 30)
    assert solve(stop=(loose & late) | stop.iterations(20), backend=backend).iterations == 20


def test_stop_replaces_the_defaults_but_not_what_is_given():
    assert solve(mo.adam, stop=stop.iterations(1500)).iterations == 1500
    assert solve(mo.adam, stop=stop.iterations(1500), max_iterations=9).iterations == 9
    assert solve(stop=stop.iterations(1500), min_gradient_norm=1e-3).converged


def test_new_limits_compile_nothing():
    solve(stop=stop.step_size(1) | stop.iterations(3))
    before = mo.cache_info().compilations
    solve(stop=stop.step_size(0.1) | stop.iterations(4), verbose=False, progress=False)
    assert mo.cache_info().compilations == before


def test_a_rejected_step_is_no_small_step():
    result = solve(mo.trust_regions, stop=stop.step_size(1e-6), initial_radius=100)
    assert (result.history.step_size[1:] == 0).any()
    assert result.gradient_norm < 1e-6


def test_time():
    assert solve(mo.adam, stop=stop.time(0.02)).status is mo.Status.MAX_TIME
    joined = solve(mo.adam, stop=stop.time(0) & stop.iterations(5))
    assert (joined.status, joined.iterations) == (mo.Status.MAX_ITERATIONS, 5)


def test_misused_criteria_are_named():
    with pytest.raises(TypeError, match=r"with \| and &"):
        solve(stop=stop.time(1) or stop.iterations(3))
    with pytest.raises(TypeError, match="use callback="):
        solve(stop=lambda result: True)
    with pytest.raises(ValueError, match="time must be at least 0"):
        stop.time(-1)
