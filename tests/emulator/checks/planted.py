"""A script for the sanitizers: runs each `KERNEL:FAULT` of its arguments in a process of its own.

It prints JSON, with the exit status and the report of each. Forking spares an import of torch.
"""

import json
import os
import sys
import tempfile

import torch

from .launching import Module


def total(module, fault):
    values = torch.arange(3000.0, dtype=torch.float64, device="cuda")
    for _ in range(2):
        assert module.total(values, 6, fault) == values.sum().item() or fault


def swap_lanes(module, fault):
    module.launch("swap_lanes", 1, 32, out := _vector(32), fault)
    assert out.tolist() == [lane ^ 1 for lane in range(32)]


def write_first(module, fault):
    module.launch("write_first", 2, 1, out := _vector(2), fault)
    assert out[0] == 1


def fill(module, fault):
    module.launch("fill", 2, 32, out := _vector(41), 41, fault)
    assert out.tolist() == list(range(0, 82, 2)) or fault


def _vector(size):
    return torch.empty(size, dtype=torch.float64, device="cuda")


def _outcome(module, case):
    name, fault = case.split(":")
    with tempfile.TemporaryFile("w+") as errors:
        if not (child := os.fork()):
            os.dup2(errors.fileno(), 2)
            try:
                globals()[name](module, int(fault))
            except BaseException as error:
                os.write(2, repr(error).encode())
                os._exit(1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        errors.seek(0)
        return status, errors.read()


if __name__ == "__main__":
    torch.set_num_threads(1)
    kernels = Module()
    print(json.dumps({case: _outcome(kernels, case) for case in sys.argv[1:]}))
