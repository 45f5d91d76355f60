"""The states of random generators, whichever library they are from."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def global_generators(device: torch.device) -> list[Any]:
    """Python's, numpy's and torch's, the device's last."""
    on_device = [torch.cuda.default_generators[device.index or 0]] if device.type == "cuda" else []
    return [random, np.random, torch.default_generator, *on_device]


def state_of(generator: Any) -> Any:
    """For a generator of any of the three libraries."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    """The reverse."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


@contextmanager
def unmoved(generators: Sequence[Any]) -> Iterator[None]:
    """Afterwards they are in the state that they were in."""
    before = list(map(state_of, generators))
    try:
        yield
    finally:
        list(map(set_state, generators, before))


def seed_all(key: int) -> None:
    """Seed the global generators of the host."""
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)


def advance(generator: Any) -> None:
    """Draw once."""
    torch.rand((), generator=generator, device=generator.device) if isinstance(
        generator, torch.Generator
    ) else generator.random()
