"""From the program of one instance to that of a batch."""

import dataclasses

import torch

from ...compiler import Instances, batch_back_end
from ...helpers.slow_path import step_down
from ...helpers.trees import leaves
from ..building import programs
from ..building.ready import Ready
from ..calls.call import Call, Many

_LOOPED = "the instances are solved one after another"
_REMEDY = "Keep each instance's data in dense tensors, and its values in torch."


def spread(call: Call, ready: Ready) -> Ready:
    """Gives `ready` its batched executable, unless only a loop over the instances will do."""
    if call.many is None or ready.runs_python:  # whose slow path has been reported
        return ready
    assert ready.compiled is not None and ready.captures is not None
    compiled, options, many = ready.compiled, call.options, call.many
    if not (obstacle := _obstacle(many, ready)):
        inputs = [*leaves(many.inputs), *ready.captures.inputs(many.arguments)]
        own = {id(x) for x in leaves([many.inputs.start, many.inputs.given, many.args.own])}
        is_batched = tuple(id(tensor) in own for tensor in inputs)
        instances = Instances(many.size, is_batched, options.logs_instances)
        outcome = compiled.batches.get(instances) or batch_back_end(
            options.backend,
            compiled.program,
            compiled.executable,
            instances,
            inputs,
            fuse=options.fuse,
        )
        if not isinstance(outcome, str):
            if instances not in compiled.batches:
                compiled.batches = {instances: outcome}  # only the latest, since it holds buffers
                programs.weigh_again(compiled)
            ready = dataclasses.replace(ready, batched=outcome, instances=instances, _reported=0)
            ready.report_step_downs(options.strict)
            return ready
        obstacle = f"The solve {outcome}, which only the native back end can do in a batch."
    step_down([(obstacle, _LOOPED)], ready.said, strict=options.strict)
    ready.notes.append(obstacle)
    return ready


def _obstacle(many: Many, ready: Ready) -> str | None:
    assert ready.captures is not None
    if not all(isinstance(x, torch.Tensor) and x.layout is torch.strided for x in many.args.own):
        return f"A batched entry of args is sparse, or is a NumPy array. {_REMEDY}"
    own = set(map(id, many.args.own))
    tensors = enumerate(many.arguments.tensors)
    if any(index in ready.captures.consulted and id(x) in own for index, x in tensors):
        return (
            "Python reads values that differ between instances, as an if or a boolean index does, "
            f"and torch.distributions without validate_args=False. {_REMEDY}"
        )
    return None
