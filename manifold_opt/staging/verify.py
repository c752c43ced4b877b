"""Verifies a solve against eager torch, at three moments.

`verify_functions` looks at the user's functions before compiling, `verify_program` at the compiled
program, and `verify_result` at the point that a run has reached. The first returns its faults. The
others raise `Refuted`, and the driver then stages the solve again on a slower path.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler import (
    ABRIDGED_LENGTH,
    SameDraws,
    abridged_scans,
    default_generators,
    derives_as_eager,
    drawing_row_by_row,
)
from ..helpers.diagnostics import Diagnostic, at
from ..helpers.matmul_precision import in_either_precision, with_autograd
from ..helpers.precision import same_value
from ..helpers.trees import Tree, largest_entry, leaves, map_leaves
from ..method.settings import pack
from ..problem import Iterate, Needs
from ..problem.bound import bound_to
from ..problem.functions import EVALUATE, PRECONDITION, SCHEDULE, VALUES, Hessian
from ..problem.live import LiveOracle
from ..problem.recorded import Recording
from .branches import BranchingRecording
from .comparisons import Comparisons
from .plan import Plan
from .python_state import Change, PythonState
from .task import Faults, Instance, Task

UNFAITHFUL = Diagnostic(
    "unfaithful_recording",
    "gives other values than its recording does",
    "Look for state that it keeps between calls or between the steps of a scan, or for values "
    "that pass through NumPy.",
)
_VARIES = replace(UNFAITHFUL, reason=f"{UNFAITHFUL.reason}, with the same draws from torch")
_IN_THREAD = replace(
    UNFAITHFUL,
    reason="hands work to another thread",
    remedy="Only the calling thread is recorded, so do that work there, or before the solve.",
)
_COUNTS = replace(
    UNFAITHFUL,
    reason="changes a captured tensor on each call and reads it",
    remedy="Pass what changes in args, and call the solver again for each new value.",
)
_LATER_RUNS = 0, 1, 2, 3, 10, 100, 10**4, 10**6
OUTSIDE_AUTOGRAD = Diagnostic(
    "gradient_by_differences",
    "depends on x outside autograd",
    "Use torch's functions on x throughout, with no detach, .data or no_grad, or pass grad.",
    "it runs in Python on each step, and the gradient is taken by differences, at two evaluations "
    "per entry",
)


_DRAW_AS_TORCH = "native", "replay"  # the other back ends have generators of their own


class Refuted(Exception):
    """A plan is wrong. One that is staged with these `faults` avoids what it did."""

    def __init__(self, plan: Plan, fault: Diagnostic) -> None:
        self.faults = with_fault(plan.faults, fault)


def with_fault(faults: Faults, fault: Diagnostic) -> Faults:
    return {**faults, fault.code: fault}


def unusable_hessian(fault: str) -> Diagnostic:
    remedy = "Pass a right one as hess=, or hess='differences'."
    consequence = "the solver takes differences of the gradient"
    return Diagnostic("hessian_by_differences", f"The Hessian {fault}.", remedy, consequence)


class Findings(NamedTuple):
    faults: Faults
    doubts: list[Diagnostic]
    probe: Iterate | None  # away from the start, for `verify_program`
    is_random: bool


def python_state(task: Task, instance: Instance) -> PythonState | None:
    """To be taken before the functions are recorded."""
    functions, arguments = vars(task.functions).values(), instance.arguments
    args = arguments.values[:-1] if arguments.hidden else arguments.values
    return PythonState(functions, args) if task.check else None


def verify_functions(
    task: Task, instance: Instance, recording: Recording, faults: Faults, state: PythonState | None
) -> Findings:
    """Refuses a random cost, and adds to `faults` what a recording or autograd would miss."""
    examination = _Examination(task, instance, recording, faults)
    with recording.recorder.undoing_writes:
        if state:
            examination.look_at(state)
        generators = recording.recorder.draws.generators if Needs.NOISE in task.needs else ()
        with _drawing_as_a_program(generators):
            probe = examination.run()
    if state:
        state.rewind()
    is_random = examination.is_random and Needs.NOISE in task.needs
    return Findings(examination.faults, examination.doubts, probe, is_random)


def _drawing_as_a_program(
    generators: Collection[torch.Generator],
) -> contextlib.AbstractContextManager[None]:
    return drawing_row_by_row() if generators else contextlib.nullcontext()


def _comparisons(
    task: Task, instance: Instance, generators: Iterable[torch.Generator], as_eager: bool = False
) -> Comparisons:
    """For a solver that takes noise, every evaluation draws the same numbers from torch."""
    draws = None
    if Needs.NOISE in task.needs:
        draws = SameDraws([*default_generators(instance.like.device), *generators])
    live = task.first_oracle(instance)
    return Comparisons(task.manifold_of(instance), live, task.hessian, draws, as_eager)


class _Examination:
    def __init__(
        self, task: Task, instance: Instance, recording: Recording, faults: Faults
    ) -> None:
        self._task, self._start, self._recording = task, instance.inputs.start, recording
        recorder, is_whole = recording.recorder, bool(recording.tapes) and not recording.in_python
        as_eager = is_whole and derives_as_eager(recorder)
        self._cost = _comparisons(task, instance, recorder.draws.generators, as_eager)
        self._whole, self._instance = task.oracle(instance), instance
        self.faults = faults
        self.doubts: list[Diagnostic] = []
        self.is_random = recorder.random_draw is not None

    def look_at(self, state: PythonState) -> None:
        if change := state.lasting_change(self._run_each_function):
            self.is_random = True
            self._add(_frozen(change))
        elif state.uses_threads:
            self._add(_IN_THREAD)
        elif self._counts_in_a_tensor():
            self.is_random = True
            self._add(_COUNTS)

    def _counts_in_a_tensor(self) -> bool:
        """Whether each run changes a captured tensor further, and the cost depends on that."""
        undoing = self._recording.recorder.undoing_writes
        if not (written := [x.detach() for x in undoing.tensors if x.dtype != torch.bool]):
            return False

        def cost_after(point: Tree, changes: list[Tensor], runs: int) -> Tensor:
            with undoing, abridged_scans():
                for tensor, change in zip(written, changes, strict=True):
                    tensor.data.add_(runs * change)
                return self._cost.evaluate(point).cost

        with undoing, contextlib.suppress(Exception):  # as of an index that has run out of range
            self._run_each_function()
            before = [tensor.clone() for tensor in written]
            self._run_each_function()
            changes = list(map(torch.sub, written, before))
            if any(x.any() for x in changes) and (probe := self._cost.away_from(self._start)):
                first, *later = (cost_after(probe.point, changes, runs) for runs in _LATER_RUNS)
                return not all(same_value(first, cost, 0) for cost in later)
        return False

    def _run_each_function(self) -> None:
        live, x, names = self._cost.live, self._start, self._task.function_names
        # What fails here fails in the solve too, or is a fault that `run` finds.
        with self._cost.draws, abridged_scans(), contextlib.suppress(RuntimeError):
            live.cost(x) if "gradient_by_differences" in self.faults else live.evaluate(x)
            if isinstance(self._recording, BranchingRecording):
                for branch in self._recording.branches[1:]:
                    self._whole.evaluate(x, branch.indices)
            if VALUES in names:
                live.values(x)
            if SCHEDULE in names:
                live.schedule(leaves(x)[0].new_zeros(()))
            if PRECONDITION in names:
                live.precondition(x, live.examples(x)[1])

    def run(self) -> Iterate | None:
        task, cost, recorder = self._task, self._cost, self._recording.recorder
        if recorder.random_draw and Needs.NOISE not in task.needs:
            draws = [self._all_values() for _ in range(3)]
            if not all(all(map(torch.equal, draws[0], other)) for other in draws[1:]):
                raise _random_cost(recorder.random_draw.line)
            self._add(UNFAITHFUL)
        if not task.check:
            return None
        # Far from its start a long recurrence is often chaotic, and then costly to compare.
        has_long_scan = recorder.longest_scan > 2 * ABRIDGED_LENGTH
        probe = None
        if "gradient_by_differences" not in self.faults:
            probe = cost.away_from(self._start, nearby=has_long_scan)
        is_repeated = self._examiner_repeats(probe)
        if probe is None:
            return None
        self.is_random |= cost.draws.has_drawn
        is_noisy = cost.draws.has_drawn or bool(recorder.random_draw and Needs.NOISE in task.needs)
        if is_noisy and EVALUATE in self._recording.in_python:
            return probe  # it has no tape to be unfaithful, and differences would be mere noise
        if is_noisy or not (has_long_scan and self._is_sound_when_abridged(probe)):
            if not is_repeated and cost.is_random(probe):
                if Needs.NOISE not in task.needs:
                    raise _random_cost(task.cost_line)
                self.is_random = True
                self._add(_VARIES)
                return None
            if is_noisy:
                return probe  # a gradient by differences would be mere noise
            if Needs.GRADIENT not in task.needs:
                return probe
            self._doubt_if_constant(probe)
            if not self._derivatives_hold(cost, probe):
                return probe
        if task.functions.has_constraints and not task.takes_numpy:
            constraints = cost.of_constraints()
            if constraints.is_random(there := constraints.probe(probe.point)):
                raise _random_cost(None, "A constraint")
            self._derivatives_hold(constraints, there)
        return probe

    def _examiner_repeats(self, probe: Iterate | None) -> bool:
        """Its last comparison can serve as the second evaluation, which tells a random cost."""
        if (examiner := self._task.examiner) is None:
            return False
        with self._cost.draws:
            return examiner.repeats(self._task.first_args(self._instance), probe)

    def _add(self, fault: Diagnostic) -> None:
        if fault.code not in self.faults:  # the first names the cause best
            self.faults = with_fault(self.faults, fault)

    def _all_values(self) -> list[Tensor]:
        return leaves([self._cost.live.evaluate(self._start), self._cost.live.values(self._start)])

    def _doubt_if_constant(self, probe: Iterate) -> None:
        # With constraints a constant asks for any feasible point, and part of the data may be flat.
        task, line = self._task, self._task.cost_line
        is_expected = task.functions.has_constraints or task.is_sampled or task.share
        has_penalty = Needs.NONSMOOTH in task.needs  # which may be all that is wanted
        if not (is_expected or has_penalty) and self._cost.is_constant(probe, self._start):
            cause = f"The cost{at(line)} seems not to depend on x, so every point solves it."
            remedy = "Compute it from its first argument, or in mo.fit from the parameters."
            self.doubts.append(Diagnostic("constant_cost", cause, remedy, line=line))

    def _derivatives_hold(self, compare: Comparisons, probe: Iterate) -> bool:
        """False if the user's own gradient is wrong, which no slower path would mend."""
        live = compare.live
        is_trusted = self._can_trust_differences(not live.uses_autodiff)
        if is_trusted and _gradient_is_wrong(self._task, compare, probe):
            if not live.uses_autodiff or live.has_custom_backward(self._start):
                of = "the cost" if compare is self._cost else "the constraints"
                self.doubts.append(_wrong_gradient(live, of))
                return False
            self._add(OUTSIDE_AUTOGRAD)
        elif "hessian_by_differences" not in self.faults:
            is_trusted = self._can_trust_differences(compare.hessian is not Hessian.OF_COST)
            if fault := compare.hessian_fault(probe, compare=is_trusted):
                self._add(unusable_hessian(fault))
        return True

    def _is_sound_when_abridged(self, probe: Iterate) -> bool:
        """A fault in a scan's step shows in a few steps. Any doubt is settled at full length."""
        cost = self._cost
        is_derived = cost.live.uses_autodiff and self._task.functions.hessian is Hessian.OF_COST
        if not (is_derived and largest_entry(probe.euclidean_gradient) > 0):
            return False
        is_trusted = self._can_trust_differences(is_hand_written=False)
        with abridged_scans(), contextlib.suppress(Exception):
            short = cost.probe(probe.point)
            return bool(short.is_finite) and not (
                cost.is_random(short)
                or (is_trusted and cost.gradient_is_wrong(short))
                or cost.hessian_fault(short, compare=is_trusted)
            )
        return False

    def _can_trust_differences(self, is_hand_written: bool) -> bool:
        """In float32 they take a network's kinks for curvature, and count only given a doubt."""
        is_precise = leaves(self._start)[0].dtype == torch.float64
        return is_precise or is_hand_written or may_evade_autograd(self._recording)


