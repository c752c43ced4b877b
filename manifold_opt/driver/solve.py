"""The one path that every solve takes: `prepare`, and then in `solve` stage, run and report.

entry.py calls it with a `Request` and x0, and gets a `Result`. This is the only file that puts the
features together. Each of them is a line or two here, and has its own file.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

import torch
from torch.overrides import has_torch_function_unary

from ..compiler import (
    CopyingInference,
    NotSparse,
    active_recorder,
    is_about_inference,
    outside_any_recording,
)
from ..helpers.arrays import on_meeting
from ..helpers.diagnostics import SlowPathWarner, warn_of_doubt
from ..helpers.matmul_precision import NO_MODES, in_users_modes, modes_in_force, setting_aside
from ..helpers.trees import Tree, leaves, map_leaves, to_numpy
from ..manifolds.real_view import joined, real_view
from ..method.outer_loop import Inputs
from ..method.settings import pack
from ..method.underflow import Underflow, has_underflowed
from ..problem import Needs
from ..problem.functions import Arguments, as_solvers_call
from ..problem.minibatches import Minibatches, count_samples
from ..problem.preconditioners import SparseInverse
from ..staging.linear_solvers import doubts_about, retreat
from ..staging.plan import Plan
from ..staging.task import NO_FAULTS, Instance, Task
from ..staging.verify import Ending, Refuted, changed_cost, verify_result
from . import checkpoints, conversion, minibatches
from .batches import BatchCall, BatchedArgs
from .call import Call, OneProcess, is_numpy, limits_for, starting_point, users_device
from .direct import Direct
from .displays import displays_for
from .groups import Ranks
from .kinks import KINK, is_at_kink
from .models import ModelRun
from .options import Request
from .penalised import penalty_weights, without_penalty
from .rechecks import Rechecks, needs_rechecks
from .report import add_notes
from .restrictions import restricted_start
from .result import Result, Status
from .run import HostLoop, Observer

P = ParamSpec("P")
T = TypeVar("T")


def isolated(entry: Callable[P, T]) -> Callable[P, T]:
    """For each way in. The caller's modes reach only the user's code, and a recording nothing."""

    @functools.wraps(entry)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # Most calls come from under no mode at all.
        is_traced = has_torch_function_unary(None) or active_recorder.get()
        if not is_traced and modes_in_force() is NO_MODES:
            return entry(*args, **kwargs)
        with outside_any_recording(), setting_aside(modes_in_force()):
            return entry(*args, **kwargs)

    return call


def with_inference_tensors(function: Callable[P, T]) -> Callable[P, T]:
    """Only autograd's refusal shows that the user's functions capture such a tensor."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if not is_about_inference(error):
                raise
        with CopyingInference():
            return function(*args, **kwargs)

    return call


def prepare(
    request: Request, x0: Tree | None, first: Call | None = None, new_args: Sequence[Any] = ()
) -> Call:
    """`first` is the call that a solve was compiled for, and `new_args` replace its `args`."""
    M, options, like = request.manifold, request.options, first.instance.like if first else None
    args, processes = new_args or options.args, OneProcess()
    if options.group is not None:
        processes = in_users_modes(
            Ranks, options.group, x0 if like is None else like, options.device
        )
    batch = BatchedArgs.of(args, options.batch) if options.is_batch else None

    gives_numpy, saved = is_numpy(x0), processes.from_first(lambda: checkpoints.opened(request))
    if saved and x0 is None:
        device = users_device(options) if like is None else like.device
        x0 = checkpoints.saved_start(M, saved, device)
    start = (batch.starts if batch else starting_point)(M, x0, options, like)
    restriction = request.restriction
    if options.fixed is not None or options.bounds is not None:
        start, restriction = restricted_start(request, start)
    start = saved.read_as("start", start) if saved else start

    task = first.task if first else _task(request, batch, restriction)
    if first and options is first.options and not (task.is_random or options.group):
        limits, settings = first.instance.limits, first.instance.inputs.settings
    else:
        like = leaves(start)[0]
        limits = limits_for(request, task, like.dtype)
        limits = limits._replace(seed=int(saved.tensors["seed"])) if saved else limits
        if isinstance(processes, Ranks):
            start, limits = processes.as_on_first(request, start, limits)
            processes.require_same_restriction(restriction)
        settings = pack((limits, task.method), like)

    given = request.given
    if options.penalty is not None:
        given = penalty_weights(request, start, restriction)
        if isinstance(processes, Ranks):
            processes.require_same_penalty(given)
    inputs = Inputs(start, settings, (), given, restriction)
    instance = Instance(inputs, Arguments(batch.values if batch else args), limits)
    warner = (
        first.warner if first else SlowPathWarner(strict=options.strict, expected=request.expected)
    )
    call = Call(request, task, instance, gives_numpy, warner, processes, saved)
    if batch:
        call.task = task if first else replace(task, instances=len(instance.like))
        call = BatchCall(**vars(call), is_batched=batch.is_batched)
    elif options.data is not None:
        call = in_users_modes(minibatches.LoaderCall.around, call, options.data)
    if first is None:
        _complete_task(call)
    if (first and first.instance.arguments.hidden) or conversion.remembered.get(task.cost_code):
        conversion.as_before(call, first)
    # These run the functions before any recording does.
    if options.differentiable or options.group or (batch and first is None):
        conversion.in_advance(call)
    if first is None and isinstance(processes, Ranks):
        call.task = replace(call.task, share=processes.share(call))
    return call


