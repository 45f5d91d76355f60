"""The workloads of benchmarks/real.py at other sizes. This needs transformers only when one is made."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch

Size = Literal["tiny", "as written", "large"]

_TEXTS = {
    "llama": (128, 128, 0.0),
    "lengths": (16, 159, 0.0),
    "vocabulary": (128, 128, 0.0),
    "chat": (48, 159, 0.7),
    "experts": (128, 128, 0.0),
}
"""The shortest and longest row as written, and the share of each that is a prompt."""

NAMES = (*_TEXTS, "resnet")

_WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim")
_FACTORS: dict[Size, dict[str, float]] = {
    "tiny": {**dict.fromkeys(_WIDTHS, 1 / 8), "num_hidden_layers": 1 / 4, "vocab_size": 1 / 32, "length": 1 / 8},
    "as written": {},
    "large": {**dict.fromkeys(_WIDTHS, 4), "num_hidden_layers": 3, "length": 16},
}
_RESNETS: dict[Size, tuple[dict[str, Any], int]] = {
    "tiny": ({"hidden_sizes": [8, 8], "depths": [1, 1], "embedding_size": 8}, 32),
    "as written": ({}, 64),
    "large": ({"hidden_sizes": [256, 512, 1024, 2048], "depths": [3, 4, 6, 3], "layer_type": "bottleneck"}, 224),
}
"""Changes to the configuration, and the side of an image. The large one is ResNet-50."""


@dataclass(frozen=True)
class Workload:
    """One of `NAMES`."""

    name: str
    size: Size

    def _scaled(self, key: str, number: int) -> int:
        return int(number * _FACTORS[self.size].get(key, 1))

    def _written(self) -> Any:
        from real import WORKLOADS

        with torch.device("meta"):
            return WORKLOADS[self.name][0]()

    def model(self) -> Any:
        """An unedited transformers model."""
        written = self._written()
        config, keys = written.config, _FACTORS[self.size]
        scaled = {key: self._scaled(key, getattr(config, key)) for key in keys if getattr(config, key, None)}
        config.update(_RESNETS[self.size][0] if self.name == "resnet" else scaled)
        return type(written)(config).train()

    def batches(self, samples: int, count: int) -> list[dict[str, torch.Tensor]]:
        """Global batches on the host."""
        from real import text

        if self.name == "resnet":
            side, generator = _RESNETS[self.size][1], torch.Generator().manual_seed(0)
            images = [torch.randn(samples, 3, side, side, generator=generator) for _ in range(count)]
            return [{"pixel_values": x, "labels": torch.randint(10, (samples,), generator=generator)} for x in images]
        shortest, longest, prompt = _TEXTS[self.name]
        vocabulary = self._scaled("vocab_size", self._written().config.vocab_size)
        batch = text(vocabulary, self._scaled("length", shortest), self._scaled("length", longest), prompt, samples)
        return [batch(step) for step in range(count)]
