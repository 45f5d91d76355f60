"""A diffusers UNet that learns to predict noise, with a sharded average of its weights.

torchrun --nproc-per-node 2 examples/real_loops/diffusion.py --output unet
"""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel
from toy_data import bars

from meshpass import auto

NOISE = DDPMScheduler()


def objective(unet: Any, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """How far the UNet is from the noise that was added."""
    images = batch[0]
    noise, times = torch.randn_like(images), torch.randint(len(NOISE), images.shape[:1], device=images.device)
    return F.mse_loss(unet(NOISE.add_noise(images, noise, times), times).sample, noise)


def main() -> None:
    """Train, and save the average for `from_pretrained`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a UNet2DModel's name or folder; by default, a new one")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", default="unet")
    options = parser.parse_args()
    torch.manual_seed(0)
    unet = (
        UNet2DModel.from_pretrained(options.model)
        if options.model
        else UNet2DModel(32, block_out_channels=(32, 64, 64, 128))
    )
    strategy = {"sharding": {"stage": 2}, "max_grad_norm": 1.0, "ema": {"decay": 0.9, "evaluate": True}}
    optimizer = torch.optim.AdamW(unet.parameters(), lr=5e-4)
    engine = auto.Engine(unet.train(), optimizer=optimizer, objective=objective, strategy=strategy)
    size = unet.config.sample_size
    engine.fit(bars(256, size), 8, max_steps=options.steps, valid_data=bars(16, size, seed=1))
    with engine.using("ema"), engine.gathered():
        if os.environ.get("RANK", "0") == "0":
            unet.save_pretrained(options.output)


if __name__ == "__main__":
    main()
