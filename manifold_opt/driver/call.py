"""One prepared call: the start, the data and the limits of a single problem.

solve.py makes a `Call` from a request and x0, and gets from it a plan, a run and a verdict. A batch
(batches.py) and a DataLoader (minibatches.py) are subclasses, which wrap the steps that differ.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence, Sized
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

from ..compiler import Run
from ..helpers.diagnostics import Diagnostic, SlowPathWarner
from ..helpers.matmul_precision import users_thread_modes
from ..helpers.precision import PRECISION
from ..helpers.trees import Tree, leaves, map_leaves, to_numpy
from ..manifolds import Manifold
from ..manifolds.box import Box, bounds_of
from ..manifolds.internal import conform_point, random_points
from ..manifolds.real_view import RealView, joined, split
from ..method.outer_loop import ON_MINIBATCHES, PATIENCE, WITH_PENALTY, Limits, Outcome, Outputs
from ..method.settings import MAX_COUNT, Fixed, count
from ..method.stop import limits_of
from ..problem import Needs
from ..problem.bound import bound_to
from ..problem.functions import Arguments
from ..staging.plan import Plan
from ..staging.stage import stage
from ..staging.task import Faults, Instance, Task, require_on_manifold
from .checkpoint_format import Checkpoint
from .options import Options, Request
from .report import STATUS, Verdict, message
from .result import History, Result

T = TypeVar("T")

_DEFAULT_ITERATIONS = 1000
_PROXIMAL_ITERATIONS = 10_000  # each is one evaluation, and rejected ones count
_PATIENCE = Fixed(PATIENCE)
_PROXIMAL_PATIENCE = Fixed(10 * PATIENCE)  # its long steps raise the gradient for a while


class OneProcess:
    """Who takes part in a solve. groups.py has the same for the ranks of a process group."""

    are_many = False

    def from_first(self, function: Callable[[], T]) -> T:
        return function()

    def enter(self, call: "Call", plan: Plan, stack: contextlib.ExitStack) -> None:
        """Before a run begins. `stack` is closed after it."""

    def agree(self, steps: int, outcome: Any, run: Run) -> tuple[int, Any]:
        """On how many steps to take next, and on whether the host ends the solve."""
        return steps, outcome


@dataclasses.dataclass(eq=False)
class Call:
    request: Request
    task: Task
    instance: Instance  # what runs
    gives_numpy: bool
    warner: SlowPathWarner  # which all calls of a compiled solve share
    processes: OneProcess
    checkpoint: Checkpoint | None  # to resume from
    diagnostics: dict[Diagnostic, None] = dataclasses.field(default_factory=dict)  # for the result
    compile_time: float = 0.0
    has_followed_data: bool = False  # that a callback of `fit` has changed
    begun: Any = None  # the first run, if a compiled solve has begun it before it made this call

    @property
    def options(self) -> Options:
        return self.request.options

    def at(self, index: int) -> Instance:
        """One of the problems that the call solves."""
        return self.instance

    @property
    def example(self) -> Instance:
        """The one that is recorded and verified."""
        return self.instance

    @property
    def own_args(self) -> Sequence[Any]:
        """Those that `take_args` replaces."""
        return self.instance.arguments.originals

    def take_args(self, args: Sequence[Any]) -> None:
        """In place of its own, with a hidden entry at their end."""
        self.instance = self.instance._replace(arguments=Arguments(args))

    # Staging.

    def stage(self, faults: Faults, *, may_skip: bool) -> Plan:
        return stage(self.task, self.example, faults, self.warner, may_skip=may_skip)

    def stage_for(
        self, instance: Instance, plan: Plan, in_python: Diagnostic | None = None
    ) -> Plan:
        """During a run, for other data than `plan` suits. What that has verified is trusted."""
        began, in_python = time.perf_counter(), in_python or self.task.in_python
        task = dataclasses.replace(self.task, check=False, in_python=in_python)
        new = stage(task, instance, plan.faults, self.warner)
        self.compile_time += time.perf_counter() - began
        return new

    # Running.

    def begin(self, plan: Plan, stack: contextlib.ExitStack) -> Run:
        """The run can be used until `stack` is closed."""
        if plan.runs_python:
            live = plan.reporting(self.task.oracle(self.at(0), plan.faults), self.note)
            stack.enter_context(bound_to(live, self.instance.inputs.start))
        self.processes.enter(self, plan, stack)
        run = self.start(plan)
        stack.callback(run.close)
        self.note(plan.diagnostics)
        return run

    def start(self, plan: Plan) -> Run:
        if plan.compiled is None:  # its first evaluation would come before the program's own test
            require_on_manifold(self.task.manifold, self.instance.inputs.start)
        return plan.start(self.instance)

    def first_state(self, plan: Plan) -> Any:
        """The method's state before any step."""
        with contextlib.ExitStack() as stack:
            run = self.begin(plan, stack)
            run.advance(0)
            return run.snapshot().state.state

    def note(self, diagnostics: Sequence[Diagnostic]) -> None:
        if diagnostics:
            self.warner.warn(diagnostics)
            self.diagnostics |= dict.fromkeys(diagnostics)

    def kept(self, rows: Tensor) -> Tensor:
        """What the history keeps of new rows of the log."""
        return rows

    def displayed(self, rows: Tensor) -> Tensor:
        return rows

    def position(self) -> dict[str, Tree]:
        """Where it stands in its data, for a checkpoint."""
        return {}

    def seek(self, checkpoint: Checkpoint) -> None:
        """To that position."""

    # Reporting.

    def history(self, rows: list[Tensor], iterations: Tensor) -> History:
        return History(rows)

    def verdict(self, outputs: Outputs, on_host: Outcome | Tensor) -> Verdict:
        """`on_host` is why the host has ended the solve, if the program has not."""
        outcome = Outcome(int(outputs.outcome.item() or on_host))
        if outcome is Outcome.OFF_MANIFOLD:
            require_on_manifold(self.task.manifold, self.instance.inputs.start, is_off=True)
        circumstances = self.instance.limits, self.options, self.task.has_components
        return STATUS[outcome], message(outcome, outputs, *circumstances), None

    def suspect(self, result: Result) -> tuple[Instance, Result]:
        """The problem whose result is verified, and that result."""
        return self.instance, result

    def presented(self, result: Result) -> Result:
        """With a point of the kind that the user gave."""
        point = result.point if isinstance(result.point, Tensor) else joined(result.point)
        point = to_numpy(point) if self.gives_numpy else point
        return result if point is result.point else dataclasses.replace(result, point=point)


