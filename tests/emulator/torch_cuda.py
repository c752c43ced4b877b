"""torch.cuda for the emulated card. `install` runs once torch is imported, and patches it."""

import contextlib
import ctypes
import itertools
import time
import weakref
from types import SimpleNamespace

import torch

from . import torch_backend
from .graphs import Graph
from .state import Launch, card, require
from .streams import DEFAULT, Capture, streams
from .torch_backend import Pool, native

DEVICE = torch.device("cuda", 0)
PROPERTIES = SimpleNamespace(
    name="Emulated card",
    major=9,
    minor=0,
    multi_processor_count=4,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
    warp_size=32,
    L2_cache_size=50 * 2**20,
    total_memory=8 * 2**30,
)

_pool_handles = itertools.count(1)
_pools = weakref.WeakValueDictionary()


class Stream:
    device, device_index = DEVICE, 0

    def __init__(self, device=None, priority=0):
        self.cuda_stream = streams.create(is_blocking=False)

    def __eq__(self, other):
        return isinstance(other, Stream) and self.cuda_stream == other.cuda_stream

    def __hash__(self):
        return hash(self.cuda_stream)

    def synchronize(self):
        streams.synchronize(self.cuda_stream)

    def query(self):
        streams.forbid_in_capture(self.cuda_stream)
        return True

    def wait_stream(self, other):
        streams.capture_of(other.cuda_stream)

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event


class ExternalStream(Stream):
    def __init__(self, stream_ptr, device=None):
        streams.check(stream_ptr)
        self.cuda_stream = stream_ptr


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._time = None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        streams.synchronize(native.emulator_get_stream())

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self._keeps_graph = keep_graph
        self.reset()

    def reset(self):
        self._graph = self._pool = self._pool_handle = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        stream = native.emulator_get_stream()
        require(stream != DEFAULT, "the default stream cannot be captured")
        require(streams.capture is None, "only one capture at a time is emulated")
        require(self._graph is None, "a graph holds one capture")
        self._pool_handle = pool or _graph_pool_handle()
        self._pool = _pools.get(self._pool_handle) or _pools.setdefault(self._pool_handle, Pool())
        native.emulator_allocate_to(self._pool.address)
        streams.capture = Capture(stream, Graph(), self._pool)
        card.captures += 1

    def capture_end(self):
        capture, streams.capture = streams.capture, None
        native.emulator_allocate_to(None)
        require(capture, "no capture has begun")
        require(capture.stream == native.emulator_get_stream(), "a capture ends on its own stream")
        if capture.is_spoilt:
            capture.spoil("operation failed due to a previous error during capture")
        self._graph = capture.graph

    def instantiate(self):
        require(self._graph, "the graph holds no capture")

    def pool(self):
        return self._pool_handle

    def raw_cuda_graph(self):
        require(self._keeps_graph, "raw_cuda_graph needs keep_graph=True")
        self.instantiate()
        return self._graph.handle

    def replay(self):
        self.instantiate()
        stream = native.emulator_get_stream()
        require(not streams.capture_of(stream), "a graph may not be launched into a capture")
        card.launches.append(Launch("graph", stream))
        self._graph.run()


@contextlib.contextmanager
def _stream(stream):
    before = native.emulator_get_stream()
    native.emulator_set_stream(before if stream is None else stream.cuda_stream)
    try:
        yield
    finally:
        native.emulator_set_stream(before)


@contextlib.contextmanager
def _graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    with _stream(stream or Stream()):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()


def _graph_pool_handle():
    return 0, next(_pool_handles)


def _exchange_device(index):
    if index > 0:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return -1 if index < 0 else 0


def _synchronize(device=None):
    if streams.capture:
        streams.forbid_in_capture(streams.capture.stream)
    card.syncs += 1


def _is_capturing():
    return bool(streams.capture) and streams.capture.stream == native.emulator_get_stream()


def _set_sync_debug_mode(mode):
    streams.sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)


def _create_blocking_stream(address):
    ctypes.c_void_p.from_address(address).value = streams.create(is_blocking=True)
    return 0


def _properties(device=None):
    total = card.memory_limit or PROPERTIES.total_memory
    return SimpleNamespace(**vars(PROPERTIES) | {"total_memory": total})


def _mem_get_info(device=None):
    total = _properties().total_memory
    return total - card.memory.allocated, total


def _reset_peak(device=None):
    card.memory.peak = card.memory.allocated


def _new_storage(cls, *args, device=None, **kwargs):
    """A CPU build's constructor knows no allocator for CUDA. Loading and copying use it."""
    if device is None or torch.device(device).type != "cuda":
        kwargs |= {} if device is None else {"device": device}
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    with torch._C._DisableTorchDispatch():
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _profile_only_the_host():
    """With no CUPTI the profiler would time ops by CUDA events, and fail slowly at each."""
    real = torch.autograd.profiler.profile.__init__

    def init(self, *args, use_device=None, **kwargs):
        real(self, *args, **kwargs)

    torch.autograd.profiler.profile.__init__ = init


_REPLACEMENTS = {
    "Stream": Stream,
    "ExternalStream": ExternalStream,
    "Event": Event,
    "CUDAGraph": CUDAGraph,
    "stream": _stream,
    "graph": _graph,
    "graph_pool_handle": _graph_pool_handle,
    "is_current_stream_capturing": _is_capturing,
    "current_stream": lambda device=None: ExternalStream(native.emulator_get_stream()),
    "default_stream": lambda device=None: ExternalStream(DEFAULT),
    "set_stream": lambda stream: native.emulator_set_stream(stream.cuda_stream),
    "synchronize": _synchronize,
    "get_sync_debug_mode": lambda: streams.sync_debug_mode,
    "set_sync_debug_mode": _set_sync_debug_mode,
    "cudart": lambda: SimpleNamespace(cudaStreamCreate=_create_blocking_stream),
    "check_error": lambda status: require(status == 0, "the runtime's call failed"),
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "get_device_properties": _properties,
    "is_bf16_supported": lambda including_emulation=True: True,
    "memory_allocated": lambda device=None: card.memory.allocated,
    "memory_reserved": lambda device=None: card.memory.allocated,
    "max_memory_allocated": lambda device=None: card.memory.peak,
    "reset_peak_memory_stats": _reset_peak,
    "mem_get_info": _mem_get_info,
    "empty_cache": lambda: None,
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": _exchange_device,
    "_initialized": True,
    "_sleep": lambda cycles: None,
}

# What a CUDA build has in torch._C, and a CPU build lacks.
_BINDINGS = {
    "_cuda_getDevice": lambda: 0,
    "_cuda_setDevice": _exchange_device,
    "_cuda_getCurrentRawStream": lambda index: native.emulator_get_stream(),
    "_cuda_endAllocateToPool": lambda index, pool: None,
    "_cuda_releasePool": lambda index, pool: None,
}


def install(_):
    torch_backend.install()
    for name, replacement in _REPLACEMENTS.items():
        require(hasattr(torch.cuda, name), f"torch.cuda has no {name}")
        real = getattr(torch.cuda, name)
        for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):  # they import by name
            if getattr(module, name, None) is real:
                setattr(module, name, replacement)
    for name, binding in _BINDINGS.items():
        setattr(torch._C, name, binding)
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # the real one would warn
    _profile_only_the_host()
    generator = torch.Generator(DEVICE)
    torch.ops.emulator.set_default_generator(generator)
    torch.cuda.default_generators = (generator,)