def _task(request: Request, batch: BatchedArgs | None, restriction: Tree) -> Task:
    options, rows = request.options, None
    if (size := options.batch_size) is not None:
        total = count_samples(batch.at(0) if batch else options.args)
        rows = Minibatches(total, int(size)) if size < total else None
    problem = request.manifold, request.functions, request.method, options.stop
    is_sampled = rows is not None or options.data is not None
    task = Task(
        *problem, options.backend, options.fuse, options.check, options.is_batch, rows, is_sampled
    )
    if restriction:
        task = replace(task, is_restricted=True, has_bounds=bool(restriction.lower))
    if request.in_python or request.examiner:
        task = replace(task, in_python=request.in_python, examiner=request.examiner)
        return replace(task, training=request.training)
    return task


def _complete_task(call: Call) -> None:
    """With what only a start can tell."""
    task = call.task
    takes_numpy = call.gives_numpy and (task.functions.has_derivative or _needs_arrays(call))
    functions = as_solvers_call(task.functions, task.manifold, takes_numpy)
    if functions is not task.functions:
        task = replace(task, manifold=real_view(task.manifold), functions=functions)
        call.task = replace(task, takes_numpy=takes_numpy)
    if not callable(matrix := functions.preconditioner) and matrix is not None:
        inverse = SparseInverse(matrix, call.task.manifold.zero_vector(call.at(0).inputs.start))
        call.task = replace(call.task, functions=replace(functions, preconditioner=inverse))


def _needs_arrays(call: Call) -> bool:
    """With no use for autodiff, a cost may as well be written for NumPy."""
    if Needs.GRADIENT in call.task.needs:
        return False
    inputs, arguments, _ = call.at(0)

    def is_refused(convert: Callable[[Tree], Tree]) -> bool:
        point = convert(map_leaves(torch.clone, joined(inputs.start)))
        try:
            in_users_modes(call.task.functions.cost, point, *arguments.values)
        except (TypeError, AttributeError):
            return True
        return False

    # One that refuses both may be written for torch, with arrays for its data.
    return is_refused(lambda point: point) and not is_refused(to_numpy)


@with_inference_tensors
def solve(call: Call, plan: Plan | None, *, is_plain_call: bool) -> tuple[Result, Plan]:
    """Stages the call unless `plan` is given, and gives also the plan that ran in the end."""
    unverified: Result | None = None

    def run_and_verify(plan: Plan) -> tuple[Result, Plan]:
        nonlocal unverified
        unverified = None
        unverified = result = _run(call, plan, is_plain_call)
        if _has_underflowed(call, result):
            raise Underflow
        return _verified(call, plan, result, is_plain_call), plan

    with explaining_errors(call):
        try:
            result, plan = with_retries(call, plan, run_and_verify, may_skip=is_plain_call)
            if call.task.minibatches:
                result = minibatches.on_all_data(call, plan, result)
        except BaseException as error:
            if unverified:
                vars(error).setdefault("result", _interrupted(unverified))
            raise
    return call.presented(result), plan


def with_retries(call: Call, plan: Plan | None, use: Callable[[Plan], T], *, may_skip: bool) -> T:
    """Stage the call, and use the plan. Whenever verification refutes it, try a slower path.

    Every such retry is made here. A plan avoids the faults that it is staged with, so this ends.
    """
    # The shortcut past the recording would run a cost on all of its data, or NumPy code on tensors.
    task = call.task
    may_skip &= not (task.is_sampled or call.request.expected or task.in_python or task.training)
    faults = NO_FAULTS
    interrupt: Callable[[], None] | None = functools.partial(conversion.interrupt, call)
    while True:
        try:
            if plan is None:
                began = time.perf_counter()
                token = on_meeting.set(interrupt)
                try:
                    plan = call.stage(faults, may_skip=may_skip)
                finally:
                    on_meeting.reset(token)
                    call.compile_time += time.perf_counter() - began
            return use(plan)
        except Refuted as refuted:
            plan, faults = None, refuted.faults
            call.diagnostics.clear()
        except NotSparse as why:
            plan, call.task = None, retreat(call.task, why)
            for doubt in doubts_about(why):
                warn_of_doubt(doubt)
                call.note([doubt])
        except Underflow:
            plan, call.task = None, replace(call.task, may_underflow=True)
        except conversion.MetNumpy:
            interrupt = None
            conversion.reconsider(call, has_raised=False)
        except Exception as error:
            may_help = conversion.may_help(error, call, has_met_numpy=interrupt is None)
            if not (may_help and conversion.reconsider(call, has_raised=True)):
                raise
            plan = None


