"""What cannot be compiled runs in Python, is never frozen at x0, and says so once."""

import warnings

import pytest
import torch
import torch.distributions as D

import manifold_opt as mo
from manifold_opt.compiler import Recorder
from manifold_opt.helpers.control import while_loop
from manifold_opt.helpers.derivatives import frozen

from ..support.forks import run_in_fork
from ..support.problems import assert_solved, tensor

R2, START, TARGET = mo.Euclidean(2), tensor(2, 1), tensor(-1, -3)


def pulled(x, is_far):
    """The minimiser is TARGET, unless `is_far` is frozen at the start."""
    return ((x - (TARGET + 0.5 if is_far else TARGET)) ** 2).sum() + 100 * bool(is_far)


READERS = {
    "if": lambda x: pulled(x, bool(x.sum() > 0)),
    "all": lambda x: pulled(x, bool((x > 0).all())),
    "max": lambda x: pulled(x, max(x[0], x[1]).item() > 0),
    "float": lambda x: pulled(x, float(x[0].detach()) > 0),
    "numpy": lambda x: pulled(x, x.detach().numpy()[0] > 0),
    "data": lambda x: pulled(x, x.data.numpy()[0] > 0),
    "tolist": lambda x: pulled(x, x.tolist()[0] > 0),
    "format": lambda x: pulled(x, "-" not in f"{x[0]:f}"),
    "equal": lambda x: pulled(x, torch.equal(x.abs(), x)),
    "mask": lambda x: pulled(x, len(x[x > 0]) > 0),
    "nonzero": lambda x: pulled(x, len(torch.nonzero(x > 0)) > 0),
    "argmax": lambda x: pulled(x, False) + 0 * x[x.argmax()],
    "list index": lambda x: pulled(x, False) + 0 * x[[x.argmax(), x.argmin()], None].sum(),
    "tensor": lambda x: pulled(x, torch.tensor([x[0].detach(), x[1].detach()])[0] > 0),
    "new_tensor": lambda x: pulled(x, x.new_tensor([x[0].detach()]) > 0),
}


@pytest.mark.parametrize("name", READERS)
def test_reading_x_runs_in_python_with_one_warning(name):
    cost = READERS[name]
    with pytest.warns(mo.SlowPathWarning) as caught:
        result = mo.trust_regions(R2, cost, None, START)
    (warning,) = caught
    assert f"{__file__}:{cost.__code__.co_firstlineno}" in str(warning.message)
    assert warning.filename == __file__
    assert_solved(result, TARGET)


def test_compiled_solve_warns_once_and_keeps_the_reason():
    with pytest.warns(mo.SlowPathWarning):
        solve = mo.compile(mo.trust_regions, R2, READERS["if"], None, START)
    assert_solved(solve(), TARGET)
    assert "your Python" in {call.op for call in solve.explain().callbacks}
    assert "reads a value that depends on x" in str(solve.explain())


def test_strict_raises():
    with pytest.raises(mo.SlowPathError, match="depends on x"):
        mo.trust_regions(R2, READERS["if"], None, START, strict=True)


def test_asking_for_eager_is_silent():
    with warnings.catch_warnings(action="error"):
        result = mo.trust_regions(R2, READERS["if"], None, START, backend="eager", strict=True)
    assert_solved(result, TARGET, "eager")


def test_value_kept_from_the_cost_for_the_gradient():
    store = {}

    def cost(x):
        store["error"] = x - TARGET
        return store["error"].square().sum()

    with pytest.warns(mo.SlowPathWarning, match="another of your functions"):
        result = mo.trust_regions(
            R2,
            cost,
            lambda x: 2 * store["error"],
            START,
            hess=lambda x, v: 0 * store["error"] + 2 * v,
        )
    assert_solved(result, TARGET)


@pytest.mark.parametrize(
    ("compiler", "words"), [("no-such-cc", "cannot be found"), ("false", "failed")]
)
def test_without_a_working_compiler_it_replays(compiler, words, tmp_path):
    script = """
        import warnings, manifold_opt as mo
        with warnings.catch_warnings(record=True) as caught:
            result = mo.trust_regions(mo.Sphere(3), lambda x: x[0])
        print(result.backend, result.converged, len(caught), caught[0].message)
    """
    printed = run_in_fork(script, CC=compiler, MANIFOLD_OPT_CACHE=tmp_path)
    assert printed.startswith("replay True 1 ")
    assert words in printed


def recorder_after(function):
    recorder = Recorder()
    with recorder.recording():
        (x,), _ = recorder.fresh([START])
        function(x.requires_grad_())
    return recorder


@pytest.fixture(autouse=True)
def _validating(monkeypatch):
    """Any earlier use of torch.compile has turned this off for the whole process."""
    monkeypatch.setattr(D.Distribution, "_validate_args", True)


class Checked(D.constraints.Constraint):
    def check(self, value):
        return torch.tensor(bool((value > 0).all()))


class OwnDistribution(D.Distribution):
    arg_constraints = {"rate": Checked()}  # noqa: RUF012

    def __init__(self, rate):
        self.rate = rate
        super().__init__()


VALIDATED = {
    "parameter": lambda x: D.Normal(x, x),
    "sample": lambda x: D.Exponential(1.0).log_prob(x),
    "definite": lambda x: D.MultivariateNormal(x, x.diag()),
    "semidefinite": lambda x: D.constraints.positive_semidefinite.check(x.diag()),
    "geometric": lambda x: D.Geometric(x / 3),
    "continuous bernoulli": lambda x: D.ContinuousBernoulli(x / 3, validate_args=True),
    "wishart": lambda x: D.Wishart(x.sum(), x.diag()),
    "loss": lambda x: torch.nn.functional.gaussian_nll_loss(x, TARGET, x),
}


@pytest.mark.parametrize("name", VALIDATED)
def test_torchs_validation_is_recorded(name):
    assert recorder_after(VALIDATED[name]).diagnostic is None


def test_a_users_own_validation_reads_a_value():
    assert recorder_after(OwnDistribution).diagnostic.code == "reads_value"


def test_a_loop_on_x_is_told_from_other_reads():
    def halved(x):
        return while_loop(lambda y: y.sum() > 1, lambda y: y / 2, x)

    assert recorder_after(halved).diagnostic.code == "manifold_loop"
    assert recorder_after(lambda x: bool(x.sum() > 1)).diagnostic.code == "reads_value"


def test_frozen_is_no_cut_where_detach_is():
    assert recorder_after(lambda x: frozen(x)).cut is None
    assert recorder_after(lambda x: x.detach()).cut is not None
