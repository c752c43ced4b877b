"""Compares a long stochastic solve with eager torch again as it runs.

Its last cost is random or that of one minibatch, so the check of the result says little. solve.py
gives a `Rechecks` to the host's loop, and stages the call again if it raises `Refuted`.
"""

from ..compiler import MAX_STEPS, Run
from ..staging.plan import Plan
from ..staging.verify import verify_again
from .call import Call
from .run import HostLoop, Observer

FIRST_RECHECK = MAX_STEPS
"""In steps, where the host pauses anyway. Each later interval is as long as all before it."""


def needs_rechecks(call: Call, plan: Plan) -> bool:
    """A callback may change the cost on purpose, and the ranks of a group must stay in step."""
    task, options = call.task, call.options
    is_long = call.instance.limits.max_iterations > FIRST_RECHECK
    is_alone = options.callback is None and options.group is None and not task.is_batch
    return is_long and is_alone and task.check and plan.is_cost_recorded


class Rechecks(Observer):
    def __init__(self, call: Call, plan: Plan, run: Run, loop: HostLoop) -> None:
        self._call, self._plan, self._run, self._loop = call, plan, run, loop
        self._due = FIRST_RECHECK

    def pause(self) -> None:
        if self._loop.iteration >= self._due:
            self._due, call = 2 * self._loop.iteration, self._call
            verify_again(call.task, call.instance, self._plan, self._run.outputs().point)
