"""A stand-in for a GPU: torch's capture and CUDA's driver, run on the CPU, with CUDA's rules.

As on a card, a capture executes nothing, may not sync, and fixes its addresses and random
numbers. The condition kernel is the real one's text, built for the CPU.
"""

import contextlib
import ctypes
import ctypes.util
import itertools
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch
from cuda.bindings import driver
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from manifold_opt.compiler.cuda import card, conditional, functions

OK = driver.CUresult.CUDA_SUCCESS
SYNCING = {"_local_scalar_dense", "nonzero", "_linalg_check_errors"}
SYNCING |= {"_linalg_eigh", "_linalg_svd", "linalg_matrix_exp"}
BODY_MAY_HOLD = {"KERNEL", "EMPTY", "GRAPH", "MEMSET", "MEMCPY", "CONDITIONAL"}
CHILD_MAY_NOT_HOLD = {"MEM_ALLOC", "MEM_FREE", "CONDITIONAL"}
KERNEL_SOURCE = Path(conditional.__file__).with_name("condition.cu").read_text()
# With a real driver, a call with made-up handles could do harm.
CHECK_SIGNATURES = ctypes.util.find_library("cuda") is None


class RuleBroken(BaseException):
    """Not an Exception, so that no fallback can hide it."""


def require(condition, rule):
    if not condition:
        raise RuleBroken(rule)


def build_condition_kernel(folder):
    prologue = """
        #include <stdbool.h>
        #define __device__
        #define __global__
        #define __cudart_builtin__
        unsigned long long last_handle;
        unsigned int last_value;
        void cudaGraphSetConditional(unsigned long long h, unsigned int v) {
          last_handle = h; last_value = v;
        }
    """
    source = prologue + KERNEL_SOURCE.replace('extern "C"', "")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "condition.so"]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(str(folder / "condition.so"))


