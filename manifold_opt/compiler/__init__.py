"""Records torch code, turns it into a program, and runs that. It knows no manifold or solver.

trace/ (tapes) -> translation/ -> ir/ (a program) -> loops/ (loop nests) -> cpu/ or cuda/ (code)

runtime/ holds what every back end offers, and the back ends that generate no code. The layers
above import from this file alone.
"""

from . import cache
from .cache import cache_info, counters
from .choose import BACKENDS, plan_for_cuda
from .compiled import Compiled, compile_iteration
from .cpu.cholesky import SPARSE_ANALYSIS, SPARSE_REFUSAL, SPARSE_SOLVER, Factor, Routine, Routines
from .cpu.elimination import Elimination, Graph, Lists, TooMuchFill, cliques_of
from .cpu.executable import Native, NativeRun
from .cpu.states import PackedState, to_tensors
from .cpu.target import this_cpu
from .cpu.toolchain import ToolchainError
from .function import CompiledFunction, NotCompiled, overwrite
from .runtime.eager import Eager
from .runtime.interface import MAX_STEPS, Copied, Executable, Instances, Restartable, Run, Snapshot
from .runtime.residency import audit
from .torch_private import (
    Interceptor,
    Operator,
    copy_each,
    count_of_writes,
    graph_leaves,
    has_custom_backward,
    has_reentrant_checkpoint,
    has_saved_tensor_hooks,
    hooks_of,
    inside_a_transform,
    leaves_used_before,
    memory_of,
    newest_autograd_node,
    pull_back,
    tensor_tables,
    uncoalesced,
)
from .trace.backward import differentiate
from .trace.conditions import Condition, Conditions
from .trace.dependence import Dependence, NotSparse, Pattern
from .trace.draws import SameDraws, default_generators, drawing_row_by_row
from .trace.enclosing import outside_any_recording
from .trace.fingerprint import Captures, Fingerprint, fingerprint, layout_of
from .trace.formulas import derives_as_eager
from .trace.inference import CopyingInference, is_about_inference
from .trace.iteration import RecordedFunction
from .trace.reads import HeldReads, ReadWatcher
from .trace.recorder import Recorder, RecordingTooLong, active_recorder, as_when_recorded
from .trace.recurrences import PlainRecurrences
from .trace.scan import ABRIDGED_LENGTH, abridged_scans, scan
from .trace.splitting import split_at_gathers
from .trace.tape import COLLECTIVE, PYTHON, PythonCode, Tape
from .windows import Window, memory_order

__all__ = [
    "ABRIDGED_LENGTH",
    "BACKENDS",
    "COLLECTIVE",
    "MAX_STEPS",
    "PYTHON",
    "SPARSE_ANALYSIS",
    "SPARSE_REFUSAL",
    "SPARSE_SOLVER",
    "Captures",
    "Compiled",
    "CompiledFunction",
    "Condition",
    "Conditions",
    "Copied",
    "CopyingInference",
    "Dependence",
    "Eager",
    "Elimination",
    "Executable",
    "Factor",
    "Fingerprint",
    "Graph",
    "HeldReads",
    "Instances",
    "Interceptor",
    "Lists",
    "Native",
    "NativeRun",
    "NotCompiled",
    "NotSparse",
    "Operator",
    "PackedState",
    "Pattern",
    "PlainRecurrences",
    "PythonCode",
    "ReadWatcher",
    "RecordedFunction",
    "Recorder",
    "RecordingTooLong",
    "Restartable",
    "Routine",
    "Routines",
    "Run",
    "SameDraws",
    "Snapshot",
    "Tape",
    "TooMuchFill",
    "ToolchainError",
    "Window",
    "abridged_scans",
    "active_recorder",
    "as_when_recorded",
    "audit",
    "cache",
    "cache_info",
    "cliques_of",
    "compile_iteration",
    "copy_each",
    "count_of_writes",
    "counters",
    "default_generators",
    "derives_as_eager",
    "differentiate",
    "drawing_row_by_row",
    "fingerprint",
    "graph_leaves",
    "has_custom_backward",
    "has_reentrant_checkpoint",
    "has_saved_tensor_hooks",
    "hooks_of",
    "inside_a_transform",
    "is_about_inference",
    "layout_of",
    "leaves_used_before",
    "memory_of",
    "memory_order",
    "newest_autograd_node",
    "outside_any_recording",
    "overwrite",
    "plan_for_cuda",
    "pull_back",
    "scan",
    "split_at_gathers",
    "tensor_tables",
    "this_cpu",
    "to_tensors",
    "uncoalesced",
]
