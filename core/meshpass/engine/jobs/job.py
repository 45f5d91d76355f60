"""What a job is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn


class TrainingJob(NamedTuple):
    """The Engine's first three arguments, and one global batch."""

    model: nn.Module
    loss: Callable[..., torch.Tensor] | None
    optimizer: torch.optim.Optimizer
    batch: Any
