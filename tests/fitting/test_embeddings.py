"""With `sparse=True`, a step of `fit` moves only the rows of its batch."""

import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import manifold_opt as mo
from manifold_opt.compiler.cpu.executable import Native
from manifold_opt.compiler.cpu.plan import Opcode

from ..support.manifold_examples import seeded
from ..support.problems import normal

ROWS = 1200


class Tagger(nn.Module):
    def __init__(self, kind=nn.Embedding, **options):
        super().__init__()
        torch.manual_seed(0)
        self.table = kind(ROWS, 3, sparse=True, dtype=torch.float64, **options)
        self.head = nn.Linear(3, 1, dtype=torch.float64)
        self.table.weight.data.mul_(0.1)

    def forward(self, words, y):
        vectors = self.table(words).tanh()
        vectors = vectors.sum(1) if vectors.ndim == 3 else vectors
        return (self.head(vectors)[:, 0] - y).square().mean()


def batches(lengths=(4,) * 6, rows=30):
    """Rows repeat within a batch, and rest in some batches."""
    return [
        (torch.randint(rows, (5, length), generator=seeded(i)), normal(5, seed=i))
        for i, length in enumerate(lengths)
    ]


def by_torch(model, data, optimizers=None):
    model = copy.deepcopy(model)
    made = (optimizers or with_sparse_adam)(model)
    for batch in data:
        model.zero_grad()
        model(*batch).backward()
        for optimizer in made:
            optimizer.step()
    return model


def with_sparse_adam(model):
    table = torch.optim.SparseAdam([model.table.weight], 0.05, eps=1e-4)
    return table, torch.optim.Adam(model.head.parameters(), 0.05, eps=1e-4)


def by_fit(model, data, loss=None, **options):
    options = {"learning_rate": 0.05, "eps": 1e-4, "max_iterations": len(data)} | options
    return mo.fit(model, loss or model, solver=mo.adam, data=data, **options)


def assert_same(model, expected, tolerance=1e-12):
    states = model.state_dict(), expected.state_dict()
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("backend", ["native", "replay", "eager"])
def test_flat_rows_take_the_steps_of_sparse_adam(backend):
    expected = by_torch(model := Tagger(), batches())
    result = by_fit(model, batches(), backend=backend, strict=True)
    assert result.backend == backend and not result.diagnostics
    assert_same(model, expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.Embedding, {"padding_idx": 2}),
        (nn.EmbeddingBag, {"mode": "sum"}),
        (nn.EmbeddingBag, {"mode": "mean", "padding_idx": -ROWS}),
    ],
)
def test_padding_and_bags(kind, options):
    data = batches(rows=6)
    data[2] = torch.full((5, 4), options.get("padding_idx", 0) % ROWS), data[2][1]
    expected = by_torch(model := Tagger(kind, **options), data)
    by_fit(model, data, backend="replay", strict=True)
    assert_same(model, expected)


@pytest.mark.parametrize("manifold", [mo.PoincareBall, mo.Sphere])
def test_curved_rows_take_the_steps_of_the_optimizer(manifold):
    options = {"eps": 1e-4, "weight_decay": 0.1, "decoupled_weight_decay": True}
    model = mo.constrain(Tagger(), "table.weight", manifold)
    before = model.table.weight.detach().clone()
    expected = by_torch(
        model, batches(), lambda m: [mo.optim.Adam(m.parameters(), 0.05, **options)]
    )
    assert by_fit(model, batches(), strict=True, **options).backend == "native"
    assert_same(model, expected)
    torch.testing.assert_close(model.table.weight[30:], before[30:], rtol=0, atol=1e-15)


def test_norms_count_each_row_once():
    model, (batch,) = Tagger(), batches([4], rows=6)
    reference, before = copy.deepcopy(model), nn.utils.parameters_to_vector(model.parameters())
    reference.table.sparse = False
    reference(*batch).backward()
    norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
    torch.optim.SGD(reference.parameters(), 0.1).step()
    options = {"learning_rate": 0.1, "max_grad_norm": 0.01, "max_iterations": 1}
    result = mo.fit(model, model, solver=mo.stochastic_gradient, args=batch, **options)
    assert_same(model, reference)
    moved = (nn.utils.parameters_to_vector(model.parameters()) - before).norm()
    torch.testing.assert_close(result.history.gradient_norm[0], norm)
    torch.testing.assert_close(result.history.step_size[1], moved)