def _gradient_is_wrong(task: Task, compare: Comparisons, at: Iterate, tolerance: float = 0) -> bool:
    """Training stops gradients on purpose, so a stochastic solver follows autograd there."""
    follows_autograd = Needs.NOISE in task.needs and compare.live.uses_autodiff
    if follows_autograd and task.in_python:  # fit's plain backward, with whatever hooks do
        return False
    is_wrong = compare.gradient_is_wrong(at, tolerance)
    if not (is_wrong and compare.live.uses_autodiff):
        return is_wrong
    return not compare.stops_gradient(at, by_padding=not follows_autograd)


def may_evade_autograd(recording: Recording) -> bool:
    """Whether autograd loses track of x somewhere, or the recorder could not see if it does."""
    is_unseen = not recording.in_python.keys().isdisjoint((EVALUATE, VALUES))
    return is_unseen or recording.recorder.cut is not None


def verify_program(
    task: Task, instance: Instance, plan: Plan, probe: Iterate, magnitude: float = 0
) -> None:
    """The program must give the cost and the gradient's norm that eager torch does at `probe`.

    `probe` has drawn as a program does. `magnitude` is that of the cost's terms, for a probe where
    they may have cancelled.
    """
    if plan.generators and plan.executable.name not in _DRAW_AS_TORCH:
        return
    compare = _comparisons(task, instance, plan.generators)
    no_steps = pack((instance.limits._replace(max_iterations=0), task.method), instance.like)
    start = map_leaves(Tensor.contiguous, probe.point)
    inputs = instance.inputs._replace(start=start, settings=no_steps)
    if not task.training:  # away from a minimum, to solve for a right-hand side may take very long
        inputs = inputs._replace(given=map_leaves(torch.zeros_like, inputs.given))
    there = instance._replace(inputs=inputs)
    with (
        compare.draws,
        bound_to(task.oracle(instance, plan.faults), start),
        contextlib.closing(plan.start(there)) as run,
    ):
        cost, gradient_norm, *_ = run.advance(0)[0]
    if task.is_sampled:
        del run  # which holds its workspace
        plan.release_memory()
    if Needs.GRADIENT in task.needs:
        magnitude = max(magnitude, probe.steepness.item())
    with plan.undoing_writes, _drawing_as_a_program(plan.generators):
        if not compare.agrees(probe, magnitude, cost, gradient_norm):
            raise Refuted(plan, UNFAITHFUL)


