"""A pretrained image classifier, tuned with Lightning.

python examples/real_loops/lightning_classifier.py --devices 2
"""

from __future__ import annotations

import argparse
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from toy_data import bars
from transformers import AutoModelForImageClassification

from meshpass_lightning import MeshpassStrategy


class Classifier(lightning.LightningModule):
    """Nothing in it knows of Meshpass."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.network = AutoModelForImageClassification.from_pretrained(name, num_labels=6, ignore_mismatched_sizes=True)

    def training_step(self, batch: Any) -> torch.Tensor:
        loss = F.cross_entropy(self.network(batch[0]).logits, batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Any) -> None:
        self.log("accuracy", (self.network(batch[0]).logits.argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main() -> None:
    """Train for an epoch, and print the accuracy."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--output", default="classifier")
    options = parser.parse_args()
    strategy = MeshpassStrategy({"sharding": {"stage": 2}})
    trainer = lightning.Trainer(
        strategy=strategy, devices=options.devices, max_epochs=1, gradient_clip_val=1.0, default_root_dir=options.output
    )
    train, valid = bars(8 * options.steps * options.devices, 64), bars(64, 64, seed=1)
    trainer.fit(Classifier(options.model).train(), DataLoader(train, 8, shuffle=True), DataLoader(valid, 16))
    trainer.print(f"accuracy {trainer.callback_metrics['accuracy']:.2f}")


if __name__ == "__main__":
    main()
