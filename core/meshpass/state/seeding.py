"""Keying the host's random numbers."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from meshpass.distributed.consistency import digest


@contextmanager
def seeded(*key: object) -> Iterator[None]:
    """Key the host's random numbers, so that augmentation depends on the sample and not on who loads it."""
    saved = torch.get_rng_state(), random.getstate(), np.random.get_state()
    seed = digest(*key) % 2**32
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(saved[0])
        random.setstate(saved[1])
        np.random.set_state(saved[2])
