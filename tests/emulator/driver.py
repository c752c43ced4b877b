"""CUDA's driver API on the emulated card. `install` patches cuda.bindings.driver, 12.9 or 13.

Each call first goes to the real binding, which converts its arguments and only then misses the
driver's library. A call that is not emulated breaks a rule.
"""

import ctypes
import ctypes.util
import gc
import re

from . import graphs, nvrtc
from .graphs import Condition, Executable, Graph, Node, look_up, new_handle
from .kernels import Kernel, Module
from .state import Launch, RuleBroken, card, require
from .streams import streams

CONTEXT = 1
# How cuda-bindings 12 and 13 say that there is no driver.
_NO_DRIVER = re.compile(r'dlopen libcuda|"cuda" is an NVIDIA driver library|libcuda\.so')

_node_arguments = {}


def install(module):
    emulated = _Driver(module)
    # With a real driver, a call with made-up handles could do harm.
    has_driver = ctypes.util.find_library("cuda") is not None
    for name, real in list(vars(module).items()):
        if re.match("cu[A-Z]", name):
            call = getattr(emulated, name, None)
            setattr(module, name, _checked(name, None if has_driver else real, call))
    module.CUDA_KERNEL_NODE_PARAMS = _keeping_arguments(module.CUDA_KERNEL_NODE_PARAMS)


def _keeping_arguments(real):
    """The real class gives back only an address, from which no count or size can be checked."""

    class KernelNodeParams(real):
        __slots__ = ()  # other modules of cuda-bindings check the size of this class

        def __setattr__(self, name, value):
            getattr(real, name).__set__(self, value)
            if name == "kernelParams":
                _node_arguments[id(self)] = _argument_bytes(value)

        def __del__(self, forget=_node_arguments.pop):
            forget(id(self), None)

    return KernelNodeParams


def _checked(name, real, emulated):
    def call(*args):
        require(emulated, f"{name} is not emulated")
        # The binding holds a lock as it seeks the driver, and a finalizer's call would wait for it.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            if real:
                real(*args)
        except Exception as error:
            if not _NO_DRIVER.search(str(error)):
                raise RuleBroken(f"cuda-bindings rejects this call of {name}: {error}") from error
        finally:
            if was_collecting:
                gc.enable()
        return emulated(*args)

    return call


def _argument_bytes(parameters):
    if not parameters:
        return []
    require(isinstance(parameters, tuple), "only (values, types) is emulated as kernelParams")
    return [_bytes_of(value, kind) for value, kind in zip(*parameters, strict=True)]


def _bytes_of(value, kind):
    if kind is None:  # a ctypes value, or an object of cuda-bindings
        return ctypes.string_at(value.getPtr(), 8) if hasattr(value, "getPtr") else bytes(value)
    if isinstance(value, kind):
        return bytes(value)
    return bytes(kind(value if isinstance(value, int | float | None) else int(value)))


