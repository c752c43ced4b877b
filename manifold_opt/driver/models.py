"""The run of `mo.fit`, which keeps a model and the solver's state in step.

solve.py wraps a run in a `ModelRun` if the request has buffers to update, sparse embeddings, or a
callback that may write to the model.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ..compiler import Run, Snapshot
from ..helpers.trees import Tree, map_leaves
from ..method.outer_loop import BestSoFar, Outcome, Progress, judged_anew
from ..method.training import accepted_point, evaluated_again
from ..problem import Needs, Problem
from ..problem.bound import bound_to
from ..problem.functions import Arguments
from ..staging.plan import Plan
from .call import Call
from .minibatches import LoaderCall, args_of_last_step, evaluate_in_python
from .result import History


class ModelRun:
    def __init__(self, call: Call, plan: Plan, run: Run, stack: contextlib.ExitStack) -> None:
        """`stack` closes `run`, and will close any run that takes its place."""
        self._call, self._plan, self._stack = call, plan, stack
        self._run = self._first = run
        self._rows: list[Tensor] = []
        self._is_stochastic = Needs.NOISE in call.task.needs
        stack.callback(self.close)

    def advance(self, steps: int) -> Tensor:
        """If the host must update the buffers, it takes one step at a time."""
        update = self._call.request.update_buffers
        if update is None:
            return self._run.advance(steps)
        self._rows.append(self._run.advance(0))
        if steps and self.running():
            if self._is_stochastic:
                # As in torch.optim, the forward pass that gave the gradient updates the buffers.
                progress = self.snapshot().state
                state, args = progress.state, args_of_last_step(self._call, progress.state)
                if (state.is_accepted or not state.steps) and update(state.iterate.point, args):
                    self._read_data_again(progress)
            self._rows.append(row := self._run.advance(1))
            if not self._is_stochastic and History([row]).step_size.item() > 0:
                update(self.outputs().point, self._call.instance.arguments.values)
        rows, self._rows = torch.cat(self._rows), []
        return rows

    def follow_edit(self) -> None:
        """Go on from whatever the callback has just written to the model."""
        take_edit = self._call.request.take_edit
        if not (take_edit and (edit := take_edit())):
            return
        self._call.has_followed_data |= edit.changes_data
        progress: Progress = self.snapshot().state
        old: Any = progress.state
        scale = progress.scale
        if training := self._call.task.training:
            accepted = accepted_point(training, old.iterate.point, old.model)
            old = old._replace(iterate=old.iterate._replace(point=accepted))
        point = old.iterate.point if edit.point is None else edit.point
        if self._is_stochastic:
            new: Any = self._moved(old, point)
            if edit.changes_data:
                self._read_data_again(progress)
        else:
            # What the method has learnt, such as curvature, was of another place or another cost.
            first = self._start_again(point, progress)
            new, scale = first.state, first.scale
            new = new._replace(evaluations=map_leaves(torch.add, old.evaluations, new.evaluations))
        roundoff = 16 * torch.finfo(old.iterate.cost.dtype).eps * old.iterate.cost.abs()
        is_new = edit.point is not None or bool(training and training.buffers)
        if is_new or not (new.iterate.cost - old.iterate.cost).abs() <= roundoff:
            failure = torch.where(new.iterate.is_finite, 0, Outcome.NONFINITE_START.value)
            records = BestSoFar.of_start(new.iterate)
            progress = progress._replace(state=new, records=records, outcome=failure, scale=scale)
            progress = judged_anew(progress, self._call.instance.limits, self._call.task.needs)
        self._run.load(progress, progress.outcome == 0)

    def _moved(self, state: Any, point: Tree) -> Any:
        """The moments and the place in the data stay, as they do with torch.optim."""
        call = self._call
        instance = call.instance._replace(arguments=Arguments(args_of_last_step(call, state)))
        task, plan = call.task, self._plan
        momentum = task.manifold.transport(state.iterate.point, point, state.momentum)
        state = state._replace(momentum=momentum, evaluations=state.evaluations.plus(1))
        if task.training is None:
            return state._replace(iterate=evaluate_in_python(task, instance, plan, point))
        oracle = task.oracle(instance, plan.faults)
        with torch.inference_mode(False), plan.undoing_writes:
            problem = Problem(task.manifold, oracle, task.hessian, training=task.training)
            return evaluated_again(problem, state, point)

    def _read_data_again(self, progress: Progress) -> None:
        """A program reads its data once, as it starts. A DataLoader's starts on each step."""
        if not isinstance(self._call, LoaderCall):
            self._start_again(progress.state.iterate.point, progress)

    def _start_again(self, point: Tree, progress: Progress) -> Progress:
        """Gives the first progress at `point`, by a new run that then takes on `progress`."""
        call = self._call
        instance = call.instance._replace(inputs=call.instance.inputs._replace(start=point))
        if not self._plan.suits(instance.arguments):
            self._plan = call.stage_for(instance, self._plan)
            call.note(self._plan.diagnostics)
            live = self._plan.reporting(call.task.oracle(instance, self._plan.faults), call.note)
            self._stack.enter_context(bound_to(live, point))
        with contextlib.ExitStack() as unless_begun:
            run = unless_begun.enter_context(contextlib.closing(self._plan.start(instance)))
            run.advance(0)
            first: Progress = run.snapshot().state
            run.load(progress, progress.outcome == 0)
            unless_begun.pop_all()
        self.close()
        self._run = run
        return first

    def undelivered_rows(self) -> list[Tensor]:
        return [*self._rows, *self._run.undelivered_rows()]

    def running(self) -> bool:
        return self._run.running()

    def outputs(self) -> Tree:
        """It also gives the model those buffers that the program has updated."""
        outputs = self._run.outputs()
        if (training := self._call.task.training) is None:
            return outputs
        for buffer, value in zip(training.buffers, outputs.model.buffers, strict=True):
            buffer.data.copy_(value)
        return outputs._replace(point=accepted_point(training, outputs.point, outputs.model))

    def snapshot(self) -> Snapshot:
        return self._run.snapshot()

    def load(self, state: Tree, running: Tensor) -> None:
        self._run.load(state, running)

    def close(self) -> None:
        run, self._run = self._run, self._first
        if run is not self._first:
            run.close()
