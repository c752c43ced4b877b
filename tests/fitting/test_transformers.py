"""Hugging Face's encoders, with low-rank adapters that each have a Stiefel factor."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import manifold_opt as mo

transformers = pytest.importorskip("transformers")

RATE = 1e-2
TOKENS = torch.randint(5, 50, (6, 5), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(5) < torch.tensor([5, 5, 3, 5, 5, 5])[:, None]).long()
LABELS = torch.tensor([0, 1, 2, 0, 1, 2])


class Adapted(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen
        self.down = nn.Parameter(torch.randn(frozen.in_features, 4))
        self.up = nn.Parameter(0.1 * torch.randn(4, frozen.out_features))
        mo.constrain(self, "down", mo.Stiefel)

    def forward(self, x):
        return self.frozen(x) + x @ self.down @ self.up


def adapted(encoder):
    torch.manual_seed(0)
    encoder.requires_grad_(False)
    for layer in encoder.encoder.layer:
        layer.attention.self.value = Adapted(layer.attention.self.value)
    return encoder.double().train()


def loss_of(model, labels, **inputs):
    return F.cross_entropy(model(**inputs).last_hidden_state[:, 0, :3], labels)


def batches():
    pieces = zip(TOKENS.split(2), MASK.split(2), LABELS.split(2), strict=True)
    names = "input_ids", "attention_mask", "labels"
    return [transformers.BatchEncoding(dict(zip(names, piece, strict=True))) for piece in pieces]


def trained(model):
    return [weight.detach().clone() for weight in model.parameters() if weight.requires_grad]


def by_eager_torch(model):
    """torch's own Adam on the flat factors, and Riemannian Adam written out on the others."""
    named = {name: x for name, x in model.named_parameters() if x.requires_grad}
    moments = {x: (0, 0) for name, x in named.items() if name.endswith("down")}
    flat = torch.optim.Adam([x for x in named.values() if x not in moments], lr=RATE)
    for k, batch in enumerate(batches(), 1):
        model.zero_grad()
        loss_of(model, **batch).backward()
        flat.step()
        for weight, (mean, square) in moments.items():
            M, x = mo.Stiefel(*weight.shape), weight.detach().clone()
            gradient = M.projection(x, weight.grad)
            mean = 0.9 * mean + 0.1 * gradient
            square = 0.999 * square + 0.001 * gradient.square().sum()
            direction = mean / (1 - 0.9**k) / ((square / (1 - 0.999**k)).sqrt() + 1e-8)
            weight.data.copy_(M.retraction(x, -RATE * direction))
            moments[weight] = M.transport(x, weight.data, mean), square
    return trained(model)


def by_fit(model, **options):
    options |= {"solver": mo.adam, "data": batches(), "epochs": 1, "learning_rate": RATE}
    return mo.fit(model, lambda batch: loss_of(model, **batch), **options)


def tiny():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes, **dropout)
    return adapted(transformers.BertModel(config, add_pooling_layer=False))


def test_a_bert_compiles_with_a_loader_whose_batches_are_padded_or_not():
    model = tiny()
    expected = by_eager_torch(copy.deepcopy(model))
    assert by_fit(model, strict=True, backend="replay").backend == "replay"
    torch.testing.assert_close(trained(model), expected, rtol=1e-7, atol=1e-9)


def test_a_bert_compiles_with_minibatches_that_are_padded_or_not():
    def run(model, backend):
        def loss(tokens, mask, labels):
            return loss_of(model, labels, input_ids=tokens, attention_mask=mask)

        options = {"args": (TOKENS, MASK, LABELS), "batch_size": 2, "epochs": 3, "strict": True}
        generator = torch.Generator().manual_seed(0)
        result = mo.fit(
            model, loss, solver=mo.adam, generator=generator, backend=backend, **options
        )
        assert result.backend == backend
        return trained(model)

    model = tiny()
    torch.testing.assert_close(run(copy.deepcopy(model), "native"), run(model, "eager"))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_lora_on_minilm_with_gradient_checkpointing_follows_eager_torch():
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    try:
        encoder = transformers.AutoModel.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2", **dropout
        )
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    model = adapted(encoder)
    start = {name: x.detach().clone() for name, x in model.named_parameters() if x.requires_grad}
    expected = by_eager_torch(model)
    model.gradient_checkpointing_enable()

    model.load_state_dict(start, strict=False)
    optimizer = mo.optim.Adam(model.parameters(), lr=RATE)
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, **batch).backward()
        optimizer.step()
    assert optimizer.backend == "native"
    torch.testing.assert_close(trained(model), expected, rtol=1e-7, atol=1e-9)

    model.load_state_dict(start, strict=False)
    with pytest.warns(mo.SlowPathWarning, match="as checkpointing does"):
        assert by_fit(model).backend == "native"
    torch.testing.assert_close(trained(model), expected, rtol=1e-7, atol=1e-9)
