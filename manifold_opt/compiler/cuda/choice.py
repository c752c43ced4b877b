"""Which CUDA back end suits a program, and what to fall back to if that fails."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..ir.indexing import SCATTERS
from ..ir.program import REDUCTIONS, Block, Node, Program
from ..runtime.fallback import Alternative, Unusable
from ..runtime.interface import Executable, Instances, Summary
from ..runtime.masked import Masked
from .graph_plan import GraphPlan
from .graph_run import Graphs, graph_plan, masked_plan
from .kernel_plan import KernelPlan
from .kernel_run import OneKernel
from .nests import READS_PER_ENTRY, WARP
from .passes import prepared
from .products import ENTRIES_PER_ROW

# One block gets through an op of this size in about the time that a graph spends on a launch.
_MAX_WORK = 2**14
_INSTANCES_TO_FILL_A_GPU = 64
# NVRTC takes about 4 s and 15 s for a kernel of these lengths. A batch gains more by being one.
_MAX_OPS, _MAX_OPS_IN_A_BATCH = 3000, 8000
# The driver sets this much aside for every thread that the GPU could hold, some 270,000 of them.
_MAX_PRIVATE_BYTES = 2048
# The threads of an instance, by its largest op. A batch needs fewer, as it has many instances.
_TEAMS = {64: 32, 512: 128, 4096: 256, math.inf: 512}
_TEAMS_IN_A_BATCH = {16: 1, 512: 32, 4096: 128, math.inf: 256}


class Choice(NamedTuple):
    plan: KernelPlan | GraphPlan
    reason: str

    def summary(self) -> Summary:
        return self.plan.summary()._replace(reason=self.reason)


def choose(name: str, program: Program, instances: Instances | None) -> Choice:
    """It needs no GPU. `name` is 'auto', or the back end that was asked for."""
    single, reason = prepared(program), "It was asked for."
    try:
        if name != "cuda_graph":
            if name == "auto":
                reason = _require_small(single, instances)
            return Choice(_kernel_plan(single, instances), reason)
    except Unusable as error:
        reason = f"The solve is not one kernel, since {error}."
    return Choice(graph_plan(prepared(program, instances) if instances else single), reason)


def alternatives_of(
    first: KernelPlan | GraphPlan, program: Program, instances: Instances | None, *, fuse: bool
) -> list[Alternative]:
    """The chosen plan, and then the slower ones."""

    def graphs(plan: GraphPlan) -> Executable:
        return Masked(Graphs(plan), instances, program.log_row) if instances else Graphs(plan)

    def generated() -> Executable:
        if isinstance(first, GraphPlan):
            return graphs(first)
        return graphs(graph_plan(prepared(program, instances)))

    def masked(fuse: bool) -> Executable:
        # Shared products take a branch, for which the host would have to wait on each trip.
        return graphs(masked_plan(prepared(program, instances, share=False), fuse=fuse))

    by_host = "the host launches plain graphs of torch's ops"
    alternatives = [
        Alternative(
            generated, "A CUDA graph of generated kernels", "the solve runs as a CUDA graph"
        )
    ]
    alternatives += [Alternative(lambda: masked(True), "Inductor's code", by_host)] * fuse
    alternatives.append(Alternative(lambda: masked(False), "A CUDA graph of torch's ops", by_host))
    if isinstance(first, KernelPlan):
        alternatives.insert(
            0, Alternative(lambda: OneKernel(first), "One kernel for the whole solve", "")
        )
    return alternatives


def _kernel_plan(program: Program, instances: Instances | None) -> KernelPlan:
    teams, width = _TEAMS_IN_A_BATCH if instances else _TEAMS, _width(program)
    plan = KernelPlan(program, instances, next(n for most, n in teams.items() if width <= most))
    if plan.memory.private_bytes > _MAX_PRIVATE_BYTES:
        return KernelPlan(program, instances, WARP)
    return plan


def _require_small(program: Program, instances: Instances | None) -> str:
    """Gives the reason to choose one kernel."""
    routines = {node.attribute for node in program.body.walk() if node.op == "invoke"}
    blocks = program.body, *routines
    ops = sum(len(node.inputs) if node.op == "invoke" else 1 for b in blocks for node in b.walk())
    if ops > (_MAX_OPS_IN_A_BATCH if instances else _MAX_OPS):
        raise Unusable(f"its {ops:,} ops would take too long to compile as one")
    # What runs once per launch weighs less than what runs on each step.
    once = max(map(_work, _ops(program.body))) // READS_PER_ENTRY
    work = max(once, *map(_work, _ops(program.main_loop.blocks[0])), 0)
    limit = _MAX_WORK * min(instances.size if instances else 1, _INSTANCES_TO_FILL_A_GPU)
    if work > limit:
        raise Unusable(
            f"its largest op has the work of {work:,} entries, and the limit is {limit:,}"
        )
    return f"Its largest op has the work of {work:,} entries, and up to {limit:,} suit one kernel."


def _width(program: Program) -> int:
    """The most entries that a step works on at once, or keeps in a stack."""
    nodes = list(_ops(program.main_loop.blocks[0]))
    stacks = [node.outputs[0].size // READS_PER_ENTRY for node in nodes if node.op == "put"]
    return max([*map(_work, nodes), *stacks], default=1)


def _ops(block: Block) -> Iterator[Node]:
    routines = {node.attribute for node in block.walk() if node.op == "invoke"}
    for body in (block, *routines):
        yield from (node for node in body.walk() if not node.blocks and node.op != "view")


def _work(node: Node) -> int:
    """In entries of a pointwise op."""
    if node.op == "invoke":  # whose ops count for themselves
        return 0
    if node.op == "put":  # which writes one row
        return node.inputs[2].size
    reads_all = node.op in REDUCTIONS or node.name in SCATTERS
    values = node.outputs + node.inputs * reads_all
    size = max((value.size for value in values if value.layout is torch.strided), default=0)
    if node.op == "sparse_matmul":
        return size * max(1, min(ENTRIES_PER_ROW, node.inputs[0].shape[1]) // READS_PER_ENTRY)
    if node.op == "matmul" or "linalg" in node.name:
        inner = max(node.inputs[0].shape[-1:], default=1)
        return max(size, size * inner // READS_PER_ENTRY)
    return size