def verify_again(task: Task, instance: Instance, plan: Plan, point: Tree) -> None:
    """As `verify_program`, at a point that a run has reached."""
    compare = _comparisons(task, instance, plan.generators)
    with torch.inference_mode(False):
        with plan.undoing_writes, _drawing_as_a_program(plan.generators):
            there = compare.evaluate(point)
        if there.is_finite:
            verify_program(task, instance, plan, there, plan.magnitude)


class Ending(NamedTuple):
    """Where the run of one instance has ended, at a finite cost."""

    point: Tree
    cost: Tensor
    first_cost: Callable[[], Tensor]  # gives a vector, which is empty if no history was kept
    violation: Tensor | None
    has_converged: bool
    has_stalled: bool
    is_outdated: bool = False  # whether a module's buffers have changed since `cost` was computed


def verify_result(
    task: Task, instance: Instance, plan: Plan, end: Ending, *, is_plain_call: bool
) -> Diagnostic | None:
    """Gives the doubt, if the user's own gradient is to blame for how the run has ended.

    A compiled solve has fixed the Python values that its functions capture, so unless it calls
    them anyway they are consulted only about a stall.
    """
    if "gradient_by_differences" in plan.faults or task.is_sampled or plan.is_random:
        return None
    live = task.oracle(instance, plan.faults)
    with with_autograd(), plan.undoing_writes:
        if is_plain_call and not _is_comparable(task, instance, plan, end, live):
            return None
        if plan.wrong_gradient and not end.has_converged:
            return plan.wrong_gradient
        may_call = is_plain_call or not plan.is_cost_recorded
        if not (end.has_stalled or (may_call and plan.may_evade_autograd)):
            return None
        compare = Comparisons(task.manifold_of(instance), live, task.hessian)
        last = compare.evaluate(end.point)
        if _gradient_is_wrong(task, compare, last, instance.limits.min_gradient_norm):
            if not live.uses_autodiff or live.has_custom_backward(last.point):
                return _wrong_gradient(live)
            if plan.may_evade_autograd:
                raise Refuted(plan, OUTSIDE_AUTOGRAD)
        elif end.has_stalled and plan.hessian is not Hessian.DIFFERENCES:
            # A kink, where solves do stall, would make any Hessian look wrong.
            fault = compare.hessian_fault(last, compare=False)
            if task.functions.has_constraints and not fault:
                compare = compare.of_constraints()
                fault = compare.hessian_fault(compare.evaluate(end.point), compare=False)
            if fault:
                raise Refuted(plan, unusable_hessian(fault))
    return None


