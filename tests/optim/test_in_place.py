"""A step on the CPU writes straight into weights and moments, however they lie in memory."""

import pytest
import torch
from torch import nn

import manifold_opt as mo
from manifold_opt.compiler.cpu import Native
from manifold_opt.optim import rows

from ..support.problems import normal


def trained(weights, kind=mo.optim.Adam, manifold=None, **options):
    group = {"params": weights} | ({"manifold": manifold} if manifold else {})
    optimizer = kind([group], lr=0.1, **options)
    for step in range(3):
        for index, weight in enumerate(weights):
            gradient = normal(*weight.shape, seed=10 * step + index)
            weight.grad = torch.empty_like(weight).copy_(gradient)
        optimizer.step()
    assert kind is torch.optim.Adam or optimizer.backend == options.get("backend", "native")
    return [weight.detach() for weight in weights]


def test_flat_weights_in_any_layout_take_torchs_steps():
    def weights():
        tensors = [normal(3, 701), normal(3, 701, seed=1), normal(7, 5).T, normal(6, 8)[:, ::2]]
        tensors += [normal(2, 3, 4, 5, seed=i).permute(0, 3, 1, 2) for i in range(2)]
        return list(map(nn.Parameter, tensors))

    torch.testing.assert_close(trained(weights()), trained(weights(), torch.optim.Adam))


@pytest.mark.parametrize("backend", ["native", "replay"])
def test_the_layout_of_constrained_weights_changes_nothing(backend):
    def weights(count, is_transposed):
        points = [torch.linalg.qr(normal(6, 6, seed=i)).Q.contiguous() for i in range(count)]
        return [nn.Parameter(x.T.contiguous().T if is_transposed else x) for x in points]

    ours = trained(weights(5, True), manifold=mo.Stiefel, backend=backend)
    expected = trained(weights(5, False), manifold=mo.Stiefel, backend="eager")
    torch.testing.assert_close(ours, expected)


def test_large_flat_weights_need_no_second_copy(monkeypatch):
    held, start = [], Native.start
    monkeypatch.setattr(Native, "start", lambda n, x: held.append(n.held_bytes) or start(n, x))
    trained([nn.Parameter(normal(2**13, 10, seed=i)) for i in range(2)])
    assert max(held) < 8 * 2**13


def test_a_step_spares_the_memory_around_a_weight():
    memory = normal(30)
    before = memory.clone()
    trained([nn.Parameter(memory[3:14])])
    assert ((memory != before).nonzero()[:, 0] == torch.arange(3, 14)).all()


@pytest.mark.parametrize("sparse", [False, True])
def test_autograd_notices_a_step(sparse):
    table = nn.Embedding(5, 3, sparse=sparse)
    table(torch.tensor([1])).sum().backward()
    stale = table.weight.square().sum()
    mo.optim.SGD(table.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_moment_of_the_wrong_size_is_never_written_through():
    weight = nn.Parameter(normal(40))
    weight.grad, optimizer = normal(40), mo.optim.Adam([weight])
    optimizer.step()
    optimizer.state[weight]["exp_avg"].data = torch.zeros(1, dtype=weight.dtype)
    with pytest.raises(ValueError, match="'exp_avg' does not fit"):
        optimizer.step()


@pytest.mark.parametrize("add_up", [rows._sums_on_the_host, rows._sums_on_the_device])
@pytest.mark.parametrize(("count", "size"), [(1, 9), (64, 10**6), (300, 7), (2900, 10**5)])
def test_repeated_rows_get_the_sum_of_their_gradients(add_up, count, size):
    indices = torch.randint(size, (count,), generator=torch.Generator().manual_seed(0))
    values = normal(count, 2)
    touched, sums, used = add_up(indices, values)
    table = torch.zeros(size, 2, dtype=values.dtype)
    found = table.index_copy(0, touched[:used], sums[:used])
    torch.testing.assert_close(found, table.index_add(0, indices, values))
    assert len(touched) == len(sums) in (64, 512, 3072)
