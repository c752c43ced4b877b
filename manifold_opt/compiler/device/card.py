"""Capturing CUDA graphs through torch."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


class Card:
    """A private stream to capture on, and a pool of memory for all that is captured there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # the pool lasts as long as they do

    def capture(self, function: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Runs `function` twice first. Raises RuntimeError if it syncs or cannot be captured."""
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        with self._on_private_stream(), warnings.catch_warnings(action="ignore"):
            function()  # libraries set themselves up on first use, which no capture allows
            # A sync is found more safely here than by spoiling a capture.
            with _forbid_syncs():
                function()
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
        self._graphs.append(graph)
        return graph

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
