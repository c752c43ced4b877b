"""What pymanopt's own tests expect of its optimizers."""

import numpy as np
import pymanopt
import pytest
from pymanopt import optimizers as theirs

from manifold_opt import pymanopt as ours


def test_the_optimizers_are_listed():
    assert ours.OPTIMIZERS == ours.optimizers.OPTIMIZERS == theirs.OPTIMIZERS


def test_a_bad_beta_rule_is_refused_at_once():
    with pytest.raises(ValueError, match="Invalid beta rule 'Newton'"):
        ours.ConjugateGradient(beta_rule="Newton")


@pytest.mark.parametrize("name", ["SteepestDescent", "ConjugateGradient"])
def test_the_log_has_an_entry_for_each_iteration(name):
    M, x0 = pymanopt.manifolds.Sphere(20), np.ones(20) / 20**0.5
    cost = pymanopt.function.autograd(M)(lambda x: np.arange(20.0) @ x**2)
    problem, options = pymanopt.Problem(M, cost), {"max_iterations": 5, "log_verbosity": 1}
    expected = getattr(theirs, name)(verbosity=0, **options).run(problem, initial_point=x0)
    optimizer = getattr(ours, name)(verbosity=0, backend="eager", **options)
    log = optimizer.run(problem, initial_point=x0).log["iterations"]
    assert log["iteration"] == expected.log["iterations"]["iteration"] == [1, 2, 3, 4, 5]
    assert set(map(len, log.values())) == {5}
    assert log["cost"][0] == pytest.approx(expected.log["iterations"]["cost"][0])
