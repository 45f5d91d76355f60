"""Torch functions that refuse, on fake tensors, arguments that they take on real ones."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F

from meshpass._torch import is_from_data
from meshpass.capture.recording import FunctionCall, Recording
from meshpass.layout import Shard
from meshpass.ops import Meta
from meshpass.ops.probe import RowDims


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


def ctc_loss(recording: Recording, *args: Any, **kwargs: Any) -> torch.Tensor:
    """torch's own op reads the lengths to work out a shape. A loss for each sample has a known one."""
    bound = inspect.signature(F.ctc_loss).bind(*args, **kwargs)
    bound.apply_defaults()
    scores, targets, frames, lengths, blank, reduction, zero_infinity = bound.args
    if scores.ndim != 3 or not all(isinstance(given, torch.Tensor) for given in (frames, lengths)):
        return F.ctc_loss(*args, **kwargs)
    if (
        is_joined := targets.ndim == 1
    ):  # They lie end to end. One that is longer than its frames has an infinite loss anyway.
        places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(scores.shape[0] + 1, device=lengths.device)
        targets = F.pad(targets, (0, scores.shape[0] + 1), value=blank)[places]

    def run(given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        own_lengths = given[3].clamp(max=given[1].shape[1]) if is_joined else given[3]
        return [F.ctc_loss(given[0], given[1], given[2], own_lengths, blank, "none", zero_infinity)]

    rows = RowDims((Shard(1), Shard(0), Shard(0), Shard(0)), (Shard(0),))
    call = FunctionCall("ctc_loss", run, (Meta((scores.shape[1],), (), scores.dtype),), recording.device, rows=rows)
    (each,) = recording.mark(call, [scores, targets, frames, lengths])
    if reduction == "mean":
        return torch.mean(each / lengths.to(each.device).clamp(min=1))
    return each.sum() if reduction == "sum" else each


def masked_scatter(ask: Callable[..., bool], x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """If each sample takes just its own part of the source, as with one image for each prompt, rows stand alone."""
    sizes = (*x.shape, *source.shape)
    if mask.ndim != x.ndim or x.ndim < 2 or mask.shape[0] != x.shape[0] or any(map(is_from_data, sizes)):
        return x.masked_scatter(mask, source)
    leading = max(dim for dim in range(x.ndim) if dim == 0 or mask.shape[dim] != 1) + 1
    samples, width = x.shape[0], math.prod(x.shape[leading:])
    if not source.numel() or not source.ndim or source.shape[0] % samples or source.numel() % (samples * width):
        return x.masked_scatter(mask, source)
    taken = mask.reshape(mask.shape[:leading]).expand(x.shape[:leading]).reshape(samples, -1, 1)
    parts = source.reshape(samples, -1, width)
    if not ask((taken.sum(1) == parts.shape[1]).all(), True):
        return x.masked_scatter(mask, source)
    places = (taken.cumsum(1) - 1).clamp(0, parts.shape[1] - 1).expand(-1, -1, width)
    return parts.gather(1, places).where(taken, x.reshape(samples, -1, width)).reshape(x.shape)


def bincount(ask: Callable[..., bool], input: torch.Tensor, weights: Any = None, minlength: Any = 0) -> torch.Tensor:
    """Numbers below `minlength`, such as a router's choices, give that many counts, which add up over the samples."""
    is_plain = weights is None and input.ndim == 1 and input.dtype in (torch.int64, torch.int32)
    is_sized = is_plain and type(minlength) is int and minlength > 0 and not is_from_data(input.shape[0])
    if not is_sized or not ask(((input < 0) | (input >= minlength)).sum() == 0, True):
        return torch.bincount(input, weights, minlength)
    return torch.histc(input if input.is_cuda else input.double(), minlength, 0, minlength).long()


MENDED: dict[Any, Callable[..., torch.Tensor]] = {
    F.cross_entropy: _with_byte_labels(F.cross_entropy),
    F.nll_loss: _with_byte_labels(F.nll_loss),
    F.batch_norm: _batch_norm,
}
