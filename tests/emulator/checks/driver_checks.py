"""Graphs through the driver's API. These run with cuda-bindings 12.9 and with 13."""

import os

import cuda.bindings
import pytest
import torch
from cuda.bindings import driver, nvrtc

from .. import RuleBroken, card
from .launching import Module, call, parameters

IS_12 = hasattr(driver, "cuGraphAddNode_v2")


@pytest.fixture(scope="module")
def module():
    return Module()


def captured(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
        function()
    return graph


def add_kernel(graph, after, function, *arguments):
    launch = driver.CUDA_KERNEL_NODE_PARAMS()
    launch.func, launch.kernelParams = function, parameters(*arguments)
    launch.gridDimX = launch.gridDimY = launch.gridDimZ = 1
    launch.blockDimX = launch.blockDimY = launch.blockDimZ = 1
    return [call(driver.cuGraphAddKernelNode, graph, after, len(after), launch)]


def conditional(kind, handle):
    node = driver.CUgraphNodeParams()
    node.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    node.conditional.type = getattr(driver.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}")
    node.conditional.handle, node.conditional.size = handle, 1
    node.conditional.ctx = call(driver.cuCtxGetCurrent)
    return node


def repeat(module, child, kind="WHILE", sets_again=True):
    """Runs `child` as the body of a node whose condition holds three times."""
    left, count_down = torch.full((), 3, device="cuda"), module.function("count_down")
    graph = call(driver.cuGraphCreate, 0)
    handle = call(driver.cuGraphConditionalHandleCreate, graph, call(driver.cuCtxGetCurrent), 0, 0)
    last, node = add_kernel(graph, [], count_down, left, handle), conditional(kind, handle)
    call(driver.cuGraphAddNode, graph, last, *[None] * (not IS_12), 1, node)
    body, inner = node.conditional.phGraph_out[0], driver.CUgraph(child.raw_cuda_graph())
    last = [call(driver.cuGraphAddChildGraphNode, body, [], 0, inner)]
    if sets_again:
        add_kernel(body, last, count_down, left, handle)
    executable = call(driver.cuGraphInstantiate, graph, 0)
    call(driver.cuGraphDestroy, graph)
    call(driver.cuGraphLaunch, executable, call(driver.cuStreamCreate, 1))
    call(driver.cuGraphExecDestroy, executable)


def test_the_intended_bindings_are_in_use():
    assert cuda.bindings.__version__.startswith(os.environ.get("EXPECTED_BINDINGS", "1"))
    assert call(nvrtc.nvrtcVersion)[0] == (12 if IS_12 else 13)


@pytest.mark.parametrize(("kind", "trips"), [("WHILE", 3), ("IF", 1)])
def test_conditional_node(module, kind, trips):
    x, handles = torch.ones(2, device="cuda"), dict(card.handles)
    repeat(module, captured(lambda: x.mul_(2)), kind)
    assert x.tolist() == [2**trips] * 2
    assert card.nodes == {"KERNEL": 1 + 2 * trips, "GRAPH": trips, "CONDITIONAL": 1}
    assert (card.ops, card.kernels) == ({"mul_": trips}, {"count_down": 1 + trips})
    assert [launch.kind for launch in card.launches] == ["graph"]
    assert card.handles == handles


def test_condition_must_be_set_for_each_trip(module):
    with pytest.raises(RuleBroken, match="condition is undefined"):
        repeat(module, captured(lambda: None), sets_again=False)


def test_child_graph_may_not_allocate(module):
    card.allocating, x = {"exp"}, torch.ones(2, device="cuda")
    child = captured(x.exp)
    nodes, _ = call(driver.cuGraphGetNodes, driver.CUgraph(child.raw_cuda_graph()), 2)
    kinds = [call(driver.cuGraphNodeGetType, node).name for node in nodes]
    assert kinds == ["CU_GRAPH_NODE_TYPE_MEM_ALLOC", "CU_GRAPH_NODE_TYPE_KERNEL"]
    with pytest.raises(RuntimeError, match="NOT_SUPPORTED"):
        repeat(module, child)


def test_launch_into_a_capture_runs_on_replay(module):
    out = torch.zeros(3, dtype=torch.float64, device="cuda")
    graph = captured(lambda: module.launch("write_first", 3, 1, out, 0))
    assert out.tolist() == [0, 0, 0]
    graph.replay()
    assert out.tolist() == [1, 1, 1]


def test_unloaded_module_cannot_run():
    module = Module()
    graph = captured(lambda: module.launch("diverge", 1, 32, 0))
    call(driver.cuModuleUnload, module.handle)
    with pytest.raises(RuleBroken, match="unloaded"):
        graph.replay()


def test_call_that_the_bindings_reject_breaks_a_rule():
    graph = call(driver.cuGraphCreate, 0)
    with pytest.raises(RuleBroken, match="rejects"):
        driver.cuGraphCreate("flags")
    with pytest.raises(RuleBroken, match="rejects"):  # the other version's form
        driver.cuGraphAddNode(graph, [], *[None] * IS_12, 0, conditional("IF", 0))
    if IS_12:
        with pytest.raises(RuleBroken, match="too small"):  # a RuntimeError, as no driver is
            driver.cuGraphAddNode_v2(graph, [driver.CUgraphNode(1)], None, 1, conditional("IF", 0))


def test_call_that_is_not_emulated_breaks_a_rule():
    with pytest.raises(RuleBroken, match="cuMemAlloc is not emulated"):
        driver.cuMemAlloc(8)
