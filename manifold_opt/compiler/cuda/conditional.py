"""One CUDA graph of captured blocks, with loops and branches as WHILE and IF nodes.

torch has such nodes only from 2.13 (IF) and 2.14 (WHILE), so the graph is put together through
the driver's API.
"""

import ctypes
import functools
import importlib
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .blocks import OVERRUN, If, Item, While, Work
from .memory import Memory

MAX_TRIPS = 2**22
_OLDEST_DRIVER = 12040
_ALLOWED_IN_A_BODY = {"KERNEL", "MEMSET", "MEMCPY", "GRAPH", "EMPTY"}


class NoConditionalNodes(Exception):
    """The message says why, as the start of a sentence."""


class _Api:
    """One module of cuda-bindings, whose functions raise on a failure and drop its status."""

    def __init__(self, name: str) -> None:
        self.types: Any = importlib.import_module(f"cuda.bindings.{name}")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self.types, name)

        def checked(*args: Any) -> Any:
            status, *results = function(*args)
            if int(status) != 0:
                raise NoConditionalNodes(f"{name} failed with {status.name}")
            return results[0] if len(results) == 1 else results

        return checked


@functools.cache
def condition_kernel(major: int, minor: int) -> bytes:
    """Machine code, since a driver older than NVRTC could not load its PTX."""
    nvrtc, source = _Api("nvrtc"), Path(__file__).with_name("condition.cu").read_bytes()
    program = nvrtc.nvrtcCreateProgram(source, b"condition.cu", 0, [], [])
    try:
        nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture=sm_{major}{minor}".encode()])
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program))
        nvrtc.nvrtcGetCUBIN(program, binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(binary)


class ConditionalGraph:
    """Calling it launches `items` on torch's current stream."""

    def __init__(
        self,
        items: Sequence[Item],
        captured: dict[Work, torch.cuda.CUDAGraph],
        memory: Memory,
        halt: Tensor,
    ) -> None:
        self._captured, self._memory, self._halt = captured, memory, halt
        self._trip_counts: list[Tensor] = []
        self._cleanups: list[Callable[[], None]] = []
        # At exit the driver may be gone already, and it frees all of this anyway.
        weakref.finalize(self, _release, self._cleanups).atexit = False
        try:
            self._build(items)
        except (ImportError, AttributeError, TypeError, OSError, RuntimeError) as error:
            raise NoConditionalNodes(
                f"cuda-bindings cannot be used ({error}): install it"
            ) from error

    def __call__(self) -> None:
        stream = torch.cuda.current_stream(self._halt.device).cuda_stream
        self._cuda.cuGraphLaunch(self._executable, self._cuda.types.CUstream(stream))

    def _build(self, items: Sequence[Item]) -> None:
        cuda = self._cuda = _Api("driver")
        if (version := cuda.cuDriverGetVersion()) < _OLDEST_DRIVER:
            raise NoConditionalNodes(
                f"The driver is of CUDA {version // 1000}.{version % 1000 // 10}: update it to 12.4"
            )
        self._context = cuda.cuCtxGetCurrent()
        binary = condition_kernel(*torch.cuda.get_device_capability(self._halt.device))
        module = self._owned(cuda.cuModuleLoadData(binary), "cuModuleUnload")
        self._kernel = cuda.cuModuleGetFunction(module, b"set_condition")
        graph = self._owned(cuda.cuGraphCreate(0), "cuGraphDestroy")
        self._fill(graph, items, in_body=False)
        self._executable = self._owned(cuda.cuGraphInstantiate(graph, 0), "cuGraphExecDestroy")

    def _owned(self, handle: Any, destroy: str) -> Any:
        self._cleanups.append(functools.partial(getattr(self._cuda.types, destroy), handle))
        return handle

    def _fill(self, graph: Any, items: Sequence[Item], in_body: bool) -> list[Any]:
        """Chain `items` in `graph`. Returns its last node, if any, as a list of dependencies."""
        last: list[Any] = []
        for item in items:
            if isinstance(item, Work):
                child = self._cuda.types.CUgraph(self._captured[item].raw_cuda_graph())
                if self._has_nodes(child, in_body):
                    last = [self._cuda.cuGraphAddChildGraphNode(graph, last, len(last), child)]
                continue
            last = self._conditional(graph, last, item, item.body, wanted=True)
            if isinstance(item, If):  # an IF node with an else needs CUDA 12.8
                last = self._conditional(graph, last, item, item.otherwise, wanted=False)
        return last

    def _has_nodes(self, graph: Any, in_body: bool) -> bool:
        _, count = self._cuda.cuGraphGetNodes(graph, 0)
        for node in self._cuda.cuGraphGetNodes(graph, count)[0] if count and in_body else ():
            kind = self._cuda.cuGraphNodeGetType(node).name.removeprefix("CU_GRAPH_NODE_TYPE_")
            if kind not in _ALLOWED_IN_A_BODY:
                raise NoConditionalNodes(f"A block holds a {kind} node, which no loop's body may")
        return count > 0

    def _conditional(
        self, graph: Any, last: list[Any], item: While | If, items: Sequence[Item], wanted: bool
    ) -> list[Any]:
        cuda, types = self._cuda, self._cuda.types
        handle = cuda.cuGraphConditionalHandleCreate(graph, self._context, 0, 0)
        self._trip_counts.append(trips := torch.zeros_like(self._halt))

        def set_condition(where: Any, after: list[Any], is_entry: bool) -> list[Any]:
            arguments = (
                (int(handle), ctypes.c_ulonglong),
                (self._memory[item.flag].data_ptr(), ctypes.c_void_p),
                (int(wanted), ctypes.c_int),
                (int(is_entry), ctypes.c_int),
                (trips.data_ptr(), ctypes.c_void_p),
                (MAX_TRIPS, ctypes.c_longlong),
                (self._halt.data_ptr(), ctypes.c_void_p),
                (OVERRUN, ctypes.c_longlong),
            )
            launch = types.CUDA_KERNEL_NODE_PARAMS()
            launch.func, launch.kernelParams = self._kernel, tuple(zip(*arguments, strict=True))
            launch.gridDimX = launch.gridDimY = launch.gridDimZ = 1
            launch.blockDimX = launch.blockDimY = launch.blockDimZ = 1
            return [cuda.cuGraphAddKernelNode(where, after, len(after), launch)]

        last = set_condition(graph, last, is_entry=True)
        node = types.CUgraphNodeParams()
        node.type = types.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        kind = "CU_GRAPH_COND_TYPE_WHILE" if isinstance(item, While) else "CU_GRAPH_COND_TYPE_IF"
        node.conditional.type = getattr(types.CUgraphConditionalNodeType, kind)
        node.conditional.handle, node.conditional.ctx = handle, self._context
        node.conditional.size = 1
        # cuda-bindings 12 has the signature of 13 under another name.
        add = cuda.cuGraphAddNode_v2 if hasattr(types, "cuGraphAddNode_v2") else cuda.cuGraphAddNode
        added = add(graph, last, None, len(last), node)
        # A child graph may not hold a conditional node, so inner loops go straight into the body.
        body = node.conditional.phGraph_out[0]
        end = self._fill(body, items, in_body=True)
        if isinstance(item, While):
            set_condition(body, end, is_entry=False)
        return [added]


def _release(cleanups: list[Callable[[], None]]) -> None:
    while cleanups:
        cleanups.pop()()
