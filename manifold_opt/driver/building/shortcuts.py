"""Lets a plain call skip its recording when its functions do just what they did before.

Recording sees every op of every derivative, and would take longer than a small solve does.
"""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from ...compiler import Fingerprint, counters, fingerprint
from ...helpers.matmul_precision import users_mode
from ...helpers.recent import Key
from ...helpers.trees import Tree, leaves, map_leaves
from ...problem.functions import ARITY, Hessian
from ..batches.spreading import spread
from ..calls.call import Call
from ..task import Task
from . import programs
from .build import build
from .captures import Captures
from .programs import Compiled
from .ready import Ready


@dataclass(frozen=True)
class _Shortcut:
    compiled: weakref.ref[Compiled]  # the cache of programs decides how long it lives
    numbers: Tensor
    sources: list[int | Tensor]  # each captured tensor: its place in a fingerprint, or a constant
    hessian: Hessian
    magnitude: float


def build_or_reuse(task: Task, call: Call) -> Ready:
    if task.is_sampled:  # a fingerprint would run the cost on all the data
        return build(task, call)
    # A first call, and code that had no shortcut the last time, spare the extra run.
    site = task.cost_code, task.choices
    mark = _fingerprint(task, call) if programs.shortcuts.get(site) else None
    key = Key(site, mark.key, users_mode()) if mark else None
    if mark and (ready := _reuse(programs.shortcuts.get(key), mark)):
        return spread(call, ready)
    ready = build(task, call)
    captures = ready.captures
    is_plain = not (
        ready.notes or ready.runs_python or ready.may_evade_autograd or ready.doubts_gradient
    )
    is_plain = is_plain and bool(task.choices and captures and captures.is_self_contained)
    programs.shortcuts.put(site, is_plain)
    if is_plain and mark and captures and ready.compiled:
        sources = _sources(captures, mark)
        if sources is not None:
            compiled = weakref.ref(ready.compiled)
            shortcut = _Shortcut(
                compiled, captures.numbers, sources, ready.hessian, ready.magnitude
            )
            programs.shortcuts.put(key, shortcut)
    return ready


def _fingerprint(task: Task, call: Call) -> Fingerprint | None:
    start, arguments = call.inputs.start, call.arguments

    def run_each_function() -> Tree:
        results = [f(*copies[name], *arguments.values) for name, f in functions.items()]
        return [*results, schedule(step)] if schedule else results

    functions = {name: f for name, f in vars(task.functions).items() if callable(f)}
    schedule = functions.pop("schedule", None)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            # Copies, which a function may change in place.
            copies = {name: map_leaves(torch.clone, [start] * ARITY[name]) for name in functions}
            step = leaves(start)[0].new_zeros(()) if schedule else ()
            return fingerprint(run_each_function, leaves([copies, step]), arguments.tensors)
    except Exception:  # the recording will raise it, unless it came of x requiring no grad
        return None


def _sources(captures: Captures, mark: Fingerprint) -> list[int | Tensor] | None:
    """None unless the recording and the fingerprint agree on what the functions capture."""
    places = {id(tensor): position for position, tensor in enumerate(mark.captured)}
    sources: list[int | Tensor] = []
    for tensor in captures.tensors:
        if id(tensor) not in places and id(tensor) not in captures.literals:
            return None
        sources.append(places.get(id(tensor), tensor))
    # A tensor that the recording did not meet is new on each run, as one from from_numpy is.
    return sources if places.keys() <= set(map(id, captures.tensors)) else None


def _reuse(shortcut: _Shortcut | None, mark: Fingerprint) -> Ready | None:
    if shortcut is None or (compiled := shortcut.compiled()) is None:
        return None
    programs.compiled.get(compiled.key)  # which counts as a use
    counters["memory_hits"] += 1
    tensors = [mark.captured[s] if isinstance(s, int) else s for s in shortcut.sources]
    return Ready(
        executable=compiled.executable,
        compiled=compiled,
        captures=Captures(shortcut.numbers, tensors),
        hessian=shortcut.hessian,
        magnitude=shortcut.magnitude,
    )
