"""What a program goes through on its way to a GPU, whichever back end then runs it."""

from typing import Any

import torch
from torch import Tensor

from ..ir.builder import Builder
from ..ir.copying import Copier, copy_program
from ..ir.draws import hash_draws
from ..ir.evaluate import evaluator
from ..ir.guards import drop_repeated_checks, guard_indices
from ..ir.lookups import as_indexing
from ..ir.passes import optimize, rewrite
from ..ir.program import UNSET, Block, ExternalCall, Node, Operand, Program, Value
from ..ir.sharing import share_products
from ..ir.vectorize import Instances, vectorize
from ..runtime.residency import needs_host

_MASKED_TRIPS = 8


def prepared(
    program: Program, vectorized: Instances | None = None, *, share: bool = True
) -> Program:
    """A copy that has all its tensors on one device, and whose ops cannot fault there."""
    program = copy_program(program)
    rewrite(program.body, as_indexing)
    if share:
        share_products(program)
        rewrite(program.body, _select_product)
    if vectorized:
        program = vectorize(program, vectorized)
    guard_indices(program)
    hash_draws(program)
    _move_to_device(program)
    drop_repeated_checks(optimize(program).body)
    return program


def _select_product(builder: Builder, node: Node) -> list[Value] | None:
    """Takes A·X out of the branch on whether A is symmetric, which leaves that nothing to do then.

    Otherwise its first arm would launch a copy, and a masked batch would run all three products.
    """
    if node.op != "branch" or len(node.outputs) != 2 or len(set(node.blocks[0].results)) != 1:
        return None
    (same, other), (is_symmetric,) = node.blocks, node.inputs
    if not (same.results[0].made_by("matmul") or same.results[0].made_by("sparse_matmul")):
        return None
    builder.block.nodes += same.nodes
    product, other.results = same.results[0], other.results[1:]
    with builder.inside(nothing := Block()):
        unset = builder.emit("constant", [], product.like(()), UNSET)
        nothing.results = [builder.expand(unset, product.shape)]
    differs = builder.pointwise("logical_not", is_symmetric)
    (second,) = builder.add(Node("branch", [differs], [product.like()], blocks=(other, nothing)))
    return [product, builder.pointwise("where", differs, second, product)]


def _move_to_device(program: Program) -> None:
    """torch lets some operands stay on the CPU, as indices may. A graph could not read them."""
    device, on_host = program.device, needs_host(program)
    routines = {node.attribute for node in program.body.walk() if node.op == "invoke"}
    blocks = [block for body in (program.body, *routines) for block in body.blocks()]
    nodes = [node for block in blocks for node in block.nodes]
    for node in nodes:
        if node.op != "call" or all(v.device == device for v in (*node.inputs, *node.outputs)):
            continue
        if node in on_host:
            node.attribute = _on_its_own_devices(node, device)
        else:
            options = ((k, device if k == "device" else v) for k, v in node.attribute.kwargs)
            node.attribute = node.attribute._replace(kwargs=tuple(options))
    for values in [block.parameters for block in blocks] + [node.outputs for node in nodes]:
        for value in values:
            value.device = device


def _on_its_own_devices(node: Node, device: torch.device) -> ExternalCall:
    devices = [value.device for value in node.inputs]
    outputs = [Value(v.shape, v.dtype, v.device, v.layout) for v in node.outputs]
    evaluate = evaluator(Node("call", node.inputs, outputs, node.attribute, site=node.site))

    def call(*inputs: Tensor) -> list[Any]:
        return [y.to(device) for y in evaluate(*map(Tensor.to, inputs, devices))]

    operands, kept = map(Operand, range(len(devices))), range(len(outputs))
    return ExternalCall(node.name, call, (*operands,), kept=(*kept,), is_custom=True)


def mask_trips(program: Program, on_host: set[Node]) -> None:
    """Each trip of an innermost loop does the work of several, so the host reads fewer flags."""

    def can_be_masked(node: Node) -> bool:
        return not (node.blocks or node.effect or node.op == "put" or node in on_host)

    for loop in list(program.main_loop.blocks[0].walk()):
        if loop.op != "loop" or not all(map(can_be_masked, loop.blocks[0].nodes)):
            continue
        (trip,), body = loop.blocks, Block([value.like() for value in loop.outputs])
        builder = Builder(body)
        flag, *state = Copier().inline(trip, body.parameters, body.nodes)
        for _ in range(_MASKED_TRIPS - 1):
            go_on, *new = Copier().inline(trip, state, body.nodes)
            state = [
                builder.pointwise("where", flag, *pair) for pair in zip(new, state, strict=True)
            ]
            flag = builder.pointwise("logical_and", flag, go_on)
        body.results, loop.blocks = [flag, *state], (body,)