class _Driver:
    def __init__(self, module):
        self._types, self._results = module, module.CUresult
        self._ok = module.CUresult.CUDA_SUCCESS
        self._owned = {}

    def _create(self, kind, thing):
        handle = thing.handle if isinstance(thing, Graph) else new_handle(thing)
        self._owned[handle], card.handles[handle] = thing, kind
        return self._ok, getattr(self._types, kind)(handle)

    def _destroy(self, kind, handle):
        require(card.handles.get(int(handle)) == kind, f"this is no {kind} that may be destroyed")
        del self._owned[int(handle)], card.handles[int(handle)]
        return (self._ok,)

    def _added(self, node):
        return self._ok, self._types.CUgraphNode(node.handle)

    def cuDriverGetVersion(self):
        return self._ok, card.driver_version

    def cuCtxGetCurrent(self):
        return self._ok, self._types.CUcontext(CONTEXT)

    def cuStreamCreate(self, flags):
        is_blocking = not int(flags) & int(self._types.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return self._ok, self._types.CUstream(streams.create(is_blocking))

    def cuStreamDestroy(self, stream):
        streams.destroy(int(stream))
        return (self._ok,)

    def cuModuleLoadData(self, image):
        return self._create("CUmodule", Module(nvrtc.source_of(bytes(image))))

    def cuModuleUnload(self, handle):
        look_up(handle, Module).unload()
        return self._destroy("CUmodule", handle)

    def cuModuleGetFunction(self, handle, name):
        kernel = look_up(handle, Module).kernel(name.decode())
        return self._ok, self._types.CUfunction(new_handle(kernel))

    def cuLaunchKernel(self, function, *launch):
        *sizes, shared_bytes, stream, parameters, extra = launch
        require(not extra, "extra is not emulated")
        kernel, stream = look_up(function, Kernel), int(stream or 0)
        run = kernel.bind(sizes[:3], sizes[3:], shared_bytes, _argument_bytes(parameters))
        if capture := streams.capture_of(stream):
            graphs.add_kernel(capture.graph, run)
        else:
            card.launches.append(Launch("kernel", stream, kernel.name, sizes[0], sizes[3]))
            require(not run(), "only a kernel in a graph may set a condition")
        return (self._ok,)

    def cuGraphCreate(self, flags):
        return self._create("CUgraph", Graph())

    def cuGraphDestroy(self, graph):
        return self._destroy("CUgraph", graph)

    def cuGraphGetNodes(self, graph, count=0):
        nodes = look_up(graph, Graph).nodes
        return self._ok, [self._types.CUgraphNode(n.handle) for n in nodes[:count]], len(nodes)

    def cuGraphNodeGetType(self, node):
        kind = look_up(node, Node).kind
        return self._ok, getattr(self._types.CUgraphNodeType, f"CU_GRAPH_NODE_TYPE_{kind}")

    def cuGraphAddChildGraphNode(self, graph, dependencies, count, child):
        graph, child = look_up(graph, Graph), look_up(child, Graph).copy()
        if child.kinds() & graphs.CHILD_MAY_NOT_HOLD:
            return self._results.CUDA_ERROR_NOT_SUPPORTED, None
        return self._added(graph.add("GRAPH", child.run, (dependencies or [])[:count], child))

    def cuGraphAddKernelNode(self, graph, dependencies, count, launch):
        kernel = look_up(launch.func, Kernel)
        grid, block = (
            [getattr(launch, f"{part}Dim{axis}") for axis in "XYZ"] for part in ("grid", "block")
        )
        run = kernel.bind(grid, block, launch.sharedMemBytes, _node_arguments.get(id(launch), []))
        graph = look_up(graph, Graph)
        return self._added(graphs.add_kernel(graph, run, (dependencies or [])[:count]))

    def cuGraphConditionalHandleCreate(self, graph, context, default, flags):
        require(int(context) == CONTEXT, "a handle needs the current context")
        if card.driver_version < 12030:
            return self._results.CUDA_ERROR_NOT_SUPPORTED, None
        assigns_default = int(flags) & 1
        condition = Condition(look_up(graph, Graph), default if assigns_default else None)
        return self._ok, self._types.CUgraphConditionalHandle(condition.handle)

    def cuGraphAddNode(self, graph, dependencies, *rest):
        *edges, count, node = rest  # only cuda-bindings 13 takes edges here
        require(not any(edges), "edge data is not emulated")
        types, options = self._types, node.conditional
        is_conditional = node.type == types.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        require(is_conditional, "cuGraphAddNode is emulated for conditional nodes only")
        require(options.size == 1, "only conditional nodes with one body are emulated")
        require(int(options.ctx) == CONTEXT, "a conditional node needs its handle's context")
        is_loop = options.type == types.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
        graph, condition = look_up(graph, Graph), look_up(options.handle, Condition)
        added = graphs.add_conditional(graph, condition, is_loop, (dependencies or [])[:count])
        added.bodies = ctypes.c_void_p(added.inner.handle)
        # phGraph_out follows a handle of eight bytes, the type and the size.
        ctypes.c_void_p.from_address(options.getPtr() + 16).value = ctypes.addressof(added.bodies)
        return self._added(added)

    def cuGraphAddNode_v2(self, *args):
        return self.cuGraphAddNode(*args)

    def cuGraphInstantiate(self, graph, flags):
        return self._create("CUgraphExec", Executable(look_up(graph, Graph)))

    def cuGraphExecDestroy(self, executable):
        return self._destroy("CUgraphExec", executable)

    def cuGraphLaunch(self, executable, stream):
        executable, stream = look_up(executable, Executable), int(stream or 0)
        require(not streams.capture_of(stream), "a graph may not be launched into a capture")
        card.launches.append(Launch("graph", stream))
        executable.run()
        return (self._ok,)
