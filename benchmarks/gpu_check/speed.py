"""A bfloat16 training step beside eager and compiled PyTorch, data parallel over all GPUs."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gpu_check.machine import Cluster, lacking_for_float8, lacking_for_inductor, lacking_plugins
from gpu_check.models import GPT2, LLAMA_1B, TINY_GPT2, TINY_LLAMA, LanguageModel, Shape, token_batch
from gpu_check.real_models import NAMES, Workload
from meshpass import auto

WARM_UP_STEPS, TIMED_STEPS = 4, 12
LOSS_TOLERANCE = 0.02

Batch = dict[str, Tensor]

EAGER, COMPILED = "eager PyTorch", "torch.compile"
CONTENDERS: dict[str, dict[str, Any]] = {
    EAGER: {},
    COMPILED: {},
    "Meshpass": {"amp": {}},
    "Meshpass, CUDA graphs": {"amp": {}, "cuda_graphs": True},
    "Meshpass, Inductor": {"amp": {}, "inductor": {}},
    "Meshpass, Inductor, CUDA graphs": {"amp": {}, "inductor": {}, "cuda_graphs": True},
    "Meshpass, Inductor, float8": {"amp": {}, "inductor": {}, "float8": {}},
    "Meshpass, offload": {"amp": {"level": "o2"}, "offload": {"optimizer": "host"}},
}


@dataclass(frozen=True)
class Subject:
    """A model to time. It has `shapes`, the GPU's and the rehearsal's, unless it is the real workload of that name."""

    name: str
    on_80_gb: int
    """The samples that such a GPU takes."""
    contenders: tuple[str, ...]
    shapes: tuple[Shape, Shape] | None = None

    def __str__(self) -> str:
        return self.name if self.shapes else f"real workload {self.name}"

    def make(self, cluster: Cluster, samples: int) -> tuple[nn.Module, list[Batch]]:
        """The model on the device, and a global batch on the host for each step."""
        steps = WARM_UP_STEPS + TIMED_STEPS
        if self.shapes is None:
            workload = Workload(self.name, "tiny" if cluster.is_rehearsal else "large")
            return workload.model().to(cluster.device), workload.batches(samples, steps)
        shape = self.shapes[cluster.is_rehearsal]
        # Few batches, so that the loss falls and a wrong update shows.
        batches = [token_batch(shape, samples, step % 4) for step in range(steps)]
        with cluster.device:
            return LanguageModel(shape), [{"tokens": tokens, "labels": labels} for tokens, labels in batches]


SUBJECTS = [
    Subject("GPT-2", 16, tuple(CONTENDERS)[:6], (GPT2, TINY_GPT2)),
    Subject("Llama 1B", 4, tuple(CONTENDERS), (LLAMA_1B, TINY_LLAMA)),
    *(
        Subject(name, 128 if name == "resnet" else 8, (EAGER, COMPILED, "Meshpass", "Meshpass, Inductor"))
        for name in NAMES
    ),
]

PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}
"""Dense bfloat16, by a part of the GPU's name. The first that fits counts."""


@dataclass(frozen=True)
class Result:
    """One rank's measurements."""

    losses: list[float]
    warm_up_seconds: float
    step_seconds: float
    peak_bytes: int
    tokens_a_step: float
    flops_per_token: int


