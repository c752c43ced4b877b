"""Compiles, loads and launches hand-written kernels, as a user of cuda-bindings would."""

import ctypes
from pathlib import Path

import torch
from cuda.bindings import driver, nvrtc

SOURCE = Path(__file__).with_name("kernels.cu").read_text()


def call(function, *arguments):
    status, *results = function(*arguments)
    if int(status):
        raise RuntimeError(status.name)
    return results[0] if len(results) == 1 else results


def image_of(source):
    program = call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernels.cu", 0, [], [])
    try:
        options = [b"--gpu-architecture=sm_90", b"--std=c++17"]
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
            log = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
            call(nvrtc.nvrtcGetProgramLog, program, log)
            raise RuntimeError(f"NVRTC failed: {log.decode()}")
        image = bytearray(call(nvrtc.nvrtcGetCUBINSize, program))
        call(nvrtc.nvrtcGetCUBIN, program, image)
        return bytes(image)
    finally:
        call(nvrtc.nvrtcDestroyProgram, program)


def parameters(*arguments):
    """Tensors go as pointers, and integers in 64 bits."""
    values = tuple(a.data_ptr() if isinstance(a, torch.Tensor) else int(a) for a in arguments)
    is_tensor = (isinstance(argument, torch.Tensor) for argument in arguments)
    return values, tuple(ctypes.c_void_p if each else ctypes.c_longlong for each in is_tensor)


class Module:
    def __init__(self, source=SOURCE):
        self.handle = call(driver.cuModuleLoadData, image_of(source))

    def function(self, name):
        return call(driver.cuModuleGetFunction, self.handle, name.encode())

    def launch(self, name, blocks, threads, *arguments):
        stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        sizes = (blocks, 1, 1, threads, 1, 1)
        given = parameters(*arguments)
        call(driver.cuLaunchKernel, self.function(name), *sizes, 0, stream, given, 0)

    def total(self, values, blocks, fault=0):
        partials, result = values.new_empty(blocks), values.new_empty(())
        arrivals = torch.zeros((), dtype=torch.int32, device="cuda")
        self.launch("total", blocks, 128, values, len(values), partials, arrivals, result, fault)
        return result.item()
