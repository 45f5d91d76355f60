"""Timing contenders side by side, on ranks that have been launched."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from decoder import Decoder, Workload, make_batch, token_loss
from torch import Tensor

from meshpass import auto

RANKS = 2
WARM_UP_STEPS = 3
LOSS_TOLERANCE = 1e-3
OPTIMIZER_SETTINGS: dict[str, Any] = {"lr": 1e-3, "fused": True}
SAME_KERNELS = "BENCH_SAME_KERNELS"
"""With this environment variable set, the plugin `cpu` is blocked, so both sides have torch's own matrix kernels."""

T = TypeVar("T", bound=Callable[..., Any])
Step = Callable[[Tensor, Tensor], Tensor]
"""One update on the global batch. The mean over the ranks of what it returns is the loss."""


@dataclass(frozen=True)
class Comparison:
    """One row of the table: Meshpass against the fastest of its peers.

    Attributes:
        expected_state: the bytes that a formula gives for what a rank keeps between steps.
        note: printed under the table.
    """

    name: str
    ours: Callable[[Workload], Step]
    peers: Mapping[str, Callable[[Workload], Step]]
    expected_state: Callable[[Workload], float] | None = None
    note: str = ""


def make_model(workload: Workload) -> Decoder:
    """The same weights for every contender."""
    torch.manual_seed(0)
    return Decoder(workload)


def make_optimizer(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    """The same update for every contender."""
    return torch.optim.AdamW(parameters, **OPTIMIZER_SETTINGS)


def with_meshpass(strategy: Mapping[str, Any]) -> Callable[[Workload], Step]:
    """The contender that trains under `strategy`."""

    def build(workload: Workload) -> Step:
        model = make_model(workload)
        settings = {"device": "cpu", "plugins": ["cpu"] if SAME_KERNELS in os.environ else [], **strategy}
        engine = auto.Engine(model, token_loss, make_optimizer(model.parameters()), strategy=settings)
        return lambda tokens, labels: engine.step((tokens, labels))

    return build


def own_share(tensor: Tensor) -> Tensor:
    """This rank's samples, for a peer that takes per-rank data."""
    return tensor.chunk(dist.get_world_size())[dist.get_rank()]


def compiled_if(compiled: bool, function: T) -> T:
    """A peer's module or function, under `torch.compile` if asked. A module is compiled in place."""
    if compiled and isinstance(function, torch.nn.Module):
        function.compile(dynamic=False)
    elif compiled:
        return cast(T, torch.compile(function, dynamic=False))
    return function


def plain_loop(model: torch.nn.Module, optimizer: torch.optim.Optimizer, compiled: bool = False) -> Step:
    """The usual step of a peer that wraps the model and takes per-rank data. `compiled` is for its loss."""
    loss_of = compiled_if(compiled, token_loss)

    def step(tokens: Tensor, labels: Tensor) -> Tensor:
        loss = loss_of(model(own_share(tokens)), own_share(labels))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(comparison: Comparison, workload: Workload, steps: int) -> dict[str, float]:
    """Each contender's median step time in seconds. They take turns, in rotating order, on the same batches."""
    contenders = {name: build(workload) for name, build in {"meshpass": comparison.ours, **comparison.peers}.items()}
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for step in range(WARM_UP_STEPS + steps):
        batch, losses = make_batch(workload, step), {}
        for name in names[step % len(names) :] + names[: step % len(names)]:
            dist.barrier()
            start = time.perf_counter()
            loss = contenders[name](*batch)
            reported = torch.tensor([time.perf_counter() - start, loss.item()], dtype=torch.float64)
            everyone = [torch.empty_like(reported) for _ in range(dist.get_world_size())]
            dist.all_gather(everyone, reported)
            times[name].append(max(report[0].item() for report in everyone))
            losses[name] = statistics.mean(report[1].item() for report in everyone)
        if not all(abs(loss - losses["meshpass"]) <= LOSS_TOLERANCE for loss in losses.values()):
            raise RuntimeError(f"The losses of {comparison.name} differ at step {step}: {losses}")
    return {name: statistics.median(taken[WARM_UP_STEPS:]) for name, taken in times.items()}