def limits_for(request: Request, task: Task, dtype: torch.dtype) -> Limits:
    options, has_gradient = request.options, Needs.GRADIENT in task.needs
    tests_gradient = options.stop is not None and list(limits_of(options.stop, "gradient_norm"))
    if tests_gradient and (task.is_sampled or not has_gradient):
        raise ValueError(
            "stop tests the gradient's norm, which this solve never has on all the data. "
            "Use another criterion, such as mo.stop.iterations."
        )
    is_replaced = options.stop is not None or (
        has_gradient and options.min_gradient_norm is not None
    )
    return Limits(
        _max_iterations(task, options),
        ON_MINIBATCHES if task.is_sampled else tolerance(task, options, dtype),
        int(request.keeps_own_test or not is_replaced),
        options.stop,
        _seed(options.generator) if task.is_random else 0,
        _PROXIMAL_PATIENCE if Needs.NONSMOOTH in task.needs else _PATIENCE,
    )


def tolerance(task: Task, options: Options, dtype: torch.dtype) -> float:
    if options.min_gradient_norm is not None:
        return float(options.min_gradient_norm)
    if Needs.PENALTY in task.needs:
        return WITH_PENALTY
    is_replaced = options.stop is not None or task.needs & (Needs.RESIDUALS | Needs.NONSMOOTH)
    return 0.0 if is_replaced else PRECISION[dtype].min_gradient_norm


def _max_iterations(task: Task, options: Options) -> int:
    if options.max_iterations is not None:
        return count("max_iterations", options.max_iterations, least=0)
    if options.epochs is None:
        default = _PROXIMAL_ITERATIONS if Needs.NONSMOOTH in task.needs else _DEFAULT_ITERATIONS
        return default if options.stop is None else MAX_COUNT
    if options.data is None:
        total, size = task.minibatches or (1, 1)
    elif isinstance(options.data, Sized):
        total, size = len(options.data), 1
    else:
        raise TypeError("epochs needs data that has a length. Pass max_iterations instead.")
    if (steps := options.epochs * total / size) > MAX_COUNT:
        raise ValueError(
            f"epochs={options.epochs:g} would be {steps:.3g} steps, and a solve can count only to "
            f"{MAX_COUNT:.3g}. To run without a limit, pass max_iterations=math.inf."
        )
    return math.ceil(steps)


