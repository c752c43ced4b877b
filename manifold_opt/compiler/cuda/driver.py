"""CUDA's driver and NVRTC, through cuda-bindings: source in, kernels to launch out."""

import ctypes
import importlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...helpers.diagnostics import Diagnostic
from .. import cache
from ..loops.target import Target
from ..runtime.fallback import Unusable

Argument = tuple[int, type[ctypes.c_void_p] | type[ctypes.c_longlong] | type[ctypes.c_ulonglong]]


class Api:
    """One module of cuda-bindings, whose functions raise on a failure and drop its status."""

    def __init__(self, name: str) -> None:
        try:
            self.types: Any = importlib.import_module(f"cuda.bindings.{name}")
        except ImportError as error:
            raise Unusable(f"the package cuda-bindings is missing ({error}). Install it") from error

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self.types, name)

        def checked(*args: Any) -> Any:
            status, *results = function(*args)
            if status.name.endswith("OUT_OF_MEMORY"):
                raise torch.OutOfMemoryError(f"CUDA out of memory in {name}.")
            if int(status) != 0:
                raise RuntimeError(f"{name} failed with {status.name}")
            return results[0] if len(results) == 1 else results

        return checked

    def release_with(self, owner: object, destroy: str, handle: Any) -> Any:
        # At exit the driver may be gone already, and it frees all of this anyway.
        weakref.finalize(owner, getattr(self.types, destroy), handle).atexit = False
        return handle


def compile_source(source: str, options: Sequence[str]) -> tuple[bytes, str]:
    """Machine code, since a driver older than NVRTC could not load its PTX, and NVRTC's log."""
    nvrtc = Api("nvrtc")
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"solve.cu", 0, [], [])
    try:
        flags = [flag.encode() for flag in ("--std=c++17", *options)]
        (status,) = nvrtc.types.nvrtcCompileProgram(program, len(flags), flags)
        text = bytearray(nvrtc.nvrtcGetProgramLogSize(program))
        nvrtc.nvrtcGetProgramLog(program, text)
        log = text.rstrip(b"\0").decode(errors="replace")
        if int(status) != 0:
            first_error = next((line for line in log.splitlines() if "error" in line), log)
            raise Unusable(f"NVRTC failed with {status.name}: {first_error.strip()}")
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program))
        nvrtc.nvrtcGetCUBIN(program, binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(binary), log


class Module:
    """The kernels of `source`, built or taken from the cache, and unloaded with this object."""

    def __init__(self, source: str, target: Target, device: torch.device) -> None:
        self.cuda, self.was_compiled = Api("driver"), False
        self.diagnostics: list[Diagnostic] = []
        major, minor = torch.cuda.get_device_capability(device)
        options = [
            f"--gpu-architecture=sm_{major}{minor}",
            *["--fmad=false"] * target.fixes_rounding,
        ]
        binary = self._fetch_or_build(source, options)
        with torch.cuda.device(device):
            torch.zeros((), device=device)  # which makes the device's context this thread's
            module = self.cuda.cuModuleLoadData(binary)
        self._module = self.cuda.release_with(self, "cuModuleUnload", module)

    def function(self, name: str) -> Any:
        return self.cuda.cuModuleGetFunction(self._module, name.encode())

    def _fetch_or_build(self, source: str, options: list[str]) -> bytes:
        program, compiler = repr((options, source)), f"NVRTC {Api('nvrtc').nvrtcVersion()}"
        try:
            if binary := cache.fetch(program, compiler):
                return binary
        except cache.CacheError as error:
            self.diagnostics = [cache.unusable(str(error))]
        (binary, _), self.was_compiled = compile_source(source, options), True
        cache.counters["compilations"] += 1
        try:
            cache.store(program, compiler, binary)
        except cache.CacheError as error:
            self.diagnostics = [cache.unusable(str(error))]
        return binary


def kernel_parameters(arguments: Sequence[Argument]) -> tuple[tuple[Any, ...], ...]:
    return tuple(zip(*arguments, strict=True))


def current_stream(cuda: Api, device: torch.device) -> Any:
    return cuda.types.CUstream(torch.cuda.current_stream(device).cuda_stream)
