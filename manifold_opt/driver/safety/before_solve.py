"""The safety nets before a solve: refuse a random cost, and concede what differences refute."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compiler import ABRIDGED_LENGTH, abridged_scans
from ...helpers.frames import Line
from ...helpers.hashing import normal_like
from ...helpers.slow_path import warn_user
from ...helpers.trees import Tree, largest_entry, leaves
from ...problem import Iterate, Needs
from ...problem.functions import EVALUATE, VALUES, Functions, Hessian
from ...problem.live import LiveOracle
from ...problem.recorded import RecordedOracle
from ..task import Task
from .comparisons import Nets
from .concessions import Concessions, at

WRONG_GRADIENT = (
    "{} disagrees with differences of the cost, and is the likely cause if the solve stalls or "
    "ends at the wrong point. mo.check_gradient shows the error."
)


class Findings(NamedTuple):
    """What the safety nets made of a recording. Other numbers or data may give others."""

    concessions: Concessions
    probe: Iterate | None = None  # away from the start
    doubts_gradient: bool = False


def may_evade_autograd(oracle: RecordedOracle) -> bool:
    return oracle.is_cut or not oracle.objections.keys().isdisjoint((EVALUATE, VALUES))


class Examination:
    def __init__(self, task: Task, start: Tree, live: LiveOracle, oracle: RecordedOracle) -> None:
        self._task, self._start, self._live, self._oracle = task, start, live, oracle
        self._nets = Nets(task.manifold, live, task.hessian)

    def findings(self, conceded: Concessions) -> Findings:
        task, nets, recorder = self._task, self._nets, self._oracle.recorder

        def concede(**changes: Any) -> Concessions:
            return dataclasses.replace(conceded, **changes)

        if recorder.random_draw and Needs.NOISE in task.needs:
            return Findings(conceded)  # no two evaluations can be compared
        if recorder.random_draw:
            draws = [self._all_values() for _ in range(3)]
            if not all(all(map(torch.equal, draws[0], other)) for other in draws[1:]):
                raise random_cost(recorder.random_draw.line)
            conceded = concede(in_python=True)
        if conceded.differenced_gradient or not task.options.check:
            return Findings(conceded)
        # Far from its start a long recurrence is often chaotic, and then costly to compare.
        has_long_scan = recorder.longest_scan > 2 * ABRIDGED_LENGTH
        if (probe := nets.away_from(self._start, nearby=has_long_scan)) is None:
            return Findings(conceded)
        if not (has_long_scan and self._is_sound_when_abridged(probe)):
            if nets.is_random(probe):
                if Needs.NOISE not in task.needs:
                    raise random_cost(task.cost_line)
                return Findings(concede(in_python=True))  # a recording would freeze the draws
            if Needs.GRADIENT not in task.needs:
                return Findings(conceded, probe)
            self._warn_if_constant(probe)
            if (found := self._derivatives(nets, self._live, probe, conceded)) is None:
                return Findings(conceded, probe, doubts_gradient=True)
            conceded = found
        if task.functions.has_constraints and not task.takes_numpy:
            conceded = self._constraints(probe, conceded)
        return Findings(conceded, probe)

    def _all_values(self) -> list[Tensor]:
        return leaves([self._live.evaluate(self._start), self._live.values(self._start)])

    def _warn_if_constant(self, probe: Iterate) -> None:
        # With constraints a constant asks for any feasible point, and part of the data may be flat.
        task = self._task
        is_expected = task.functions.has_constraints or task.is_sampled or task.share
        if not is_expected and self._nets.is_constant(probe, self._start):
            warn_user(
                f"The cost{at(self._task.cost_line)} seems not to depend on x, so every point "
                "solves it. Compute it from its first argument, or in mo.fit from the parameters.",
                RuntimeWarning,
            )

    def _derivatives(
        self, nets: Nets, live: LiveOracle, probe: Iterate, conceded: Concessions
    ) -> Concessions | None:
        """None if the user's own gradient is wrong."""
        if self._can_trust_differences(not live.uses_autodiff) and nets.gradient_is_wrong(probe):
            if live.uses_autodiff and not live.has_custom_backward(self._start):
                return dataclasses.replace(conceded, differenced_gradient=True)
            warn_user(WRONG_GRADIENT.format(live.gradient_source), RuntimeWarning)
            return None
        if conceded.differenced_hessian:
            return conceded
        compare = self._can_trust_differences(nets.hessian is not Hessian.OF_COST)
        fault = nets.hessian_fault(probe, compare=compare)
        return dataclasses.replace(conceded, differenced_hessian=fault)

    def _constraints(self, probe: Iterate, conceded: Concessions) -> Concessions:
        nets, live = constraint_nets(self._task, self._live)
        if nets.is_random(there := nets.evaluate(probe.point)):
            raise random_cost(None, "A constraint")
        return self._derivatives(nets, live, there, conceded) or conceded

    def _is_sound_when_abridged(self, probe: Iterate) -> bool:
        """A fault in a scan's step shows in a few steps. Any doubt is settled at full length."""
        nets = self._nets
        is_derived = self._live.uses_autodiff and self._task.functions.hessian is Hessian.OF_COST
        if not (is_derived and largest_entry(probe.euclidean_gradient) > 0):
            return False
        compare = self._can_trust_differences(is_hand_written=False)
        with abridged_scans(), contextlib.suppress(Exception):
            short = nets.evaluate(probe.point)
            return bool(short.is_finite) and not (
                nets.is_random(short)
                or (compare and nets.gradient_is_wrong(short))
                or nets.hessian_fault(short, compare=compare)
            )
        return False

    def _can_trust_differences(self, is_hand_written: bool) -> bool:
        """In float32 they take a network's kinks for curvature, and count only given a doubt."""
        is_precise = leaves(self._start)[0].dtype == torch.float64
        return is_precise or is_hand_written or may_evade_autograd(self._oracle)


def constraint_nets(task: Task, live: LiveOracle) -> tuple[Nets, LiveOracle]:
    """A random combination of the constraints is examined as a cost is."""

    def combination(point: Tree) -> Tensor:
        values = live.vector_function.differentiable_value(point)
        return values @ normal_like(values.new_ones((), dtype=torch.int64), values)[1]

    M, hessian = task.manifold, task.hessian
    scalar = LiveOracle(M, Functions(combination), ())
    return Nets(M, scalar, Hessian.OF_COST if hessian.is_exact else hessian), scalar


def random_cost(line: Line | None, subject: str = "The cost") -> ValueError:
    return ValueError(
        f"{subject}{at(line)} is random: it gives different values at one point, and this solver "
        "needs them to be equal. Draw the numbers once, outside it, and turn off dropout with "
        "model.eval(). Or use mo.adam, which takes noise."
    )
