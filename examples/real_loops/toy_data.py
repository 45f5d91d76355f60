"""Data that needs no download: Python's own help texts, and pictures of bars."""

from __future__ import annotations

from pydoc_data.topics import topics

import torch
from torch.utils.data import TensorDataset


def paragraphs() -> list[tuple[str, str]]:
    """Each with the name of its topic."""
    parts = [(name, " ".join(part.split())) for name, text in sorted(topics.items()) for part in text.split("\n\n")]
    return [(name, part) for name, part in parts if 80 < len(part) < 400]


def bars(count: int, size: int, seed: int = 0) -> TensorDataset:
    """Noisy pictures in [-1, 1] with one bright bar. The label is its colour, plus three if it is upright."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(6, (count,), generator=generator)
    images = torch.rand(count, 3, size, size, generator=generator) / 5 - 1
    for image, label, place in zip(
        images, labels, torch.randint(size * 3 // 4, (count,), generator=generator), strict=True
    ):
        image[label % 3].narrow(int(label) // 3, int(place), size // 4).fill_(1)
    return TensorDataset(images, labels)