def _is_comparable(
    task: Task, instance: Instance, plan: Plan, end: Ending, live: LiveOracle
) -> bool:
    """False for a random cost. Otherwise the run's last values must be eager torch's."""
    if plan.is_cost_recorded and end.is_outdated:
        verify_again(task, instance, plan, end.point)
    elif plan.is_cost_recorded and not same_value(end.cost, cost := live.cost(end.point), 0):
        magnitude = max(plan.magnitude, end.first_cost().abs().sum().item())
        if not same_value(end.cost, cost, magnitude):
            compare = Comparisons(task.manifold_of(instance), live, task.hessian)
            if compare.is_random(last := compare.evaluate(end.point)):
                if Needs.NOISE in task.needs:
                    return False
                raise _random_cost(task.cost_line)
            if not compare.agrees(last, magnitude, end.cost):
                raise Refuted(plan, UNFAITHFUL)
    is_recorded = plan.compiled and "unfaithful_recording" not in plan.faults
    if is_recorded and (found := end.violation) is not None:
        size = max(largest_entry(end.point).item(), 1)
        if not in_either_precision(lambda: same_value(live.violation(end.point), found, size)):
            raise Refuted(plan, UNFAITHFUL)
    return True


def changed_cost(task: Task, instance: Instance, plan: Plan, then: Tensor) -> Diagnostic | None:
    """The doubt, if the cost at the start is no longer what it was `then`."""
    if plan.is_random:
        return None
    live, start = task.first_oracle(instance, plan.faults), instance.inputs.start
    with torch.inference_mode(False), plan.undoing_writes:
        if in_either_precision(lambda: same_value(then, live.cost(start), plan.magnitude)):
            return None
        if not same_value(live.cost(start), live.cost(start), 0):  # it is random
            return None
    cause = (
        "The cost has changed since the solve began, as by the callback. A compiled solve may not "
        "see such a change."
    )
    remedy = "Stop the solve and call it again, or pass backend='eager'."
    return Diagnostic("cost_changed", cause, remedy, line=task.cost_line)


def _wrong_gradient(live: LiveOracle, of: str = "the cost") -> Diagnostic:
    cause = (
        f"{live.gradient_source} disagrees with differences of {of}, and is the likely cause "
        "if the solve stalls or ends at the wrong point."
    )
    return Diagnostic("wrong_gradient", cause, "mo.check_gradient shows the error.")


def _random_cost(line: str | None, subject: str = "The cost") -> ValueError:
    return ValueError(
        f"{subject}{at(line)} is random: it gives different values at one point, and this solver "
        "needs them to be equal. Draw the numbers once, outside it, and turn off dropout with "
        "model.eval(). Or use mo.adam, which takes noise."
    )


def _frozen(change: Change) -> Diagnostic:
    if change.is_random_draw:
        remedy = "Draw them with torch, and branch on them with torch.where."
        return replace(UNFAITHFUL, reason="draws random numbers outside torch", remedy=remedy)
    what = (
        f"changes {change.name} in Python and reads it" if change.name else "advances an iterator"
    )
    remedy = "Pass what changes in args, and call the solver again for each new value."
    return replace(UNFAITHFUL, reason=what, remedy=remedy)
