"""The layers of everyday networks agree with eager torch, and need no call of it unless large."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import manifold_opt as mo
from manifold_opt.compiler.cpu import cumulative
from manifold_opt.compiler.ir import lookups
from manifold_opt.compiler.translation import outline
from manifold_opt.compiler.translation.rules import normalization

from ..support import layers
from ..support.programs import FLOATS, Case, Compiled, Draw, check, closely, with_derivatives

FAMILIES = [
    *(layers.losses_on_labels, layers.embeddings, layers.batch_norms),
    *(layers.flips, layers.cumulative_sums),
]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_layer_and_its_derivatives_compile(family, dtype):
    check(family(Draw(dtype)))


@pytest.mark.parametrize("wrong", [-1, 3])
@pytest.mark.parametrize("layer", [F.cross_entropy, lambda x, i: F.embedding(i, x)])
def test_an_index_out_of_range_is_refused(layer, wrong):
    x, indices = torch.eye(3), torch.tensor([0, 1, 2])
    compiled = Compiled(layer, [x, indices])
    with pytest.raises(IndexError, match=f"index {wrong} is out of bounds"):
        compiled.run_on("native", [x, torch.tensor([0, wrong, 2])])


def test_large_layers_stay_with_torch(monkeypatch):
    limits = [(lookups, "MAX_SCORES"), (lookups, "MAX_FLIPPED")]
    for module, name in [*limits, (cumulative, "MAX_ENTRIES"), (normalization, "MAX_ENTRIES")]:
        monkeypatch.setattr(module, name, 11)
    labels = torch.tensor([0, 2, 1, 1])

    def loss(x):
        return F.cross_entropy(F.batch_norm(x.cumsum(0), None, None, training=True), labels)

    callbacks = {"cumsum", "flip", "nll_loss_forward", "nll_loss_backward"}
    callbacks |= {"native_batch_norm", "native_batch_norm_backward"}
    case = Case("loss", with_derivatives(loss), [Draw(torch.float64).normal(4, 3)], closely)
    check([case], callbacks=callbacks)


@pytest.mark.parametrize("backend", ["native", "replay"])
def test_a_batch_with_labels_of_its_own(backend):
    draw = Draw(torch.float64)
    starts, labels = draw.normal(2, 4, 3), torch.tensor([[0, 2, 1, 1], [2, 2, -100, 0]])

    def cost(x, labels):
        rows = F.embedding(labels.clamp_min(0), x).flip(1).cumsum(0)
        return F.cross_entropy(F.batch_norm(x + rows, None, None, training=True), labels)

    def solve(start, labels, **how):
        return mo.gradient_descent(
            mo.Euclidean(4, 3), cost, None, start, args=(labels,), max_iterations=2, **how
        )

    together = solve(starts, labels, batch=True, backend=backend, strict=True)
    assert together.backend == backend
    for point, *instance in zip(together.point, starts, labels, strict=True):
        torch.testing.assert_close(point, solve(*instance, backend="eager").point)


@pytest.mark.parametrize(
    "options",
    [{"batch_first": True, "bidirectional": True}, {"num_layers": 2, "bias": False}],
    ids=str,
)
def test_a_small_lstm_compiles(options):
    torch.manual_seed(0)
    lstm, draw = nn.LSTM(2, 3, **options), Draw(torch.float32)

    def layer(x, h, c, weight):
        return torch.func.functional_call(lstm, {"weight_hh_l0": weight}, (x, (h, c)))

    batch = 2 if lstm.batch_first else 3
    args = [draw.normal(*shape) for shape in [(2, 3, 2), *[(2, batch, 3)] * 2, (12, 3)]]
    check([Case("lstm", with_derivatives(layer), args, closely)])


@pytest.mark.parametrize(
    ("length", "batch", "width"), [(2, 1, 65), (2, 129, 64), (2, 64, 129), (257, 1, 2)]
)
def test_a_large_or_long_lstm_stays_with_torch(length, batch, width):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("Without oneDNN, torch itself runs an LSTM as plain ops.")
    lstm, x = nn.LSTM(1, width), Draw(torch.float32).normal(length, batch, 1)
    program = Compiled(lambda x: lstm(x)[0], [x]).program
    assert "mkldnn_rnn_layer" in {node.name for node in program.body.walk()}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(9, 2, 5, 7), (1, 1, 1, 35), (3, 2, 8, 4)], ids=str)
def test_ops_between_convolutions(shape, dtype):
    def network(x, kernel, rows):
        y = F.batch_norm(F.conv2d(x, kernel, padding=1), None, None, training=True).relu()
        # A broadcast or a sum along one axis of pixels, and a transposition, cannot join them.
        z = y * rows + y.sum(3, keepdim=True) / 8 + y.mT.contiguous().mT * y.mean((2, 3), True)
        return F.conv2d(z.tanh(), kernel, padding=1), y.amax(1), (y > 1).sum((0, 2, 3))

    draw, channels = Draw(dtype), shape[1]
    args = draw.normal(*shape), draw.normal(channels, channels, 3, 3) / 3, draw.normal(shape[2], 1)
    case = Case(shape, with_derivatives(network), args, closely)
    check([case], callbacks={"convolution", "convolution_backward"})


@pytest.mark.parametrize("depth", [1, 12])
def test_convolutions_get_their_images_as_torch_lays_them_out(depth, monkeypatch):
    monkeypatch.setattr(outline, "LONG_TAPE", 50)

    def network(x, kernel):
        for _ in range(depth):
            x = F.conv2d(x, kernel, padding=1)
            for _ in range(4):
                x = (x * x.mean((0, 2, 3), True) + x).tanh()
        return F.conv2d(x, kernel)

    draw = Draw(torch.float64)
    case = Case("network", network, [draw.normal(9, 2, 6, 6), draw.normal(2, 2, 3, 3) / 4], closely)
    compiled = check([case], callbacks={"convolution"})
    assert any(node.op == "invoke" for node in compiled.program.body.walk()) == (depth > 1)
    for call in compiled.built("native").plan.callbacks:
        assert call.reads[0].strides == (72, 36, 6, 1)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(5, 2, padding_idx=0), nn.LSTM(2, 3, 2, dropout=0.3)
        self.head = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Linear(3, 4))

    def forward(self, tokens):
        return self.head(self.lstm(self.table(tokens))[0].flatten(0, 1))


def test_a_network_draws_and_steps_as_in_torch():
    torch.manual_seed(0)
    ours, tokens, labels = Tagger(), torch.randint(5, (2, 6)), torch.randint(4, (12,))
    theirs = copy.deepcopy(ours)

    def loss_and_gradient(model, table):
        table = table.detach().requires_grad_()
        scores = torch.func.functional_call(model, {"table.weight": table}, tokens)
        loss = F.cross_entropy(scores, labels)
        return loss.detach(), *torch.autograd.grad(loss, table)

    table = ours.table.weight.detach()
    compiled = Compiled(lambda table: loss_and_gradient(ours, table), [table])
    assert compiled.callbacks() == {"bernoulli_"}
    torch.manual_seed(1)
    results = compiled.run_on("native", [table])
    torch.manual_seed(1)
    torch.testing.assert_close(tuple(results), loss_and_gradient(theirs, table))