def run(cluster: Cluster, match: Sequence[str], batch: int | None, peak_tflops: float | None) -> list[bool]:
    """Print a Markdown table. Returns whether each row ran and had the losses of its model's first."""
    rows = [(one, name) for one in SUBJECTS for name in one.contenders if any(t in f"{one}, {name}" for t in match)]
    if not rows:
        return []
    if not cluster.is_rehearsal and not torch.cuda.is_bf16_supported(including_emulation=False):
        print("\nThe speed rows are left out, since this GPU has no bfloat16 units.")
        return []
    peak, source = (peak_tflops, "as given") if peak_tflops else _peak(cluster)
    print(f"\nSpeed of {cluster}. MFU is of {peak:.4g} TFLOP/s for each GPU, {source}.\n")
    _print_row("Model", "Contender", "Step", "Tokens or images a second", "MFU", "Peak memory", "Warm-up", "Last loss")
    _print_row(*["---"] * 8)
    passed, first_losses = [], dict[Subject, list[float]]()
    for subject, name in rows:
        share = max(subject.on_80_gb // 8, 2) if cluster.is_rehearsal else _samples_that_fit(subject.on_80_gb)
        samples = (batch or share) * cluster.ranks
        title = f"{subject}, {samples} samples"
        if lacks := _lacking(cluster, subject, name):
            _print_row(title, name, f"left out, for want of {', '.join(lacks)}")
            continue
        try:
            # A launch each, so that no contender meets another's memory or failure.
            results = auto.launch(_measure, cluster.ranks, (cluster, subject, samples, name))
        except auto.RankError as error:
            _print_row(title, name, "FAILED: out of memory; try --batch" if "OutOfMemory" in str(error) else "FAILED")
            print(error, file=sys.stderr)
            passed.append(False)
            continue
        losses = torch.tensor([result.losses for result in results]).mean(0)
        expected = torch.tensor(first_losses.setdefault(subject, losses.tolist()))
        passed.append(torch.allclose(losses, expected, rtol=LOSS_TOLERANCE))
        slowest = max(results, key=lambda result: result.step_seconds)
        tokens, flops = slowest.tokens_a_step / slowest.step_seconds, slowest.flops_per_token
        _print_row(
            *(title, name, f"{slowest.step_seconds * 1e3:.1f} ms", f"{tokens:,.0f}"),
            f"{tokens * flops / (peak * 1e12 * cluster.ranks):.1%}" if flops else "",
            f"{max(result.peak_bytes for result in results) / 2**30:.1f} GiB",
            f"{slowest.warm_up_seconds:.0f} s",
            f"{losses[-1]:.3f}{'' if passed[-1] else ' FAILED: the losses differ'}",
        )
    return passed


def _lacking(cluster: Cluster, subject: Subject, name: str) -> list[str]:
    compiles = "inductor" in CONTENDERS[name]
    if cluster.is_rehearsal:  # The stand-ins cannot see into compiled kernels.
        tools = ["a GPU"] * compiles
    else:
        tools = lacking_for_inductor() if compiles or name == COMPILED else []
    tools += lacking_for_float8() if "float8" in CONTENDERS[name] else []
    tools += ["transformers"] * (subject.shapes is None and find_spec("transformers") is None)
    return lacking_plugins(CONTENDERS[name]) + tools


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _samples_that_fit(on_80_gb: int) -> int:
    share = torch.cuda.get_device_properties(0).total_memory / 75e9
    return on_80_gb if share >= 1 else max(int(on_80_gb * share / 2), 1)


def _peak(cluster: Cluster) -> tuple[float, str]:
    name = "" if cluster.is_rehearsal else torch.cuda.get_device_name()
    if known := next((tflops for part, tflops in PEAK_TFLOPS.items() if part in name), None):
        return known, "its maker's dense bfloat16 peak"
    return auto.launch(_product_tflops, 1, (cluster,))[0], "measured on one matrix product; see --peak-tflops"


def _product_tflops(cluster: Cluster) -> float:
    size = 256 if cluster.is_rehearsal else 8192
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=cluster.device)
    _, seconds = _timed(cluster, lambda _: (matrix @ matrix)[0, 0].clone())
    return 2 * size**3 / seconds[1] / 1e12


def _timed(cluster: Cluster, step: Callable[[int], Tensor]) -> tuple[list[float], tuple[float, float]]:
    """What the steps returned, and the seconds of the warm-up and of a step. The host runs ahead, as in training."""
    returned, marks = [], [time.perf_counter()]
    for numbers in (range(WARM_UP_STEPS), range(WARM_UP_STEPS, WARM_UP_STEPS + TIMED_STEPS)):
        returned += [step(number) for number in numbers]
        cluster.synchronize()
        marks.append(time.perf_counter())
    return [value.item() for value in returned], (marks[1] - marks[0], (marks[2] - marks[1]) / TIMED_STEPS)


def _measure(cluster: Cluster, subject: Subject, samples: int, name: str) -> Result:
    with cluster.entered():
        torch.manual_seed(0)
        model, batches = subject.make(cluster, samples)
        flops = model.flops_per_token() if isinstance(model, LanguageModel) else 0
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        if name in (EAGER, COMPILED):
            step = _plain_step(cluster, model, optimizer, compiles=name == COMPILED)
        else:
            strategy = cluster.strategy({"max_grad_norm": 1.0, "timeout": 900, **CONTENDERS[name]})
            step = auto.Engine(model, None, optimizer, strategy=strategy).step
        losses, seconds = _timed(cluster, lambda number: step(batches[number]))
        tokens = sum(map(_tokens_in, batches[WARM_UP_STEPS:])) / TIMED_STEPS
        return Result(losses, *seconds, cluster.peak_bytes(), tokens, flops)


def _tokens_in(batch: Batch) -> int:
    """Without padding. An image has one label, and so counts as one."""
    return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["labels"].numel()


def _plain_step(
    cluster: Cluster, model: nn.Module, optimizer: torch.optim.Optimizer, compiles: bool
) -> Callable[[Any], Tensor]:
    device = cluster.device
    forward: Any = model
    if cluster.ranks > 1:
        if device.type == "cuda":  # An Engine's batch norm sees the samples of all ranks.
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        forward = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)
    if compiles:
        forward = torch.compile(forward, backend="eager" if cluster.is_rehearsal else "inductor")

    def step(batch: Batch) -> Tensor:
        share = {key: tensor.chunk(cluster.ranks)[dist.get_rank()] for key, tensor in batch.items()}
        if device.type == "cuda":
            share = {key: tensor.pin_memory().to(device, non_blocking=True) for key, tensor in share.items()}
        with torch.autocast(device.type, torch.bfloat16):
            output = forward(**share)
        loss = getattr(output, "loss", output)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return torch.detach(loss)

    return step