def _run(call: Call, plan: Plan, is_plain_call: bool) -> Result:
    if plan.is_random and not call.task.is_sampled:
        call.instance = call.instance.without_tolerance(call.task.method)
    begun, call.begun = call.begun, None
    if begun is None and (direct := Direct.of(call, plan)):
        begun = direct.run(leaves(call.instance.inputs.start), plan.inputs(call.instance))
        if isinstance(begun, Result):
            return begun
    began = begun.began if begun else time.perf_counter()
    saved, after_callback = call.checkpoint, None
    with contextlib.ExitStack() as stack:
        before = checkpoints.before_resuming(call, plan, saved) if saved else None
        run = stack.enter_context(contextlib.closing(begun)) if begun else call.begin(plan, stack)
        if call.request.update_buffers or call.request.take_edit or call.task.training:
            run = ModelRun(call, plan, run, stack)
            after_callback = run.follow_edit
        saver = functools.partial(checkpoints.saver, call, run)
        loop = HostLoop(call, run, plan.executable.name, began, saver)
        if saved and before:
            loop.keep(checkpoints.resume(call, saved, run, before))
        if is_plain_call and Needs.NOISE in call.task.needs and needs_rechecks(call, plan):
            loop.add(Rechecks(call, plan, run, loop))
        return loop.to_end(functools.partial(_observers, call), after_callback)


def _has_underflowed(call: Call, result: Result) -> bool:
    if (has_failed := result.status == Status.NONFINITE) is False or call.task.may_underflow:
        return False
    return bool(has_underflowed(has_failed, result.cost, result.gradient_norm).any())


def _observers(call: Call, loop: HostLoop) -> list[Observer]:
    options, observers = call.options, list[Observer]()
    if (path := options.checkpoint) is not None:
        observers += [checkpoints.CheckpointWriter(path, options.checkpoint_interval, loop.result)]
    return observers + displays_for(options, call.instance.limits)


def _verified(call: Call, plan: Plan, result: Result, is_plain_call: bool) -> Result:
    """The result, with any doubt about it. Raises `Refuted` if a slower path would mend it."""
    task = call.task
    if not task.check or task.share:  # one rank cannot evaluate the whole cost
        return result
    if call.options.callback and (doubt := conversion.changed_data(call)):
        warn_of_doubt(doubt)
        return replace(result, diagnostics=(*result.diagnostics, doubt))
    instance, own = call.suspect(result)
    has_stalled = own.status is Status.STALLED
    if not (is_plain_call or has_stalled or plan.runs_python or plan.wrong_gradient):
        return result

    def first_cost() -> torch.Tensor:
        return own.history.cost[:1]

    def own_cost(cost: torch.Tensor, point: Tree) -> torch.Tensor:
        is_penalised = Needs.NONSMOOTH in task.needs
        return without_penalty(cost, task, instance, point) if is_penalised else cost

    may_change = is_plain_call and call.options.callback is not None and plan.is_cost_recorded
    is_known = may_change and len(first_cost()) and not (call.checkpoint or call.request.buffers)
    is_known = is_known and not call.has_followed_data
    then = own_cost(first_cost()[0], instance.inputs.start) if is_known else None
    if then is not None and (doubt := changed_cost(task, instance, plan, then)):
        warn_of_doubt(doubt)
        return replace(result, diagnostics=(*result.diagnostics, doubt))
    if own.status is Status.NONFINITE:
        return result
    flags = own.converged, has_stalled, bool(call.request.buffers)
    end = Ending(own.point, own_cost(own.cost, own.point), first_cost, own.violation, *flags)
    if doubt := verify_result(task, instance, plan, end, is_plain_call=is_plain_call):
        diagnostics = tuple(dict.fromkeys([*result.diagnostics, doubt]))
        message = f"{result.message} {doubt.message}"
        return replace(result, message=message, diagnostics=diagnostics)
    has_own_limit = call.options.max_iterations is not None or call.options.stop is not None
    has_run_out = own.status is Status.MAX_ITERATIONS and not has_own_limit
    if (has_stalled or has_run_out) and is_at_kink(task, instance, plan, own.point):
        return replace(result, message=result.message + KINK)
    return result


def _interrupted(result: Result) -> Result:
    status: Status | torch.Tensor = Status.STOPPED
    if isinstance(result.status, torch.Tensor):
        status = torch.full_like(result.status, Status.STOPPED)
    message = "Interrupted before the result could be checked."
    return replace(result, status=status, message=message)


class explaining_errors(contextlib.AbstractContextManager[None]):
    """Lets exceptions pass as themselves, with notes, and with any result so far.

    With or without one, it leaves no stand-in among the user's variables.
    """

    def __init__(self, call: Call) -> None:
        self._call = call

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._call.instance.arguments.hidden:
            conversion.release(self._call)
        if error is None:
            return
        add_notes(error, self._call.instance.like, gives_numpy=self._call.gives_numpy)
        conversion.add_advice(error, self._call)
        if isinstance(error, KeyboardInterrupt):
            vars(error).setdefault("result", None)
        if isinstance(result := getattr(error, "result", None), Result):
            vars(error)["result"] = self._call.presented(result)
