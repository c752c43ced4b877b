"""What shapes a recording without being an operand in it is guarded, and mere indices are not."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import manifold_opt as mo
from manifold_opt.compiler.trace.recorder import Recorder

from ...support.problems import normal, tensor

M, START = mo.Euclidean(6), normal(6)
with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    GRU = torch.nn.GRU(1, 2).double()


# An op of which torch does not know how it shapes its result.
LIBRARY = torch.library.Library("manifold_opt_reads", "DEF")
LIBRARY.define("ones(Tensor count) -> Tensor")
LIBRARY.impl("ones", lambda count: torch.ones(int(count[0]), dtype=torch.float64), "CPU")


def weighted(parts):
    return sum((i + 1) * part.sum().square() for i, part in enumerate(parts))


def packed(x, lengths, **options):
    return pack_padded_sequence(x.view(3, 2, 1), lengths, **options)


SIZES = {
    "tensor_split": (lambda x, cuts: weighted(x.tensor_split(cuts)), [1, 3], [2, 5]),
    "computed cuts": (lambda x, n: weighted(torch.tensor_split(x, n.cumsum(0))), [1, 2], [2, 3]),
    "used twice": (lambda x, cuts: weighted(x.tensor_split(cuts)) + x[cuts].sum(), [1, 3], [2, 5]),
    "sections": (lambda x, n: weighted(x.tensor_split(n[0])), [2], [3]),
    "narrow": (lambda x, n: weighted(x.narrow(0, n[0], 2)), [1], [3]),
    "unknown op": (lambda x, n: x.sum() * len(torch.ops.manifold_opt_reads.ones(n)), [1], [3]),
    "pack": (lambda x, n: weighted(packed(x, n).data), [3, 1], [2, 2]),
    "recurrence": (
        lambda x, n: weighted(pad_packed_sequence(GRU(packed(x, n, enforce_sorted=False))[0])[0]),
        [1, 3],
        [2, 2],
    ),
}


def assert_first_values(result, cost, *args):
    x = START.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(value := cost(x, *args), x)
    torch.testing.assert_close(result.cost, value.detach())
    torch.testing.assert_close(result.gradient_norm, gradient.norm())


def compiled(cost, *args, **options):
    # Without the checks, which would mend a stale answer.
    options = {"args": args, "max_iterations": 0, "check": False, "strict": True} | options
    return mo.compile(mo.gradient_descent, M, cost, None, START, **options)


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "replay") for name in SIZES), ("tensor_split", "native")],
)
def test_new_sizes_in_args_are_used(name, backend):
    cost, *values = SIZES[name]
    solve = compiled(cost, torch.tensor(values[0]), backend=backend)
    for sizes in map(torch.tensor, [*values, values[0]]):
        result = solve(START, sizes)
        assert result.backend == backend
        assert_first_values(result, cost, sizes)


@pytest.mark.parametrize("name", ["tensor_split", "pack"])
def test_each_instance_of_a_batch_has_its_own_sizes(name):
    cost, *values = SIZES[name]
    with pytest.warns(mo.SlowPathWarning, match="one after another"):
        result = compiled(cost, torch.tensor(values), batch=True, strict=False, backend="replay")()
    for index, sizes in enumerate(values):
        assert_first_values(result.instance(index), cost, torch.tensor(sizes))


def test_plain_calls_see_new_captured_sizes():
    cost, cuts = SIZES["tensor_split"][0], torch.tensor([1, 3])
    for first in (1, 1, 1, 2):
        cuts[0] = first
        options = {"max_iterations": 0, "check": False, "backend": "replay"}
        result = mo.gradient_descent(M, lambda x: cost(x, cuts), None, START, **options)
        assert_first_values(result, cost, cuts)


def test_sizes_that_depend_on_x_keep_the_cost_in_python():
    with pytest.raises(mo.SlowPathError, match="reads a value"):
        compiled(lambda x: weighted(x.tensor_split(x.argmax()[None])))


def test_new_indices_record_nothing(monkeypatch):
    def cost(x, i):
        rows, y = x.view(3, 2), x.clone()
        y[i] = 0
        parts = [
            x[i],
            y,
            rows[i, i.clamp(max=1)],
            x[i.int()],
            x[i.long().contiguous().view(-1)[: len(i)]],
            x.gather(0, i).view_as(i).to(x) * i.to(x) * torch.stack([i, i]).T.sum(1),
            x.index_add(0, i, x.index_select(0, i)).scatter_add(0, i, x.take(i)),
            F.embedding(i, rows),
            F.embedding_bag(i[None], rows),
            F.cross_entropy(x.view(2, 3), i, label_smoothing=0.1),
            F.multi_margin_loss(x.view(2, 3), i),
            F.one_hot(i, 6) * x,
            i.new_tensor([1]) * torch.linalg.lu_factor(x[:4].view(2, 2))[0],
            torch.vmap(lambda row, j: row.gather(0, j[None]))(x.view(2, 3), i),
        ]
        return weighted(parts)

    solve = compiled(cost, torch.tensor([0, 1]), backend="replay")
    monkeypatch.delattr(Recorder, "recording")
    assert_first_values(solve(START, torch.tensor([2, 0])), cost, torch.tensor([2, 0]))


@pytest.mark.parametrize("backend", ["native", "replay"])
@pytest.mark.parametrize(
    "size", [len, lambda t: t.shape[0], torch.numel, lambda t: torch.ones(1).expand_as(t).sum()]
)
def test_captured_tensor_that_is_only_measured(size, backend):
    rows = torch.zeros(2)

    def cost(x):
        return (x - size(rows)).square().sum()

    solve = compiled(cost, backend=backend)
    rows.data = torch.zeros(5)
    assert solve().backend == backend
    assert_first_values(solve(), cost)


@pytest.mark.parametrize("kind", [mo.Euclidean, mo.Euclidean.__mro__[1]])
def test_method_that_is_replaced_on_a_built_in_class(kind, monkeypatch):
    def step():
        options = {"learning_rate": 1, "max_iterations": 1, "backend": "replay", "check": False}
        return mo.stochastic_gradient(mo.Euclidean(1), torch.sum, None, tensor(0), **options).point

    assert [step(), step(), step()] == [-1] * 3
    with monkeypatch.context() as patch:
        for owner in mo.Euclidean.__mro__[: mo.Euclidean.__mro__.index(kind)]:
            if "retraction" in vars(owner):
                patch.delattr(owner, "retraction")
        patch.setattr(kind, "retraction", lambda M, x, v: x + share * v)
        for share in (0.5, 0.25):
            assert step() == -share
    hits = mo.cache_info().memory_hits
    assert step() == -1
    assert mo.cache_info().memory_hits > hits