def test_longer_and_shorter_batches_and_a_resumed_solve(tmp_path):
    data = batches([2, 1, 3, 2, 9, 4])
    expected = by_torch(Tagger(), data)
    by_fit(Tagger(), data, max_iterations=4, checkpoint=tmp_path / "saved", backend="replay")
    result = by_fit(model := Tagger(), data, resume=tmp_path / "saved", backend="replay")
    assert_same(model, expected)
    assert len(result.history.cost) == 7 and result.history.cost.isfinite().all()


def test_a_loss_in_python_with_a_varying_number_of_lookups():
    class Choosy(Tagger):
        def forward(self, words, y):
            return super().forward(words[:, : 1 + int(self.head.bias.item() > 0)], y * 0 + 9)

    model = Choosy()
    model.head.bias.data.fill_(-0.12)
    expected = by_torch(model, batches())
    with pytest.warns(mo.SlowPathWarning, match="reads a value"):
        assert by_fit(model, batches()).backend == "native"
    assert_same(model, expected)
    assert model.head.bias > 0


def test_lookups_by_the_function_and_drawn_in_the_loss():
    ours, theirs = (normal(ROWS, 3).requires_grad_() for _ in range(2))

    def loss(weight, words, y):
        drawn = words + torch.randint(1, words.shape)
        return (F.embedding(drawn, weight, sparse=True).sum((1, 2)) - y).square().sum()

    optimizer = torch.optim.SparseAdam([theirs], 0.05, eps=1e-4)
    for batch in batches():
        optimizer.zero_grad()
        loss(theirs, *batch).backward()
        optimizer.step()
    result = by_fit([ours], batches(), functools.partial(loss, ours), strict=True)
    assert result.backend == "native"
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)


def test_a_rejected_step_leaves_the_table_as_it_was():
    data = batches()
    data[3] = data[3][0], torch.full((5,), torch.nan, dtype=torch.float64)
    expected = by_torch(model := Tagger(), data[:2])
    by_fit(model, data, max_iterations=3)
    assert_same(model, expected)


def test_a_callback_may_write_to_the_table():
    def shrink(model):
        model.table.weight.data.mul_(0.9)

    class Shrinking:
        def __init__(self, model):
            self.step = lambda: shrink(model)

    expected = by_torch(
        model := Tagger(), batches(), lambda m: [*with_sparse_adam(m), Shrinking(m)]
    )
    by_fit(model, batches(), callback=lambda _: shrink(model))
    assert_same(model, expected)


def test_a_native_step_touches_no_whole_table(monkeypatch):
    model, (words, y) = Tagger(), batches([4])[0]
    mo.constrain(model, "table.weight", mo.PoincareBall)
    plans, start = [], Native.start
    monkeypatch.setattr(Native, "start", lambda x, y: plans.append(x.plan) or start(x, y))
    mo.fit(model, model, solver=mo.adam, args=(words, y), batch_size=2, max_iterations=3)
    steps = plans[-1].instructions
    in_loop = steps[[step.code for step in steps].index(Opcode.STEP) :]
    large = [step for step in in_loop if any(a.window.size >= ROWS for a in step.arrays)]
    assert large and all(step.code is Opcode.KERNEL and step.work < ROWS / 4 for step in large)


def test_a_table_stays_in_place_between_the_batches_of_a_loader(monkeypatch):
    def starts(steps):
        runs.clear()
        by_fit(Tagger(), batches(), max_iterations=steps)
        return len(runs)

    runs, start = [], Native.start
    monkeypatch.setattr(Native, "start", lambda x, y: runs.append(x) or start(x, y))
    assert starts(9) == starts(2)
    assert sum(runs[-1].plan.is_table) == 3  # the table and its two moments


def dense(model):
    model = copy.deepcopy(model)
    model.table.sparse = False
    return model


