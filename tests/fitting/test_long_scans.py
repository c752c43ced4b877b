"""fit watches only the first steps of a long scan, unless the loss needs them all."""

import pytest
import torch

import manifold_opt as mo


@pytest.mark.parametrize("needs_all_steps", [False, True])
def test_steps_that_run_before_compiling(needs_all_steps):
    rate, steps = torch.ones((), dtype=torch.float64, requires_grad=True), []

    def step(position, _):
        steps.append(None)
        return position + rate, position

    def loss():
        _, path = mo.scan(step, torch.zeros((), dtype=torch.float64), length=50)
        gaps = path.diff()
        if needs_all_steps:  # a repeated position would make this matrix singular
            gaps = torch.linalg.cholesky(gaps.square().diag()).diagonal()
        return (gaps - 2).square().sum()

    result = mo.fit(rate, loss, check=False, strict=True, backend="replay")
    assert result.backend == "replay"
    assert rate.item() == pytest.approx(2)
    assert (len(steps) >= 2 * 50) == needs_all_steps  # one whole pass finds the modules


def test_a_loss_that_tells_a_parameter_from_a_copy_only_in_late_steps():
    rate = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
    model, is_late = torch.nn.ParameterList([rate]), (torch.arange(50) > 30).double()

    def step(position, late):
        bonus = isinstance(model[0], torch.nn.Parameter)
        return position + model[0] * (1 + bonus * late), None

    def loss():
        end, _ = mo.scan(step, torch.zeros((), dtype=torch.float64), is_late)
        return (end - 138).square()

    with pytest.warns(mo.SlowPathWarning, match="own parameters"):
        mo.fit(model, loss, solver=mo.lbfgs, backend="replay")
    assert rate.item() == pytest.approx(2)
