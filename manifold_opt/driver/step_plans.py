"""Which program takes the step on a DataLoader's batch.

minibatches.py gives `StepPlans` each batch, and gets a plan. A program suits one kind of batch: its
shapes, and the branches that the cost takes on it. Only a few kinds are compiled, and one more
program, which calls the cost in Python, serves all others.
"""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Hashable

from ..compiler import layout_of
from ..helpers.diagnostics import Diagnostic
from ..problem.functions import Arguments
from ..staging.plan import Plan
from ..staging.task import Instance
from .call import Call
from .checkpoints import random_state, set_random_state

KINDS_AT_ONCE = 4
"""That are compiled as they come: a full batch and a short last one, each with two branches."""

MANY_OPS = 500
"""Such a cost takes seconds to compile, so it is compiled for no more than two shapes."""

USES_TO_COMPILE, MAX_KINDS = 100, 32
"""A smaller cost is compiled for further shapes too, once they have come this often."""

_RECORDED_ANEW = Diagnostic(
    "recorded_anew",
    "The cost reads values of the batch in Python, or the batch holds objects besides tensors.",
    "Keep the values in torch, and have the DataLoader give only tensors.",
    "each batch is recorded anew",
)
_VARIED = Diagnostic(
    "varied_batches",
    "gets batches that differ in shape, or in what it reads of them, too often",
    "Pad them to one length, and have the DataLoader give only tensors. A large model loses little "
    "by this, and you can filter mo.SlowPathWarning.",
    "it runs in Python on each further kind of batch",
)


@dataclasses.dataclass
class _Known:
    by_layout: dict[Hashable, list[Plan]] = dataclasses.field(default_factory=dict)
    in_python: Plan | None = None


# By the plan of the first evaluation, which all calls of a compiled solve share.
_known: weakref.WeakKeyDictionary[Plan, _Known] = weakref.WeakKeyDictionary()


class StepPlans:
    def __init__(self, call: Call, first: Plan) -> None:
        self._call, self._first, self._known = call, first, _known.setdefault(first, _Known())
        self._uses: collections.Counter[Hashable] = collections.Counter()  # in Python

    def known_plan(self, arguments: Arguments) -> Plan | None:
        plans = self._known.by_layout.get(_layouts(arguments), [])
        return next((plan for plan in plans if plan.suits(arguments)), None)

    def plan_for(self, instance: Instance, before_staging: Callable[[], None]) -> Plan:
        arguments, known = instance.arguments, self._known
        if plan := self.known_plan(arguments):
            return plan
        layouts = _layouts(arguments)
        plans = known.by_layout.get(layouts, [])
        if not self._is_worth_compiling(layouts):
            known.in_python = known.in_python or self._staged(instance, _VARIED)
            return known.in_python
        if plans and not any(plan.suits(arguments, but_for_branches=True) for plan in plans):
            self._call.note([_RECORDED_ANEW])
        before_staging()
        plan = self._staged(instance, None)
        known.by_layout[layouts] = [plan, *plans]
        return plan

    def _is_worth_compiling(self, layouts: Hashable) -> bool:
        known, first = self._known.by_layout, self._first
        kinds = sum(map(len, known.values()))
        if len(first.lines) >= MANY_OPS:
            return (
                kinds < KINDS_AT_ONCE and len({_layouts(first.recorded_for), layouts, *known}) <= 2
            )
        if kinds < KINDS_AT_ONCE:
            return True
        self._uses[layouts] += 1
        return kinds < MAX_KINDS and self._uses[layouts] % USES_TO_COMPILE == 0

    def _staged(self, instance: Instance, in_python: Diagnostic | None) -> Plan:
        device = instance.like.device
        before = random_state(device)  # a resumed run records at other steps, and must draw alike
        plan = self._call.stage_for(instance, self._first, in_python)
        set_random_state(before, device)
        return plan


def _layouts(arguments: Arguments) -> Hashable:
    return tuple(map(layout_of, arguments.tensors))
