"""The cache in memory, and the account of why anything was compiled again."""

import functools
import itertools
import logging
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from ...compiler import Executable, Instances, Operation, Program, Tape, cache
from ...helpers.matmul_precision import users_mode
from ...helpers.recent import Recent
from ...helpers.slow_path import RecompileWarning, warn_user
from ...problem.recorded import RecordedOracle
from ..safety.concessions import at
from ..settings import structure
from ..task import Task

MAX_PROGRAMS = 32
MAX_BYTES = 2**30
_TOO_MANY_COMPILATIONS = 6

_log = logging.getLogger("manifold_opt")


@dataclass(eq=False)
class Compiled:
    key: Hashable
    program: Program
    executable: Executable
    batches: dict[Instances, Executable] = field(default_factory=dict)

    def suits(self, numbers: list[float]) -> bool:
        baked = self.program.baked_numbers
        return all(float(numbers[position]).hex() == baked[position] for position in baked)

    @functools.cached_property
    def has_float32(self) -> bool:
        """Only then can torch's precision for float32 products matter."""
        values = (value for node in self.program.body.walk() for value in node.outputs)
        return any(value.dtype in (torch.float32, torch.complex64) for value in values)

    def share_of_cache(self) -> float:
        held = sum(each.held_bytes for each in (self.executable, *self.batches.values()))
        return max(1 / MAX_PROGRAMS, held / MAX_BYTES)


@dataclass
class _History:
    settings: dict[str, str]
    steps: list[str]
    compilations: int


compiled: Recent[Compiled] = Recent(1, Compiled.share_of_cache)
shortcuts: Recent[Any] = Recent(2 * MAX_PROGRAMS)
_histories: Recent[_History] = Recent(MAX_PROGRAMS)


def weigh_again(program: Compiled) -> None:
    """After it has come to hold more memory, which may push others out."""
    if compiled.get(program.key) is program:
        compiled.put(program.key, program)


def forget_programs() -> None:
    for kept in (compiled, shortcuts, _histories):
        kept.clear()


def clear_cache() -> None:
    """Empty the compile cache, in memory and on disk. Compiled solves that you hold still work."""
    forget_programs()
    cache.prune(0)


def note_compilation(task: Task, oracle: RecordedOracle, dtype: object) -> None:
    """Log what has changed since this cost was last compiled, and warn if that keeps happening."""
    settings = {
        "the manifold": repr(task.manifold),
        "the solver": type(task.method).__name__,
        "the solver's choices": repr(structure((task.method, task.options.stop))),
        "the dtype": str(dtype),
        "the precision of float32 products": str(users_mode()),
        "the Hessian": task.hessian.value,
        "the back end": task.options.backend,
    }
    places = oracle.recorder.memory.captured_places
    steps = [f"data of shape {place.shape} and {place.dtype}" for place in places]
    for function in oracle.tapes.values():
        assert isinstance(function.tape, Tape)
        steps += [_describe(entry, oracle) for entry in function.tape.entries[:10_000]]
    before, count = _histories.get(task.cost_code), 1
    if before is None:
        _log.info("Compiled %s on %s.", _name(task), task.manifold)
    elif changed := [name for name in settings if settings[name] != before.settings[name]]:
        name = changed[0]
        change = f"{name} was {before.settings[name]}, and is {settings[name]}"
        _log.info("Compiled %s again: %s.", _name(task), change)
    else:
        pairs = itertools.zip_longest(before.steps, steps, fillvalue="nothing")
        change = next(
            (f"it had {old}, and now has {new}" for old, new in pairs if old != new),
            "an index, an exponent or the layout of a tensor has changed",
        )
        _log.info("Compiled %s again: %s.", _name(task), change)
        if (count := before.compilations + 1) == _TOO_MANY_COMPILATIONS:
            warn_user(
                f"{_name(task)} has been compiled {count} times for {task.manifold}. This time "
                f"{change}. Keep shapes fixed, by padding or by weights of 0, and pass indices as "
                "tensors. backend='replay' needs no compiler.",
                RecompileWarning,
            )
    _histories.put(task.cost_code, _History(settings, steps, count))


def _describe(entry: Any, oracle: RecordedOracle) -> str:
    if not isinstance(entry, Operation):
        return f"a scan of {entry.length} steps"
    shapes = [place.shape for place in entry.outputs if place is not None]
    return f"{entry.operator.name} giving {shapes}{at(oracle.recorder.lines[entry.site])}"


def _name(task: Task) -> str:
    return getattr(task.cost_code, "co_name", None) or type(task.functions.cost).__name__
