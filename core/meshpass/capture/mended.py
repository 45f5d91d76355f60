"""Torch functions that refuse, on fake tensors, arguments that they take on real ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F


def _with_byte_labels(loss: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(loss)
    def mended(input: torch.Tensor, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return loss(input, target.long() if target.dtype is torch.uint8 else target, *args, **kwargs)

    return mended


@wraps(F.batch_norm)
def _batch_norm(x: torch.Tensor, mean: Any, variance: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """With `momentum=None`, a module's momentum is one over its count of batches, which is a tensor here."""
    momentum = kwargs.get("momentum")
    if not isinstance(momentum, torch.Tensor):
        return F.batch_norm(x, mean, variance, *args, **kwargs)
    latest = torch.zeros_like(mean), torch.zeros_like(variance)
    result = F.batch_norm(x, *latest, *args, **{**kwargs, "momentum": 1.0})
    for running, new in zip((mean, variance), latest, strict=True):
        running.add_((new - running) * momentum)
    return result


MENDED: dict[Any, Callable[..., torch.Tensor]] = {
    F.cross_entropy: _with_byte_labels(F.cross_entropy),
    F.nll_loss: _with_byte_labels(F.nll_loss),
    F.batch_norm: _batch_norm,
}
