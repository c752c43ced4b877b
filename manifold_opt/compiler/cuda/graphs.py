"""One CUDA graph of our kernels and of captured calls, with WHILE and IF nodes around them.

torch has such nodes only from 2.13 (IF) and 2.14 (WHILE), so the graph is put together through
the driver's API.
"""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..loops.steps import Callback
from ..runtime.fallback import Unusable
from .driver import Api, Argument, Module, current_stream, kernel_parameters
from .graph_plan import Control, Item
from .launches import THREADS, Launch
from .workspace import GraphWorkspace

_OLDEST_DRIVER = 12040
_ALLOWED_IN_A_BODY = {"KERNEL", "MEMSET", "MEMCPY", "GRAPH", "EMPTY"}


def require_conditional_nodes() -> None:
    if (version := Api("driver").cuDriverGetVersion()) < _OLDEST_DRIVER:
        raise Unusable(
            f"the driver is of CUDA {version // 1000}.{version % 1000 // 10}, whose graphs hold no "
            "loops. Update it to 12.4"
        )


def node_kinds(cuda: Api, captured: torch.cuda.CUDAGraph) -> set[str]:
    graph = cuda.types.CUgraph(captured.raw_cuda_graph())
    _, count = cuda.cuGraphGetNodes(graph, 0)
    nodes = cuda.cuGraphGetNodes(graph, count)[0] if count else ()
    return {cuda.cuGraphNodeGetType(n).name.removeprefix("CU_GRAPH_NODE_TYPE_") for n in nodes}


def forbidden_nodes(cuda: Api, captured: torch.cuda.CUDAGraph) -> set[str]:
    return node_kinds(cuda, captured) - _ALLOWED_IN_A_BODY


class Graph:
    """Calling it launches `items` on torch's current stream."""

    def __init__(
        self,
        items: Sequence[Item],
        settled: Mapping[Control, bool],
        module: Module,
        workspace: GraphWorkspace,
        captured: Mapping[Callback, torch.cuda.CUDAGraph],
    ) -> None:
        """`settled` gives the arm to take of each branch that the start has decided."""
        self._settled, self._module, self._captured = settled, module, captured
        self._plan, self._workspace = workspace.plan, workspace
        cuda = self._cuda = module.cuda
        self._context = cuda.cuCtxGetCurrent()
        self._handles: dict[object, Any] = {}
        graph = cuda.release_with(self, "cuGraphDestroy", cuda.cuGraphCreate(0))
        self._fill(graph, items)
        executable = cuda.cuGraphInstantiate(graph, 0)
        self._executable = cuda.release_with(self, "cuGraphExecDestroy", executable)

    def __call__(self) -> None:
        self._cuda.cuGraphLaunch(
            self._executable, current_stream(self._cuda, self._workspace.device)
        )

    def _fill(self, graph: Any, items: Sequence[Item]) -> None:
        """Each node waits for the one before."""
        cuda, last = self._cuda, list[Any]()
        for item in self._taken(items):
            if isinstance(item, Launch):
                last = [
                    cuda.cuGraphAddKernelNode(graph, last, len(last), self._kernel(graph, item))
                ]
            elif isinstance(item, Control):
                for wanted in item.arms:  # an IF node with an else needs CUDA 12.8
                    last = [self._conditional(graph, last, item, wanted)]
            elif node_kinds(cuda, self._captured[item]):
                child = cuda.types.CUgraph(self._captured[item].raw_cuda_graph())
                last = [cuda.cuGraphAddChildGraphNode(graph, last, len(last), child)]

    def _taken(self, items: Sequence[Item]) -> Iterator[Item]:
        for item in items:
            if isinstance(item, Control) and item in self._settled:
                yield from self._taken(item.arms.get(self._settled[item], []))
            else:
                yield item

    def _kernel(self, graph: Any, launch: Launch) -> Any:
        name, arrays = self._plan.launches[launch]
        arguments: list[Argument] = [
            (self._workspace.address(array), ctypes.c_void_p)
            for array in (self._plan.halt, self._plan.arrived, *arrays)
        ]
        for condition in launch.conditions:
            if condition.is_entry:  # so its conditional node comes next, in this graph
                handle = self._cuda.cuGraphConditionalHandleCreate(graph, self._context, 0, 0)
                self._handles[condition.node] = handle
            arguments.append((int(self._handles[condition.node]), ctypes.c_ulonglong))
        node = self._cuda.types.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = self._module.function(name), kernel_parameters(arguments)
        node.gridDimX, node.blockDimX = launch.blocks, THREADS
        node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
        return node

    def _conditional(self, graph: Any, last: list[Any], control: Control, wanted: bool) -> Any:
        cuda, types = self._cuda, self._cuda.types
        node = types.CUgraphNodeParams()
        node.type = types.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        kind = "CU_GRAPH_COND_TYPE_WHILE" if control.is_loop else "CU_GRAPH_COND_TYPE_IF"
        node.conditional.type = getattr(types.CUgraphConditionalNodeType, kind)
        node.conditional.handle, node.conditional.ctx = (
            self._handles[control, wanted],
            self._context,
        )
        node.conditional.size = 1
        # cuda-bindings 13 added the edges' data, for which version 12 has a function of its own.
        edges = [] if hasattr(types, "cuGraphAddNode_v2") else [None]
        added = cuda.cuGraphAddNode(graph, last, *edges, len(last), node)
        # A child graph may not hold a conditional node, so inner loops go straight into the body.
        self._fill(node.conditional.phGraph_out[0], control.arms[wanted])
        return added
