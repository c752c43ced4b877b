"""The safety nets at the point that a solve has returned."""

import dataclasses

import torch

from ...helpers.matmul_precision import in_either_precision
from ...helpers.trees import largest_entry
from ...problem import Needs
from ...problem.functions import Hessian
from ...problem.live import LiveOracle
from ..building.ready import Ready
from ..result import Result, Status
from ..task import Task
from .before_solve import WRONG_GRADIENT, constraint_nets, random_cost
from .comparisons import Nets, same_value
from .concessions import Concessions


def second_look(
    task: Task,
    ready: Ready,
    live: LiveOracle,
    result: Result,
    tolerance: float,
    *,
    is_plain_call: bool,
) -> Result | Concessions:
    """The result, perhaps with a diagnosis, or what to concede before solving again.

    A compiled solve has fixed the Python values that its functions capture, so unless it calls
    them anyway they are consulted only about a stall.
    """
    conceded, stalled = ready.concessions, result.status is Status.STALLED
    if result.status is Status.NONFINITE or conceded.differenced_gradient or task.is_sampled:
        return result
    nets = Nets(task.manifold, live, task.hessian)
    if is_plain_call and ready.is_cost_recorded:
        magnitude = max(ready.magnitude, result.history.cost[:1].abs().sum().item())
        if not same_value(result.cost, live.cost(result.point), magnitude):
            if nets.is_random(end := nets.evaluate(result.point)):
                if Needs.NOISE in task.needs:
                    return result
                raise random_cost(task.cost_line)
            if not nets.agrees(end, magnitude, result.cost):
                return dataclasses.replace(conceded, in_python=True)
    is_recorded = is_plain_call and ready.compiled and not conceded.in_python
    has_violation = is_recorded and result.violation is not None
    if has_violation and not in_either_precision(lambda: _is_as_feasible(result, live)):
        return dataclasses.replace(conceded, in_python=True)
    if ready.doubts_gradient and not result.converged:
        return _blaming_the_gradient(result, live)
    may_call = is_plain_call or not ready.is_cost_recorded
    if not (stalled or (may_call and ready.may_evade_autograd)):
        return result
    end = nets.evaluate(result.point)
    if nets.gradient_is_wrong(end, tolerance):
        if not live.uses_autodiff or live.has_custom_backward(end.point):
            return _blaming_the_gradient(result, live)
        if ready.may_evade_autograd:
            return dataclasses.replace(conceded, differenced_gradient=True)
    elif stalled and ready.hessian is not Hessian.DIFFERENCES:
        # A kink, where solves do stall, would make any Hessian look wrong.
        fault = nets.hessian_fault(end, compare=False)
        if task.functions.has_constraints and not fault:
            nets, _ = constraint_nets(task, live)
            fault = nets.hessian_fault(nets.evaluate(result.point), compare=False)
        return dataclasses.replace(conceded, differenced_hessian=fault) if fault else result
    return result


def _is_as_feasible(result: Result, live: LiveOracle) -> bool:
    assert result.violation is not None
    equalities, inequalities = live.values(result.point)
    violation = torch.cat([equalities.abs(), inequalities, result.cost.new_zeros(1)]).amax()
    return same_value(violation, result.violation, max(largest_entry(result.point).item(), 1))


def _blaming_the_gradient(result: Result, live: LiveOracle) -> Result:
    diagnosis = WRONG_GRADIENT.format(live.gradient_source)
    return dataclasses.replace(result, message=f"{result.message} {diagnosis}")
