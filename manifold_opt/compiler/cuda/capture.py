"""Captures calls of torch as CUDA graphs."""

import contextlib
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from ...helpers.collection import without_collection
from ..runtime.fallback import Unusable
from ..torch_private import abandon_pool
from .driver import Api

_idle_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """One that nobody else has. torch's own come from a ring of 32.

    A stream has one cuBLAS workspace, which its graphs keep using, and which torch may free when
    any graph of that stream is destroyed.
    """
    try:
        cuda = Api("driver")
    except Unusable:  # then one from the ring must do
        return torch.cuda.Stream(device)
    # With a blocking stream, any use of torch's default stream would spoil a capture.
    handle = cuda.cuStreamCreate(cuda.types.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
    return torch.cuda.ExternalStream(int(handle), device)


class Capturer:
    """A private stream to capture on, and a pool of memory. It must outlive its graphs' use."""

    def __init__(self, device: torch.device) -> None:
        self._device, idle = device, _idle_streams[device]
        self._stream = idle.pop() if idle else new_stream(device)
        self._return_stream = weakref.finalize(self, idle.append, self._stream)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # the pool lasts as long as they do

    def capture(
        self, function: Callable[[], None], prepare: Callable[[], None]
    ) -> torch.cuda.CUDAGraph:
        """Raises RuntimeError if `function` syncs or cannot be captured.

        It runs twice first, each time after `prepare`, which must make its inputs safe.
        """
        reserved = torch.cuda.memory_reserved(self._device)
        with self._on_private_stream(), warnings.catch_warnings(action="ignore"):
            prepare()
            function()  # libraries set themselves up on first use, which no capture allows
            # A sync is found more safely here than by spoiling a capture.
            prepare()
            with _forbid_syncs():
                function()
            if torch.cuda.memory_reserved(self._device) > reserved:
                torch.cuda.empty_cache()  # a capture cannot reclaim what those runs have cached
            with without_collection():  # destroying some other graph would spoil the capture
                self._graphs.append(self._captured(function))
        return self._graphs[-1]

    def _captured(self, function: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        try:
            function()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                self._end(graph)
            raise
        self._end(graph)
        return graph

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            self._return_stream.detach()  # which may be unusable now
            # torch leaves its allocator and its generator capturing; an empty capture frees that.
            with contextlib.suppress(RuntimeError):
                abandon_pool(self._device, self._pool)
            empty = torch.cuda.CUDAGraph(keep_graph=True)
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            raise

    @contextlib.contextmanager
    def _on_private_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)


@contextlib.contextmanager
def _forbid_syncs() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
