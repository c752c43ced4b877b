"""What a method declares, and the linear solver that methods share."""

from collections import namedtuple
from typing import NamedTuple

import pytest
import torch

import manifold_opt as mo
from manifold_opt.driver.entry import solver
from manifold_opt.helpers.control import while_loop
from manifold_opt.method.conjugate_gradients import Quadratic, conjugate_gradients
from manifold_opt.problem import Evaluations, Iterate, Needs

from ..support.problems import tensor


def standing_still(needs, *flags, at_first=torch.Tensor.bool, later=torch.logical_not):
    """A solver that never moves. Its state has these flags, which hold after one step."""
    State = namedtuple("State", ["iterate", "step_size", "evaluations", *flags])

    class Still(NamedTuple):
        @property
        def needs(self):
            return needs

        def init(self, problem, start):
            first = problem.evaluate(start)
            zero = torch.zeros_like(first.cost)
            return State(first, zero, Evaluations.of_start(first), *(at_first(zero) for _ in flags))

        def step(self, problem, state):
            return state._replace(**dict.fromkeys(flags, later(state.step_size)))

    return solver()(lambda M: Still())


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_a_declared_test_of_convergence_counts(backend):
    still = standing_still(Needs.GRADIENT | Needs.OWN_TEST, "is_solved")
    result = still(mo.Euclidean(2), torch.sum, backend=backend)
    assert result.backend == backend and result.converged and result.iterations == 1


@pytest.mark.parametrize("backend", ["native", "eager"])
@pytest.mark.parametrize(
    ("needs", "flags", "text"),
    [
        (Needs.GRADIENT, ["is_solved"], "add Needs.OWN_TEST"),
        (Needs.OWN_TEST, [], "lacks the fields .'is_solved'"),
        (Needs.NOISE, ["is_accepted"], "lacks the fields .'batch'"),
    ],
)
def test_fields_that_do_not_match_the_needs_are_refused(needs, flags, text, backend):
    with pytest.raises(TypeError, match=text):
        standing_still(needs, *flags)(mo.Euclidean(2), torch.sum, backend=backend)


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        ({"at_first": lambda zero: False}, "is_solved holds a Python value"),
        ({"later": lambda zero: zero[None] == 0}, "keep the types of is_solved"),
        ({"later": lambda zero: while_loop(lambda n: zero > n, abs, 0)}, "loop's state holds"),
    ],
)
def test_a_mistake_in_a_state_is_named(mistake, text):
    with pytest.raises(TypeError, match=text):
        standing_still(Needs.OWN_TEST, "is_solved", **mistake)(mo.Euclidean(2), torch.sum)


def solved(diagonal, radius):
    g = torch.ones_like(diagonal)
    at = Iterate(0 * g, g.sum(), g, g.norm(), g)
    quadratic = Quadratic(mo.Euclidean(len(g)), at, diagonal.mul, lambda v: v)
    return conjugate_gradients(quadratic, radius, tensor(1e-13)[0], torch.tensor(1000))


def test_without_a_radius_cg_reaches_more_digits_than_the_model_shows():
    diagonal = torch.logspace(0, 3, 40, dtype=torch.float64)
    end = solved(diagonal, None)
    assert end.is_solved and not end.on_boundary
    assert (diagonal * end.step + 1).abs().max() < 1e-11


def test_negative_curvature_leads_to_the_boundary_or_is_passed_and_reported():
    diagonal = tensor(3, 1, -2)
    truncated, linear = solved(diagonal, tensor(50)[0]), solved(diagonal, None)
    assert truncated.on_boundary and truncated.step.norm() == pytest.approx(50)
    assert not linear.is_solved
    torch.testing.assert_close(linear.step, -1 / diagonal)
