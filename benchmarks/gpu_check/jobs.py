"""Small training jobs, and what they give under Meshpass and in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpu_check.machine import Cluster
from gpu_check.models import LanguageModel, Mixture, Shape, token_batch
from meshpass import auto
from meshpass._torch import tree_flatten, tree_leaves, tree_unflatten

Record = dict[str, Tensor]

SAMPLES = 11
"""A prime, so that shares and micro-batches are uneven."""

_SETTLING_STEPS = 2
"""A program's first step compiles, and its second may be recorded. After those the host must not wait."""


@dataclass(frozen=True)
class Job:
    """A model that returns its loss. `tolerance` is relative to the size of each tensor that is compared.

    Attributes:
        waits: the host has to read from the device in each step, so that is no fault.
        shows: text that the generated code must have, lest a plugin pass by doing nothing.
    """

    make_model: Callable[[], nn.Module]
    batches: Sequence[Any]
    tolerance: float = 1e-9
    rate: float = 0.05
    optimizer: Callable[..., torch.optim.Optimizer] = partial(torch.optim.SGD, momentum=0.9)  # noqa: RUF009
    waits: bool = False
    shows: str = ""

    def start(self) -> tuple[nn.Module, torch.optim.Optimizer, Any]:
        """The model on the host, SGD, which would not hide a gradient's scale, and a falling learning rate."""
        torch.manual_seed(0)
        model = self.make_model()
        optimizer = self.optimizer(model.parameters(), self.rate)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def language_model(shape: Shape, under_amp: bool = False, in_float32: bool = False) -> Job:
    """Next-token prediction. Under amp the plain run stays in float32."""
    dtype = torch.float32 if under_amp or in_float32 else torch.float64
    batches = [token_batch(shape, SAMPLES, seed) for seed in range(4)]
    return Job(lambda: LanguageModel(shape).to(dtype), batches, 5e-2 if under_amp else 1e-3 if in_float32 else 1e-9)


def padded(job: Job) -> Job:
    """A language model's job on rows of many lengths, whose first tokens have no label."""

    def with_mask(tokens: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        places = torch.arange(tokens.shape[1])
        is_real = places < torch.arange(len(tokens))[:, None] + 5
        return tokens, labels.masked_fill(~is_real | (places < 2), -100), is_real

    return replace(job, batches=[with_mask(*batch) for batch in job.batches])


class _Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.mixture = nn.Linear(32, 32), Mixture(32)

    def forward(self, x: Tensor) -> Tensor:
        return F.mse_loss(self.mixture(self.first(x).flatten(0, 1)), x.flatten(0, 1))


def experts(under_amp: bool) -> Job:
    """A loop over experts, which becomes grouped products."""
    dtype = torch.float32 if under_amp else torch.float64
    inputs = torch.randn(4, SAMPLES, 8, 32, dtype=dtype, generator=torch.Generator().manual_seed(0))
    return Job(lambda: _Experts().to(dtype), [(x,) for x in inputs], 5e-2 if under_amp else 1e-9, waits=True)


class _Convolutional(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(8, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        )

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.layers(images), labels)


def convolutional() -> Job:
    """cuDNN's kernels, and buffers that steps change."""
    images = torch.randn(4, SAMPLES, 3, 12, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return Job(lambda: _Convolutional().double(), [(batch, torch.arange(SAMPLES) % 5) for batch in images])


class _MaskedEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(64, 4, 32, 0.0, "gelu", batch_first=True, norm_first=True)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        encoded = self.layer(x, src_key_padding_mask=padding).clone()
        encoded[padding] = 0.0
        return F.mse_loss(encoded, x.flip(1))


def masked_encoder() -> Job:
    """The memory-efficient attention kernel, with a mask of a length that it has to pad."""
    inputs = torch.randn(4, SAMPLES, 13, 64, generator=torch.Generator().manual_seed(0))
    return Job(_MaskedEncoder, [(x, torch.arange(13) > torch.arange(SAMPLES)[:, None] + 2) for x in inputs], 1e-3)


def with_meshpass(job: Job, cluster: Cluster, strategy: Mapping[str, Any]) -> Record:
    """Each batch comes in pinned memory that is overwritten as soon as the step returns."""
    model, optimizer, scheduler = job.start()
    engine = auto.Engine(model, None, optimizer, strategy=strategy, lr_scheduler=scheduler)
    record, shapes = {}, []
    for step, batch in enumerate(job.batches):
        given = _mapped(batch, torch.clone if cluster.is_rehearsal else Tensor.pin_memory)
        shapes.append([tensor.shape for tensor in tree_leaves(given)])
        is_settled = shapes.count(shapes[-1]) > _SETTLING_STEPS and not job.waits
        with cluster.refusing_waits(optimizer) if is_settled else nullcontext():
            record[f"loss {step}"] = engine.step(given)
        _mapped(given, Tensor.zero_)
        record[f"gradient norm {step}"] = engine.logs["grad_norm"]
    if (found := record["loss 0"].device) != cluster.device:
        raise AssertionError(f"The Engine ran on {found}, not on {cluster.device}.")
    if job.shows and job.shows not in engine.plan(job.batches[-1]).source(0):
        raise AssertionError(f"The generated code has no {job.shows!r}.")
    return record | engine.state_dict()


def plainly(job: Job, device: torch.device, max_grad_norm: float | None) -> Record:
    """The reference: one process, on the whole batch."""
    model, optimizer, scheduler = job.start()
    model.to(device)
    record = {}
    for step, batch in enumerate(job.batches):
        given = _mapped(batch, lambda tensor: tensor.to(device))
        output = model(**given) if isinstance(given, dict) else model(*given)
        loss = getattr(output, "loss", output)
        loss.backward()
        record[f"loss {step}"] = loss.detach()
        record[f"gradient norm {step}"] = nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return record | model.state_dict()


def _mapped(batch: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    tensors, structure = tree_flatten(batch)
    return tree_unflatten(map(convert, tensors), structure)


def require_close(found: Record, expected: Record, tolerance: float) -> None:
    """Raise, naming the first entry that differs. Tensors near zero are held to a thousandth of `tolerance`."""
    for name, tensor in expected.items():
        ours, theirs = found[name].cpu().double(), tensor.cpu().double()
        if not (error := (ours - theirs).norm()) <= tolerance * (theirs.norm() + 1e-3):
            raise AssertionError(f"{name} is off by {error:.3g}, where its size is {theirs.norm():.3g}.")
