"""A Lightning `Trainer` drives the optimizers as it drives torch's."""

import pytest
import torch
from torch import nn

import manifold_opt as mo

from ..support.problems import normal


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_a_trainer_accumulates_clips_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = mo.constrain(nn.Linear(5, 2).double(), "weight", mo.Stiefel)

        def training_step(self, x):
            return (self.layer(x) - x[:, :2]).square().mean()

        def configure_optimizers(self):
            optimizer = mo.optim.AdamW(self.parameters(), 0.1, backend="native")
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def fitted(epochs, **options):
        quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=1,
            default_root_dir=tmp_path,
            **dict.fromkeys(quiet, False),
        )
        trainer.fit(model := Model(), torch.utils.data.DataLoader(normal(64, 5), 8), **options)
        return trainer, model.layer.weight.detach()

    fitted(5)[0].save_checkpoint(tmp_path / "half")
    (_, resumed), (_, whole) = fitted(20, ckpt_path=tmp_path / "half"), fitted(20)
    assert torch.equal(resumed, whole) and mo.Stiefel(5, 2).contains(whole.T)
    assert (whole - torch.eye(2, 5)).abs().max() < 0.05
