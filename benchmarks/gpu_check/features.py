"""Parity cases for what is more than a strategy: averages, choices of kernels, running out of memory."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_check.jobs import SAMPLES, language_model, plainly, require_close, with_meshpass
from gpu_check.machine import Cluster
from gpu_check.models import GPT2, TINY_GPT2, TINY_LLAMA, LanguageModel, token_batch
from meshpass import auto

Settings = dict[str, Any]

_KERNELS = {
    SDPBackend.MATH: "_safe_softmax",
    SDPBackend.FLASH_ATTENTION: "flash_attention",
    SDPBackend.EFFICIENT_ATTENTION: "efficient_attention",
}
_MOST_GRAPH_MEMORY = 1.25
"""For several shapes, over what the largest needs alone."""


def averages(cluster: Cluster, strategy: Settings, _path: Path) -> None:
    """The moving average equals one that is kept by hand, and the weights come back after it has been used."""
    job, decay = language_model(TINY_LLAMA), strategy["ema"]["decay"]
    model, optimizer, _ = job.start()
    engine = auto.Engine(model, None, optimizer, strategy=strategy)
    average = {name: tensor.clone() for name, tensor in engine.state_dict().items()}
    for batch in job.batches:
        engine.step(batch)
        weights = {name: tensor.clone() for name, tensor in engine.state_dict().items()}
        average = {name: tensor.lerp(weights[name], 1 - decay) for name, tensor in average.items()}
    with engine.using("ema"):
        require_close(engine.state_dict(), average, 1e-6)
    require_close(engine.state_dict(), weights, 0)


def follows_sdpa_kernel(cluster: Cluster, strategy: Settings, _path: Path) -> None:
    """One Engine runs each attention kernel in turn, and no other, with plain PyTorch's loss and gradient norm."""
    job = replace(language_model(TINY_GPT2, under_amp=True), rate=0.0)
    kernels = dict([*_KERNELS.items()][: 2 if cluster.is_rehearsal else None])  # A CPU has only two.
    (model, optimizer, _), expected = job.start(), plainly(job, cluster.device, None)
    engine = auto.Engine(model, None, optimizer, strategy=strategy)
    for step, (backend, kernel) in enumerate(kernels.items()):
        with sdpa_kernel(backend):
            found = {f"loss {step}": engine.step(job.batches[step])}
            source = engine.plan(job.batches[step]).source(0)
        found[f"gradient norm {step}"] = engine.logs["grad_norm"]
        require_close(found, {name: expected[name] for name in found}, job.tolerance)
        if (used := [name for name in kernels.values() if name in source]) != [kernel]:
            raise AssertionError(f"Under {backend} the step runs {used}.")


def in_float8(cluster: Cluster, strategy: Settings, _path: Path) -> None:
    """The GPU's float8 products are near their emulation, and the losses and norms near those in float32."""
    job = replace(language_model(TINY_LLAMA, under_amp=True), shows="float8")
    found = with_meshpass(job, cluster, strategy)
    emulated = with_meshpass(job, cluster, {**strategy, "float8": {**strategy["float8"], "emulate": True}})
    require_close(found, emulated, job.tolerance)
    exact = plainly(job, cluster.device, strategy.get("max_grad_norm"))
    require_close(found, {name: exact[name] for name in exact if name.startswith(("loss", "gradient"))}, job.tolerance)


def shapes_share_memory(cluster: Cluster, strategy: Settings, _path: Path) -> None:
    """Graphs for three lengths, the shortest first, reserve little more than those of the longest alone."""
    shape = TINY_GPT2 if cluster.is_rehearsal else replace(GPT2, depth=4, vocab=1024)

    def peak(lengths: list[int]) -> int:
        model = LanguageModel(shape)
        engine = auto.Engine(model, None, torch.optim.SGD(model.parameters(), 0.01), strategy=strategy)
        cluster.forget_peak()
        for length in lengths * 3:
            engine.step(token_batch(shape, (2 if cluster.is_rehearsal else 8) * cluster.ranks, 0, length))
        return cluster.peak_bytes()

    alone, several = peak([shape.seq]), peak([shape.seq * eighths // 8 for eighths in (6, 7, 8)])
    if several > _MOST_GRAPH_MEMORY * alone:
        raise AssertionError(f"Three shapes reserve {several:,} bytes, and the largest alone {alone:,}.")


class _Greedy(torch.optim.SGD):
    """Asks for more memory than there is in its third step, which is the first that the planner times."""

    steps_left = 0

    def step(self, closure: Any = None) -> Any:
        _Greedy.steps_left -= 1
        if _Greedy.steps_left == 0:
            torch.empty(2**50, dtype=torch.uint8, device=self.param_groups[0]["params"][0].device)
        return super().step(closure)


def outlives_a_candidate(cluster: Cluster, strategy: Settings, _path: Path) -> None:
    """The last rank runs out of memory while a candidate is timed, and training then goes as it should."""
    _Greedy.steps_left = 3 * (dist.get_rank() == cluster.ranks - 1)
    job = replace(language_model(TINY_GPT2), optimizer=partial(_Greedy, momentum=0.9))
    model, optimizer, scheduler = job.start()
    engine = auto.Engine(model, None, optimizer, strategy=strategy, lr_scheduler=scheduler)
    if "out of memory" not in (report := engine.resolve(token_batch(TINY_GPT2, SAMPLES, 0)).report):
        raise AssertionError(f"No candidate ran out of memory:\n{report}")
    for batch in job.batches:
        engine.step(batch)
    found, expected = engine.state_dict(), plainly(job, cluster.device, None)
    require_close(found, {name: expected[name] for name in found}, job.tolerance)
