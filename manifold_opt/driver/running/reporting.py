"""From a run, as it stands, to a `Result`."""

import functools
import operator
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ...compiler import Run
from ...helpers.trees import map_leaves
from ..building.ready import Ready
from ..calls.call import Call
from ..calls.starting_point import finite_instances, require_on_manifold
from ..checkpoints.resuming import saver
from ..history import History
from ..limits import Limits
from ..options import Options
from ..outer_loop import Outcome, Outputs
from ..result import Result, Status, tally
from ..task import Task
from ..verdict import STATUS, message


class Reporter:
    def __init__(self, task: Task, call: Call, ready: Ready) -> None:
        self.task, self.call, self._ready = task, call, ready
        self._began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def history(self, rows: list[Tensor], iterations: Tensor) -> History:
        if not (self.call.many and self.call.saved):
            return History(rows)
        return History(rows, (self.call.saved.tensors["progress.iterations"], iterations))

    def result(self, run: Run, rows: list[Tensor], on_host: Outcome | Tensor) -> Result:
        """`on_host` is why the host has ended the solve, if the program has not."""
        task, call, outputs = self.task, self.call, run.outputs()
        history = self.history(rows, outputs.iterations)
        status: Status | Tensor
        if call.many:
            outcomes = torch.where(outputs.outcome == 0, on_host, outputs.outcome)
            self._require_on_manifold(outcomes)
            status = outcomes.new_tensor([STATUS[outcome] for outcome in Outcome])[outcomes]
            # A result is pickled with these, so they hold nothing of the user's.
            numbers = outputs._replace(point=(), outcome=outcomes)
            limiting = Options(epochs=call.options.epochs, max_time=call.options.max_time)
            message_of = functools.partial(_message_of, numbers, call.limits, limiting)
            text = summary(status, message_of)
        else:
            outcome, message_of = Outcome(outputs.outcome.item() or int(on_host)), None
            if outcome is Outcome.OFF_MANIFOLD:
                require_on_manifold(task.manifold, call.inputs.start, is_off=True)
            status, text = STATUS[outcome], message(outcome, outputs, call.limits, call.options)
        return Result(
            point=outputs.point,
            cost=outputs.cost,
            gradient_norm=outputs.gradient_norm,
            iterations=outputs.iterations,
            status=status,
            message=text,
            history=history,
            evaluations=outputs.evaluations,
            multipliers=outputs.report.get("multipliers"),
            violation=outputs.report.get("violation"),
            backend=self._ready.whole.name,
            time=self.seconds,
            compile_time=0.0,
            _saved=saver(task, call, run, history),
            _message_of=message_of,
        )

    def _require_on_manifold(self, outcomes: Tensor) -> None:
        """A NaN may be an earlier failure, but a finite start that is off is a mistake."""
        if (is_off := outcomes == Outcome.OFF_MANIFOLD).any():
            is_off &= finite_instances(self.call.whole.inputs.start)
            for index in is_off.nonzero()[:1, 0].tolist():
                start, name = self.call.at_instance(index).inputs.start, f"Instance {index} of x0"
                require_on_manifold(self.task.manifold, start, name, is_off=True)


def _message_of(outputs: Outputs, limits: Limits, options: Options, index: int) -> str:
    own = map_leaves(operator.itemgetter(index), outputs)
    return message(Outcome(int(own.outcome)), own, limits, options)


def summary(statuses: Tensor, message_of: Callable[[int], str]) -> str:
    """With the message of the first instance of each kind that has not converged."""
    counts = tally(statuses)
    sentences = [f"{counts.pop(Status.CONVERGED, 0)} of {len(statuses)} instances converged."]
    for status in counts:
        index = int((statuses == status).nonzero()[0])
        sentences.append(f"Instance {index}: {message_of(index)}")
    return "\n".join(sentences)
