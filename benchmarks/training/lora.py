"""Low-rank adapters (Hu et al., 2022) on a sentence encoder, each with one orthonormal factor."""

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from .base import Training

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RANK, CLASSES, ROWS, BATCH_SIZE, LENGTH = 8, 4, 128, 8, 32


class Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Parameter(nn.init.orthogonal_(torch.empty(frozen.in_features, RANK)))
        self.up = nn.Parameter(torch.zeros(RANK, frozen.out_features))

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + x @ self.down @ self.up


def minilm(tiny: bool, has_loader: bool = False, is_checkpointed: bool = False) -> Training:
    """Padded sequences of random tokens, which each class draws from words of its own."""
    encoder = _encoder(tiny).requires_grad_(False)
    for layer in encoder.encoder.layer:
        attention = layer.attention.self
        attention.query, attention.value = Adapted(attention.query), Adapted(attention.value)
    if is_checkpointed:  # which keeps our loss in Python
        encoder.gradient_checkpointing_enable()
    head = nn.Linear(encoder.config.hidden_size, CLASSES)
    model = nn.ModuleDict({"encoder": encoder, "head": head}).train()

    def loss(tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        states = encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        means = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return F.cross_entropy(head(means), labels)

    labels = torch.arange(ROWS) % CLASSES
    mask = (torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (ROWS, 1))).long()
    tokens = mask * (2000 + 10 * labels[:, None] + torch.randint(10, (ROWS, LENGTH)))
    data = tokens, mask, labels
    loader = DataLoader(TensorDataset(*data), BATCH_SIZE, shuffle=True)
    return Training(
        model,
        loss,
        data,
        steps=22,
        batch_size=BATCH_SIZE,
        learning_rate=3e-3,
        manifolds={
            name: "Stiefel" for name, _ in model.named_parameters() if name.endswith("down")
        },
        fit_options={"data": loader, "args": (), "batch_size": None} if has_loader else {},
    )


def _encoder(tiny: bool) -> transformers.BertModel:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not tiny:
        return transformers.BertModel.from_pretrained(MODEL, add_pooling_layer=False)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=2100, num_hidden_layers=1, **sizes)
    return transformers.BertModel(config, add_pooling_layer=False)
