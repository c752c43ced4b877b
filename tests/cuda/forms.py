"""Runs the cases of support/programs.py on a card, in each form that generated code can take."""

from functools import partial
from unittest import mock

import torch

from manifold_opt.compiler.cuda import nests
from manifold_opt.compiler.cuda.graph_run import Graphs, graph_plan
from manifold_opt.compiler.cuda.kernel_plan import KernelPlan
from manifold_opt.compiler.cuda.kernel_run import OneKernel
from manifold_opt.compiler.cuda.passes import prepared

from ..support import programs


def _one_kernel(threads, program):
    return OneKernel(KernelPlan(prepared(program), None, threads))


def _graph(small, program):
    with mock.patch.object(nests, "SMALL", small):
        return Graphs(graph_plan(prepared(program)))


FORMS = {
    "cuda_kernel by a thread": partial(_one_kernel, 1),
    "cuda_kernel by a warp": partial(_one_kernel, 32),
    "cuda_kernel by a block": partial(_one_kernel, 128),
    "cuda_graph as usual": partial(_graph, nests.SMALL),
    "cuda_graph with all arrays spread": partial(_graph, 1),
}


def running_as(*forms):
    """A context in which `programs.check` and `programs.Compiled` use those forms."""
    chosen = {form: FORMS[form] for form in forms}
    return mock.patch.multiple(programs, DEVICE=torch.device("cuda", 0), BACKENDS=chosen)