def _seed(generator: torch.Generator | None) -> int:
    device = generator.device if generator else "cpu"
    return int(torch.randint(MAX_COUNT, (), generator=generator, device=device))


def starting_point(
    manifold: Manifold,
    x0: Tree | None,
    options: Options,
    like: Tensor | None = None,
    counts: tuple[int, ...] = (),
) -> Tree:
    """`x0` as contiguous tensors of one dtype and device, or else a random point.

    What has no float dtype of its own, as integers and lists, follows the other parts, or `like`.
    """
    manifold = manifold.complex if isinstance(manifold, RealView) else manifold
    if manifold.has_complex_points and options.dtype is not None:
        options = dataclasses.replace(options, dtype=options.dtype.to_real())
    if x0 is None:
        x0 = random_start(manifold, options, counts)
    start = map_leaves(_plain, conform_point(manifold, x0, "x0", counts))
    if not isinstance(x0, Tensor) or not x0.is_floating_point():
        start = _with_common_type(start, x0, options, like)
    if manifold.has_complex_points:
        start = map_leaves(_plain, split(start))
    first, *others = leaves(start)
    if first.dtype not in PRECISION:
        raise TypeError(
            f"x0 must be float64 or float32, but is {first.dtype}. Convert it, as with .double()."
        )
    for other in others:
        if other.dtype != first.dtype or other.device != first.device:
            raise TypeError(
                f"The parts of x0 must share a dtype and a device, but one is {first.dtype} on "
                f"{first.device} and another {other.dtype} on {other.device}. "
                "Convert them with .to()."
            )
    wrong_device = (
        options.device is not None and torch.device(options.device).type != first.device.type
    )
    if options.dtype not in (None, first.dtype) or wrong_device:
        raise ValueError(
            f"x0 is {first.dtype} on {first.device}, and the solve follows x0. dtype= and device= "
            "are for a random start: leave them out, and convert x0 with .to()."
        )
    return start


def is_numpy(x0: Tree | None) -> bool:
    return not isinstance(x0, Tensor) and isinstance(next(iter(leaves(x0)), None), numpy.ndarray)


def random_start(manifold: Manifold, options: Options, counts: tuple[int, ...]) -> Tree:
    dtype = options.dtype or torch.float64
    dtype = dtype.to_real() if manifold.has_complex_points else dtype
    if dtype not in PRECISION:
        raise TypeError(f"dtype must be torch.float64 or torch.float32, but is {dtype}.")
    device = users_device(options)
    if counts:
        point = random_points(manifold, counts, options.generator, dtype, device)
    else:
        point = manifold.random_point(generator=options.generator, dtype=dtype, device=device)
    if options.bounds is None:
        return point
    return Box(manifold, *bounds_of(manifold, options.bounds, dtype, device)).random_inside(point)


def users_device(options: Options) -> torch.device | str | None:
    """For a start that has no device of its own."""
    return users_thread_modes().device if options.device is None else options.device


def _with_common_type(start: Tree, x0: Tree, options: Options, like: Tensor | None) -> Tree:
    given = [leaf for leaf in leaves(x0) if isinstance(leaf, Tensor)]
    floats = [x.dtype.to_real() for x in given if x.is_floating_point() or x.is_complex()]
    fallback = like.dtype if like is not None else options.dtype or torch.float64
    dtype = next(iter(floats), fallback)
    device = given[0].device if given else users_device(options) if like is None else like.device

    def converted(part: Tensor, original: Any) -> Tensor:
        has_own = hasattr(original, "dtype") and (part.is_floating_point() or part.is_complex())
        part = part if has_own else part.to(dtype.to_complex() if part.is_complex() else dtype)
        return part if isinstance(original, Tensor) else part.to(device)

    return map_leaves(converted, start, x0)


def _plain(tensor: Tensor) -> Tensor:
    if tensor.requires_grad or not tensor.is_contiguous() or tensor.is_neg():
        return tensor.detach().resolve_neg().contiguous()
    return tensor
