"""CUDA's rules for streams, captures and syncs, for both torch and the driver's API.

Work runs at once whatever its stream, so a missing wait between streams goes unseen.
"""

import itertools
import warnings

from .state import card, require

DEFAULT = 0


class Capture:
    def __init__(self, stream, graph, pool):
        self.stream, self.graph, self.pool = stream, graph, pool
        self.is_spoilt = False

    def spoil(self, message):
        self.is_spoilt = True
        raise RuntimeError(f"CUDA error: {message}")


class Streams:
    def __init__(self):
        self.capture = None
        self.sync_debug_mode = 0
        self._is_blocking = {DEFAULT: True}
        self._handles = itertools.count(2**44, 16)

    def create(self, is_blocking):
        self._is_blocking[handle := next(self._handles)] = is_blocking
        return handle

    def destroy(self, stream):
        self.check(stream)
        del self._is_blocking[stream]

    def check(self, stream):
        require(stream in self._is_blocking, "there is no such stream")

    def capture_of(self, stream):
        """The capture that takes work launched on `stream`, or None if the work runs."""
        self.check(stream)
        if (capture := self.capture) is None:
            return None
        if stream == DEFAULT and self._is_blocking[capture.stream]:
            capture.spoil(
                "operation would make the legacy stream depend on a capturing blocking stream"
            )
        if stream != capture.stream:
            return None
        if capture.is_spoilt:
            capture.spoil("operation failed due to a previous error during capture")
        return capture

    def synchronize(self, stream):
        if self.sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_debug_mode == 1:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        self.forbid_in_capture(stream)
        card.syncs += 1

    def forbid_in_capture(self, stream):
        if capture := self.capture_of(stream):
            capture.spoil("operation not permitted when stream is capturing")


streams = Streams()
