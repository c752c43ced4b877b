"""Every slow path and doubt reaches the user as a record on the result."""

import dataclasses
import pickle
import re
import typing

import numpy
import pytest
import torch

import manifold_opt as mo
from manifold_opt.helpers.diagnostics import Code

from ..support.problems import ROOT, tensor

R2, START, TARGET = mo.Euclidean(2), tensor(2, 1), tensor(-1, -3)


def distance(x):
    return (x - TARGET).square().sum()


def branching(x):
    return distance(x) + 100 * bool(x.sum() > 0)


def by_flag(x, flag):
    return distance(x) * (2 if flag else 1)


class ReadsValues(mo.Euclidean):
    def retraction(self, point, tangent_vector):
        return point + tangent_vector * bool(tangent_vector.isfinite().all())


def with_changing_cost():
    weight = [1.0]
    return mo.lbfgs(
        R2, lambda x: weight[0] * distance(x), None, START, callback=lambda _: weight.insert(0, 3.0)
    )


def unfinished_layer():
    target = TARGET.clone().requires_grad_()
    options = {"args": (target,), "differentiable": True, "max_iterations": 0}
    return mo.trust_regions(R2, lambda x, t: (x - t).square().sum(), None, START, **options)


SOLVES = {
    "reads_value": lambda: mo.trust_regions(R2, branching, None, START),
    "dynamic_shape": lambda: mo.lbfgs(R2, lambda x: distance(x) + 0 * x[x > 0].sum(), None, START),
    "numpy_function": lambda: mo.lbfgs(R2, lambda x: x @ x, lambda x: 2 * x, numpy.ones(2)),
    "gradient_by_differences": lambda: mo.lbfgs(R2, lambda x: distance(x.detach()), None, START),
    "hessian_by_differences": lambda: mo.trust_regions(
        R2, distance, None, START, hess=lambda x, v: 5 * v
    ),
    "manifold_in_python": lambda: mo.lbfgs(ReadsValues(2), distance, None, START),
    "batch_in_sequence": lambda: mo.lbfgs(
        R2, by_flag, None, START, args=(torch.tensor([True, False]),), batch=True
    ),
    "recorded_anew": lambda: mo.adam(
        R2, by_flag, None, START, data=[torch.tensor(True), torch.tensor(False)], epochs=2
    ),
    "wrong_gradient": lambda: mo.lbfgs(R2, distance, lambda x: -x, START),
    "constant_cost": lambda: mo.lbfgs(R2, lambda x: 0 * x.sum(), None, START),
    "cost_changed": with_changing_cost,
    "not_at_minimum": unfinished_layer,
}
DOUBTS = {"wrong_gradient", "constant_cost", "cost_changed", "not_at_minimum"}


@pytest.mark.parametrize("code", SOLVES)
def test_each_call_warns_once_and_keeps_the_record(code):
    for _ in range(3):  # the third might have skipped the recording
        with pytest.warns(RuntimeWarning if code in DOUBTS else mo.SlowPathWarning) as caught:
            result = SOLVES[code]()
        (diagnostic,), (warning,) = result.diagnostics, caught
        assert diagnostic.code == code
        assert str(warning.message).startswith(diagnostic.message)
    assert f"\n{code}: {diagnostic.message}" in str(result)
    assert pickle.loads(pickle.dumps(result)).diagnostics == (diagnostic,)


def test_the_fast_path_has_none():
    result = mo.trust_regions(R2, distance, None, START)
    assert result.backend == "native" and result.diagnostics == ()
    assert str(result) == f"{result!r}\n{result.message}"


def test_a_record_names_the_users_line():
    with pytest.warns(mo.SlowPathWarning):
        (diagnostic,) = SOLVES["reads_value"]().diagnostics
    assert diagnostic.line == f"{__file__}:{branching.__code__.co_firstlineno + 1}"


def test_a_compiled_solve_warns_once_but_each_result_has_the_record():
    seen = []
    with pytest.warns(mo.SlowPathWarning):
        solve = mo.compile(mo.trust_regions, R2, branching, None, START, callback=seen.append)
    results = [solve(), solve(), *seen]
    assert len(results) > 2
    assert all([each.code for each in result.diagnostics] == ["reads_value"] for result in results)
    assert solve.explain().notes == (results[0].diagnostics[0].message,)


def test_a_doubt_is_given_for_each_recording_that_has_it():
    def gradient(x, factor):
        return factor * x

    with pytest.warns(RuntimeWarning, match="grad disagrees"):
        solve = mo.compile(mo.lbfgs, R2, lambda x, _: x @ x, gradient, START, args=(-1.0,))
    with pytest.warns(RuntimeWarning, match="grad disagrees"):
        solve(START, -2.0)
    assert solve(START, 2.0).diagnostics == ()


def test_two_functions_with_one_fault_share_a_remedy():
    def gradient(x):
        return 2 * (x - TARGET) * bool(x.isfinite().all())

    with pytest.warns(mo.SlowPathWarning) as caught:
        result = mo.trust_regions(
            R2, distance, gradient, START, hess=lambda x, v: 2 * v * bool(x.isfinite().all())
        )
    assert len({each.line for each in result.diagnostics}) == 2
    assert str(caught[0].message).count(result.diagnostics[0].remedy) == 1


def test_instances_and_the_best_of_many_starts_keep_the_records():
    with pytest.warns(mo.SlowPathWarning):
        best = mo.multistart(mo.lbfgs, R2, branching, starts=2)
    assert [each.code for each in best.diagnostics] == ["reads_value"]
    assert best.runs.instance(1).diagnostics == best.runs.diagnostics == best.diagnostics


def test_a_missing_compiler_is_recorded(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "no compiler"))
    monkeypatch.setenv("MANIFOLD_OPT_CACHE", str(tmp_path / "cache"))
    with pytest.warns(mo.SlowPathWarning):
        result = mo.lbfgs(mo.Euclidean(17), lambda x: (x - 1).square().sum())
    assert result.backend == "replay"
    assert [each.code for each in result.diagnostics] == ["backend_unavailable"]


def test_a_plan_cannot_be_changed():
    solve = mo.compile(mo.trust_regions, R2, distance, None, START)
    with pytest.raises(dataclasses.FrozenInstanceError):
        solve._plan.found = ()


def test_the_manual_lists_exactly_the_codes():
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    section = page.partition("## Diagnostic codes")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", section, re.MULTILINE) == list(typing.get_args(Code))
