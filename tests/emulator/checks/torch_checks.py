"""torch on the emulated cuda:0 gives the CPU's answers under CUDA's rules."""

import copy
import ctypes
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import manifold_opt as mo

from .. import RuleBroken, card

A = torch.tensor([[2.0, -1, 0], [-1, 3, 0], [0, 0, 5]], dtype=torch.float64)
START = torch.ones(3, dtype=torch.float64) / 3**0.5
LAYOUTS = pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)


def ones(*shape):
    return torch.ones(shape, device="cuda")


def captured(function, stream=None):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        result = function()
    return graph, result


@pytest.mark.parametrize("mix", [torch.add, torch.dot, lambda *pair: torch.cat(pair)])
def test_devices_do_not_mix(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(ones(3), torch.ones(3))


def test_cpu_scalars_and_indices_do_mix():
    x = ones(3) * torch.tensor(2.0)
    assert card.syncs == 0
    assert x[torch.tensor([0, 2])].tolist() == [2, 2]
    assert (card.syncs, card.copies) == (2, {"to_device": 1, "to_host": 1})


def test_there_is_one_card():
    assert torch.cuda.get_device_capability() == (9, 0)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:1")


def test_fresh_memory_is_garbage_and_is_counted_and_limited():
    before = torch.cuda.memory_allocated()
    x = torch.empty(100, device="cuda")
    assert torch.cuda.memory_allocated() == before + 400
    assert x.isnan().all()
    card.memory_limit = before + 1000
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(200, device="cuda")


SYNCS = [torch.nonzero, torch.linalg.eigh, torch.linalg.svd, torch.matrix_exp, torch.Tensor.cpu]


@pytest.mark.parametrize("op", [*SYNCS, lambda x: x.sum().item(), lambda x: x[x > 0]])
def test_sync_is_refused_in_debug_mode_and_in_a_capture(op):
    x = A.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            op(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with pytest.raises(RuntimeError, match="previous error during capture"):
        captured(lambda: op(x))


@pytest.mark.parametrize(
    "op",
    [
        lambda x, i: x[i],
        lambda x, i: x.index_select(0, i),
        lambda x, i: x[0].gather(0, i),
        lambda x, i: x[0].scatter_add(0, i, x[1]),
        lambda x, i: x.index_add(0, i, x[:1]),
        lambda x, i: x.index_put((i,), x[0]),
        lambda x, i: F.embedding(i, x),
        lambda x, i: F.nll_loss(x[:1], i),
    ],
)
def test_bad_index_is_a_device_assert(op):
    with pytest.raises(RuleBroken, match="device-side assert"):
        op(A.cuda(), torch.tensor([3], device="cuda"))


def test_bad_dimension_is_an_ordinary_error():
    with pytest.raises(IndexError):
        ones(3).sum(2)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "LogSigmoid"])
def test_derivatives_are_the_cpus(name):
    layer = getattr(torch.nn, name)(*(() if name == "LogSigmoid" else (3, 2))).double()

    def derivatives(x):
        value = layer.to(x.device)(x.requires_grad_())[0].square().sum()
        plain = torch.autograd.grad(value, [x, *layer.parameters()], retain_graph=True)
        (gradient,) = torch.autograd.grad(value, x, create_graph=True)
        return value, plain, torch.autograd.grad(gradient.square().sum(), x)

    torch.testing.assert_close(derivatives(A.cuda()), derivatives(A.clone()), check_device=False)


def test_integers_have_no_matrix_product():
    with pytest.raises(NotImplementedError):
        ones(2, 2).long() @ ones(2, 2).long()


def test_log_sigmoid_keeps_no_buffer():
    assert torch.ops.aten.log_sigmoid_forward(ones(2, 2))[1].shape == (0,)


def test_generators():
    generator = torch.Generator("cuda").manual_seed(3)
    torch.manual_seed(3)
    state, first = torch.cuda.get_rng_state(), torch.randn(4, device="cuda")
    assert torch.equal(first, torch.randn(4, device="cuda", generator=generator))
    assert not torch.equal(first.cpu(), torch.randn(4))
    torch.cuda.set_rng_state(state)
    assert torch.equal(first, torch.randn(4, device="cuda"))
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(4, device="cuda", generator=torch.Generator())


def test_round_trips(tmp_path):
    x, file, path = A.cuda(), io.BytesIO(), tmp_path / "x"
    torch.save(x, file)
    safetensors.torch.save_file({"x": x}, path)
    copies = [torch.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(x))]
    copies += [copy.deepcopy(x), safetensors.torch.load_file(path, "cuda")["x"]]
    torch.testing.assert_close(copies, [x] * 4)


@LAYOUTS
def test_sparse_product_and_its_derivative(layout):
    S, X = A.triu().to_sparse(layout=layout).cuda(), A.cuda().requires_grad_()
    (S @ X).sum().backward()
    assert torch.equal(X.grad[:, 0].cpu(), A.triu().sum(0))
    transposed = S.t().to_sparse_csr().clone().detach()
    assert torch.equal(transposed.to_dense().cpu(), A.tril())
    assert ctypes.c_double.from_address(transposed.values().data_ptr()).value == 2
    with pytest.raises(RuntimeError, match=r"cuda|CUDA"):
        S @ A


def test_capture_executes_nothing_and_fixes_addresses():
    x, S, out = A.cuda(), A.to_sparse_csr().cuda(), A.new_zeros(2, 3, 3).cuda()
    order = torch.tensor([2, 1, 0], device="cuda")

    def work():
        torch.mm(x, x, out=out[1])
        return (S @ out[1])[order + 0]

    graph, result = captured(work)
    assert not out.any()
    assert result.isnan().all()
    x.mul_(2)
    graph.replay()
    assert torch.equal(result.cpu(), (4 * A @ A @ A).flip(0))
    assert card.captures == 1


def test_capture_fixes_random_numbers():
    graph, noise = captured(lambda: torch.rand(5, device="cuda"))
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert torch.equal(noise, first)


def test_graph_does_not_keep_its_operands():
    graph, _ = captured(ones(3).exp)
    with pytest.raises(RuleBroken, match="freed"):
        graph.replay()


def test_default_stream_spoils_a_capture_on_a_blocking_one():
    def on_default_stream():
        with torch.cuda.stream(torch.cuda.default_stream()):
            return ones(1)

    assert captured(on_default_stream)[1].item() == 1
    torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle := ctypes.c_void_p()))
    with pytest.raises(RuntimeError, match="previous error during capture"):
        captured(on_default_stream, torch.cuda.ExternalStream(handle.value))


@pytest.mark.parametrize("form", ["dense", "sparse", "batch"])
def test_product_solves_on_the_card(form):
    matrix = {"dense": A, "sparse": A.to_sparse_csr(), "batch": torch.stack([A, A])}[form]
    options = {"args": (matrix.cuda(),), "batch": form == "batch", "strict": True}
    result = mo.trust_regions(mo.Sphere(3), lambda x, A: x @ (A @ x), None, START.cuda(), **options)
    assert result.point.is_cuda
    assert card.launches
    assert (result.cost.cpu() - torch.linalg.eigvalsh(A)[0]).abs().max() < 1e-9