def kernel_parameter_types():
    types = {"Handle": ctypes.c_ulonglong, "int": ctypes.c_int, "long long": ctypes.c_longlong}
    parameters = re.search(r"void set_condition\((.*?)\)", KERNEL_SOURCE, re.DOTALL)[1].split(",")
    return [
        ctypes.c_void_p if "*" in p else types[p.strip().rpartition(" ")[0]] for p in parameters
    ]


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class NoSyncs(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        masks = name.startswith("index") and isinstance(args[1], list) and tensors(args[1])
        if name in self.gpu.syncing or any(mask.dtype == torch.bool for mask in masks or ()):
            raise RuntimeError("called a synchronizing CUDA operation")
        return self.run(name, func, args, kwargs or {})

    def run(self, name, func, args, kwargs):
        return func(*args, **kwargs)


class Capture(NoSyncs):
    def __init__(self, gpu, graph):
        super().__init__(gpu)
        self.graph, self.made = graph, []

    def run(self, name, func, args, kwargs):
        if name in self.gpu.uncapturable:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func.is_view or name == "_unsafe_view":
            return func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            return func(*args, **kwargs)
        kind = "MEM_ALLOC" if name in self.gpu.allocating else "KERNEL"
        if func._schema.is_mutable:
            self.graph.add(kind, lambda: func(*args, **kwargs))
            return None if name.startswith("_foreach") else args[0]
        return self.launch(kind, func, args, kwargs)

    def launch(self, kind, func, args, kwargs):
        result = func(*args, **kwargs)
        given = {t.untyped_storage().data_ptr() for t in tensors(args) if t.layout is torch.strided}

        def again():
            for fixed, new in zip(tensors(result), tensors(func(*args, **kwargs)), strict=True):
                if fixed.untyped_storage().data_ptr() not in given:
                    fixed.copy_(new)

        self.graph.add(kind, again)
        self.made += [t for t in tensors(result) if t.untyped_storage().data_ptr() not in given]
        return result


class Graph:
    def __init__(self, gpu, parent=None):
        self.gpu, self.parent, self.nodes = gpu, parent, []
        self.id = gpu.register(self)

    def add(self, kind, run, dependencies=None, inner=None):
        if dependencies is not None:
            chain = [node.id for node in self.nodes[-1:]]
            require([int(node) for node in dependencies] == chain, "nodes could run out of order")
        node = SimpleNamespace(kind=kind, run=run, inner=inner)
        node.id = self.gpu.register(node)
        self.nodes.append(node)
        return OK, driver.CUgraphNode(node.id)

    def kinds(self):
        inner = (node.inner.kinds() for node in self.nodes if node.inner)
        return {node.kind for node in self.nodes}.union(*inner)

    def run(self):
        for node in self.nodes:
            node.run()


class StandInGpu:
    def __init__(self, monkeypatch, kernel):
        self.kernel = kernel
        self.driver_version = 13000
        self.syncing, self.uncapturable, self.allocating = set(SYNCING), set(), set()
        self.skips_loops = False  # a fault that only a comparison can find
        self.launches, self.captures, self.held = [], 0, set()
        self.stream = SimpleNamespace(cuda_stream=7, wait_stream=id, synchronize=lambda: None)
        self._objects, self._ids = {}, itertools.count(2**40)  # handles need all 64 bits
        self._capture = self._sync_check = None
        self._private_streams = 0
        for name in dir(self):
            if re.match("cu[A-Z]", name):
                monkeypatch.setattr(driver, name, self._checked(name))
        monkeypatch.setattr(card, "is_cuda", lambda device: True)
        monkeypatch.setattr(functions, "compile_with_inductor", self._one_kernel())
        for name, replacement in self._torch_cuda().items():
            assert hasattr(torch.cuda, name)
            monkeypatch.setattr(torch.cuda, name, replacement)

    def register(self, thing):
        self._objects[number := next(self._ids)] = thing
        return number

    def _checked(self, name):
        real, fake = getattr(driver, name), getattr(self, name)

        def call(*args):
            if CHECK_SIGNATURES:
                # It converts its arguments first, and only then misses the driver's library.
                try:
                    real(*args)
                except RuntimeError:
                    pass
                except Exception as error:
                    raise RuleBroken(f"cuda-bindings rejects this call of {name}") from error
            return fake(*args)

        return call

    def _one_kernel(self):
        """A dispatch mode cannot see inductor's kernels, so a capture takes the block whole."""
        real = functions.compile_with_inductor

        def compile_block(function, examples):
            compiled = real(function, examples)

            def run(*inputs):
                with _disable_current_modes():
                    if self._capture:
                        return self._capture.launch("KERNEL", compiled, inputs, {})
                    return compiled(*inputs)

            return run

        return compile_block

    def _torch_cuda(self):
        gpu = self

        class CUDAGraph:
            def __init__(self, keep_graph=False):
                self.graph, self.keep_graph = Graph(gpu), keep_graph

            def capture_begin(self, pool=None, capture_error_mode="global"):
                require(gpu._private_streams, "the default stream cannot be captured")
                gpu.captures += 1
                gpu._capture = Capture(gpu, self.graph).__enter__()

            def capture_end(self):
                capture, gpu._capture = gpu._capture, None
                capture.__exit__(None, None, None)
                for tensor in capture.made:
                    tensor.fill_(torch.nan if tensor.is_floating_point() else 1)

            def raw_cuda_graph(self):
                require(self.keep_graph, "raw_cuda_graph needs keep_graph=True")
                return self.graph.id

            def replay(self):
                gpu.launches.append(gpu.stream.cuda_stream)
                self.graph.run()

        @contextlib.contextmanager
        def on_stream(stream):
            gpu._private_streams += 1
            try:
                yield
            finally:
                gpu._private_streams -= 1

        def set_sync_debug_mode(mode):
            if mode == "error":
                gpu._sync_check = NoSyncs(gpu).__enter__()
            else:
                gpu._sync_check.__exit__(None, None, None)

        return {
            "CUDAGraph": CUDAGraph,
            "Stream": lambda device: SimpleNamespace(wait_stream=id),
            "ExternalStream": lambda handle, device: SimpleNamespace(wait_stream=id),
            "cudart": lambda: SimpleNamespace(cudaStreamCreate=lambda address: 0),
            "check_error": lambda status: None,
            "empty_cache": lambda: None,
            "stream": on_stream,
            "current_stream": lambda device: gpu.stream,
            "device": lambda device: contextlib.nullcontext(),
            "graph_pool_handle": object,
            "get_device_capability": lambda device: (9, 0),
            "get_sync_debug_mode": lambda: 0,
            "set_sync_debug_mode": set_sync_debug_mode,
        }

    def _create(self, kind, thing):
        number = thing.id if isinstance(thing, Graph) else self.register(thing)
        self.held.add(number)
        return OK, kind(number)

    def _destroy(self, handle):
        self.held.remove(int(handle))
        return (OK,)

    cuGraphDestroy = cuGraphExecDestroy = cuModuleUnload = _destroy

    def cuDriverGetVersion(self):
        return OK, self.driver_version

    def cuCtxGetCurrent(self):
        return OK, driver.CUcontext(1)

    def cuModuleLoadData(self, image):
        require(image.startswith(b"\x7fELF"), "a module is machine code")
        return self._create(driver.CUmodule, image)

    def cuModuleGetFunction(self, module, name):
        require(name + b"\0" in self._objects[int(module)], "the module has no such kernel")
        return OK, driver.CUfunction(self.register((int(module), name.decode())))

    def cuGraphCreate(self, flags):
        return self._create(driver.CUgraph, Graph(self))

    def cuGraphGetNodes(self, graph, count):
        nodes = self._objects[int(graph)].nodes
        return OK, [driver.CUgraphNode(node.id) for node in nodes[:count]], len(nodes)

    def cuGraphNodeGetType(self, node):
        return OK, getattr(
            driver.CUgraphNodeType, f"CU_GRAPH_NODE_TYPE_{self._objects[int(node)].kind}"
        )

    def cuGraphAddChildGraphNode(self, graph, dependencies, count, child):
        graph, child = self._objects[int(graph)], self._objects[int(child)]
        if child.kinds() & CHILD_MAY_NOT_HOLD:
            return driver.CUresult.CUDA_ERROR_NOT_SUPPORTED, None
        return graph.add("GRAPH", child.run, dependencies[:count], child)

    def cuGraphConditionalHandleCreate(self, graph, context, default, flags):
        handle = SimpleNamespace(graph=self._objects[int(graph)], value=None, used=False)
        return OK, driver.CUgraphConditionalHandle(self.register(handle))

    def cuGraphAddKernelNode(self, graph, dependencies, count, launch):
        sizes = [
            getattr(launch, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"
        ]
        require(sizes == [1] * 6, "only one thread may set a condition")
        kinds = kernel_parameter_types()
        addresses = (ctypes.c_void_p * len(kinds)).from_address(launch.kernelParams)
        values = [
            kind(kind.from_address(at).value) for kind, at in zip(kinds, addresses, strict=True)
        ]
        module, name = self._objects[int(launch.func)]

        def run():
            require(module in self.held, "the kernel's module was unloaded")
            getattr(self.kernel, name)(*values)
            handle = self._objects[ctypes.c_ulonglong.in_dll(self.kernel, "last_handle").value]
            handle.value = ctypes.c_uint.in_dll(self.kernel, "last_value").value

        return self._objects[int(graph)].add("KERNEL", run, dependencies[:count])

    def cuGraphAddNode(self, graph, dependencies, edges, count, params):
        graph, options = self._objects[int(graph)], params.conditional
        handle, body = self._objects[int(options.handle)], Graph(self, graph)
        require(params.type == driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL, "node type")
        require(options.size == 1 and int(options.ctx) == 1, "one body, in the handle's context")
        require(handle.graph is graph and not handle.used, "a handle serves one node of its graph")
        handle.used = True
        body.address = ctypes.c_void_p(body.id)
        # phGraph_out follows a handle of eight bytes, the type and the size.
        ctypes.c_void_p.from_address(options.getPtr() + 16).value = ctypes.addressof(body.address)
        is_loop = options.type == driver.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE

        def condition():
            value, handle.value = handle.value, None
            require(value is not None, "a condition is undefined unless a kernel has just set it")
            return value

        def run():
            while condition() and not (self.skips_loops and graph.parent):
                body.run()
                if not is_loop:
                    break

        return graph.add("CONDITIONAL", run, dependencies[:count], body)

    def cuGraphInstantiate(self, graph, flags):
        graph = self._objects[int(graph)]
        for node in graph.nodes:
            if node.kind == "CONDITIONAL":
                require(node.inner.kinds() <= BODY_MAY_HOLD, "a body holds a forbidden node")
        return self._create(driver.CUgraphExec, graph.run)

    def cuGraphLaunch(self, executable, stream):
        require(int(executable) in self.held, "the graph was destroyed")
        self.launches.append(int(stream))
        self._objects[int(executable)]()
        return (OK,)