def test_a_table_that_is_also_used_whole_is_dense_as_in_torch():
    class Tied(Tagger):
        def forward(self, words, y):
            return super().forward(words, y) + self.table.weight.square().mean()

    expected = by_torch(
        Tied(), batches(), lambda m: [torch.optim.Adam(m.parameters(), 0.05, eps=1e-4)]
    )
    result = by_fit(model := Tied(), batches(), strict=True, backend="replay")
    assert not result.diagnostics
    assert_same(model, expected)


@pytest.mark.parametrize("solver", [mo.lbfgs, mo.trust_regions])
def test_other_solvers_ignore_it(solver):
    model, options = Tagger(), {"solver": solver, "args": batches()[0], "max_iterations": 3}
    options["backend"] = "replay"
    mo.fit(expected := dense(model), expected, **options)
    assert mo.fit(model, model, strict=True, **options).backend == "replay"
    assert_same(model, expected)


def test_the_padding_row_rests_under_any_solver():
    model = dense(Tagger(padding_idx=2))
    options = {"args": batches(rows=6)[0], "max_iterations": 3, "backend": "replay"}
    result = mo.fit(model, model, solver=mo.lbfgs, strict=True, **options)
    assert result.cost < result.history.cost[0] and not model.table.weight[2].any()


class Checkpointed(Tagger):
    def forward(self, words, y):
        return checkpoint(super().forward, words, y, use_reentrant=False)


@pytest.mark.parametrize(
    ("kind", "manifold", "cause"),
    [(Tagger, mo.Stiefel, "one by one"), (Checkpointed, mo.Sphere, "plain backward")],
)
def test_it_says_when_all_rows_move(kind, manifold, cause):
    model = mo.constrain(kind(), "table.weight", manifold)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mo.SlowPathWarning)
        by_fit(expected := dense(model), batches(), backend="replay")
        with pytest.warns(RuntimeWarning, match=cause):
            result = by_fit(model, batches(), backend="replay")
    assert "dense_embedding" in [each.code for each in result.diagnostics]
    assert_same(model, expected)


def test_a_solve_that_began_dense_goes_on_so():
    model = mo.constrain(Tagger(), "table.weight", mo.Sphere)
    by_fit(expected := dense(model), batches(), backend="replay")
    first = by_fit(dense(model), batches(), max_iterations=3, backend="replay")
    with pytest.warns(RuntimeWarning, match="resumed"):
        by_fit(model, batches(), resume=first, backend="replay")
    assert_same(model, expected)


def test_an_index_out_of_range_is_an_error():
    data = batches()
    data[2][0][0, 0] = -1
    with pytest.raises(IndexError):
        by_fit(Tagger(), data)


def test_a_lookup_with_no_gradient_moves_no_row():
    class Mining(Tagger):
        def forward(self, words, y):
            with torch.no_grad():
                y = y + self.table(torch.arange(15)).mean()
            return super().forward(words, y + self.table(torch.arange(15, 30)).detach().mean())

    expected = by_torch(model := Mining(), batches())
    by_fit(model, batches(), strict=True, backend="replay")
    assert_same(model, expected)


def test_a_lookup_inside_a_scan_is_dense():
    class Scanning(Tagger):
        def forward(self, words, y):
            total, _ = mo.scan(lambda h, w: (h + self.table(w), ()), y.new_zeros(5, 3), words.T)
            return (self.head(total)[:, 0] - y).square().mean()

    by_fit(expected := dense(model := Scanning()), batches(), backend="replay")
    with pytest.warns(RuntimeWarning, match="mo.scan"):
        by_fit(model, batches(), backend="replay")
    assert_same(model, expected)


def test_weight_decay_leaves_out_what_the_loss_ignores():
    model = Tagger()
    model.spare = mo.constrain(nn.Linear(2, 2, dtype=torch.float64), "weight", mo.Positive)
    options = {"eps": 1e-4, "weight_decay": 0.1}
    expected = by_torch(
        model, batches(), lambda m: [mo.optim.Adam(m.parameters(), 0.05, **options)]
    )
    by_fit(model, batches(), strict=True, backend="replay", **options)
    assert_same(model, expected)
