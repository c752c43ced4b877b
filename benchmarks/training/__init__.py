"""Everyday training through `mo.fit`, beside torch.optim with geoopt."""

# A row: the "module.function" that builds its `Training`, and that function's arguments.
# They are named and not imported, so that a process holds only the packages of its own row.
ROWS: dict[str, tuple[str, dict[str, object]]] = {
    "mlp": ("digits.mlp", {}),
    "cnn": ("digits.cnn", {}),
    "poincare-50k": ("poincare.tree", {"nodes": 50_000}),
    "poincare-500k": ("poincare.tree", {"nodes": 500_000}),
    "lora": ("lora.minilm", {}),
    "lora-loader": ("lora.minilm", {"has_loader": True}),
    "lora-checkpointed": ("lora.minilm", {"is_checkpointed": True}),
    "rnn": ("digits.recurrent", {"kind": "RNN"}),
    "gru": ("digits.recurrent", {"kind": "GRU"}),
    "lstm": ("digits.recurrent", {"kind": "LSTM"}),
    "pinn": ("pinn.burgers", {}),
    "pinn-dense": ("pinn.burgers", {"is_dense": True}),
}
