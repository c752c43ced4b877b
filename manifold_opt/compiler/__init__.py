"""Records torch code, turns it into a program, and runs that. It knows no manifold or solver.

trace/ (tapes) -> ir/ (a program) -> loops/ (loop nests) -> cpu/ or cuda/ (generated code)

runtime/ holds what every back end offers, and the back ends that generate no code. The layers
above import from this file alone.
"""

from . import cache
from .cache import cache_info, counters
from .choose import BACKENDS, back_end, batch_back_end, plan_for_cuda, runs_natively
from .cpu.target import host
from .function import CompiledFunction
from .ir.forgiving import forgive_failures
from .ir.passes import optimize
from .ir.program import Program
from .ir.translate import numbers_device, translate
from .runtime.eager import Eager
from .runtime.interface import MAX_STEPS, Copied, Executable, Hindrance, Instances, Run, Snapshot
from .runtime.replay import Replay
from .runtime.residency import audit
from .torch_private import (
    graph_leaves,
    has_custom_backward,
    inside_a_transform,
    pull_back,
    tensor_tables,
)
from .trace.fingerprint import Fingerprint, fingerprint, layout_of
from .trace.iteration import RecordedFunction, record_iteration
from .trace.reads import ReadWatcher
from .trace.recorder import Objection, Recorder, RecordingTooLong, active_recorder, as_when_recorded
from .trace.recurrences import PlainRecurrences
from .trace.scan import ABRIDGED_LENGTH, abridged_scans, scan
from .trace.tape import COLLECTIVE, PYTHON, Operation, PythonCode, Tape

__all__ = [
    "ABRIDGED_LENGTH",
    "BACKENDS",
    "COLLECTIVE",
    "MAX_STEPS",
    "PYTHON",
    "CompiledFunction",
    "Copied",
    "Eager",
    "Executable",
    "Fingerprint",
    "Hindrance",
    "Instances",
    "Objection",
    "Operation",
    "PlainRecurrences",
    "Program",
    "PythonCode",
    "ReadWatcher",
    "RecordedFunction",
    "Recorder",
    "RecordingTooLong",
    "Replay",
    "Run",
    "Snapshot",
    "Tape",
    "abridged_scans",
    "active_recorder",
    "as_when_recorded",
    "audit",
    "back_end",
    "batch_back_end",
    "cache",
    "cache_info",
    "counters",
    "fingerprint",
    "forgive_failures",
    "graph_leaves",
    "has_custom_backward",
    "host",
    "inside_a_transform",
    "layout_of",
    "numbers_device",
    "optimize",
    "plan_for_cuda",
    "pull_back",
    "record_iteration",
    "runs_natively",
    "scan",
    "tensor_tables",
    "translate",
]
