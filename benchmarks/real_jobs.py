"""Unedited transformers models beside DDP, on two ranks and with the same matrix kernels. Compiles count."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from harness import LOSS_TOLERANCE, RANKS, WARM_UP_STEPS, make_optimizer
from memory import memory_of
from real import WORKLOADS, Batch
from torch.nn.parallel import DistributedDataParallel

from meshpass import auto

STRATEGY = {"device": "cpu", "plugins": ["cpu"]}
"""With the plugin `cpu` blocked, both sides have torch's own matrix kernels."""
SPREAD = "Meshpass, ep: 2"

Step = Callable[[Batch, Batch], torch.Tensor]
"""Takes the global batch and this rank's share. The mean over the ranks of what it returns is the loss."""


class Product(torch.autograd.Function):
    """A linear layer as a custom kernel would be wrapped."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, weight = context.saved_tensors
        return gradient @ weight, gradient.flatten(0, -2).T @ x.flatten(0, -2)


def with_functions() -> torch.nn.Module:
    """The `llama` workload's model, with each linear layer in a `Product`."""
    model = WORKLOADS["llama"][0]()
    for layer in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
        vars(layer)["forward"] = partial(lambda own, x: Product.apply(x, own.weight), layer)  # type: ignore[no-untyped-call]
    return model


JOBS = {name: WORKLOADS[name] for name in ("llama", "lengths", "experts")}
JOBS["functions"] = with_functions, WORKLOADS["llama"][1]


def own_share(batch: Batch) -> Batch:
    """This rank's rows, padded only to their own longest."""
    rows = {key: entry.chunk(RANKS)[dist.get_rank()] for key, entry in batch.items()}
    return {key: entry[:, : rows["attention_mask"].sum(1).max()].contiguous() for key, entry in rows.items()}


def with_ddp(model: torch.nn.Module) -> Step:
    """Each rank's mean is weighed by its labels, so that the loss is that of the whole batch."""
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = make_optimizer(model.parameters())

    def step(batch: Batch, share: Batch) -> torch.Tensor:
        own, everyone = ((one["labels"][:, 1:] != -100).sum() for one in (share, batch))
        loss: torch.Tensor = wrapped(**share).loss * (RANKS * own / everyone)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def with_meshpass(model: torch.nn.Module, local: bool = False, **strategy: Any) -> Step:
    """On this rank's share if `local`, or else on the global batch."""
    engine = auto.Engine(model, None, make_optimizer(model.parameters()), strategy=STRATEGY | strategy)
    return lambda batch, share: engine.step(share if local else batch, local=local)


CONTENDERS: dict[str, Callable[[torch.nn.Module], Step]] = {
    "DDP": with_ddp,
    "Meshpass, local=True": partial(with_meshpass, local=True),
    "Meshpass, global batch": with_meshpass,
    SPREAD: partial(with_meshpass, mesh={"ep": RANKS}, expert={}),
}


def contenders_of(job: str) -> list[str]:
    """Only a mixture has experts to spread."""
    return [name for name in CONTENDERS if name != SPREAD or job == "experts"]


def build(job: str, contender: str) -> Step:
    """Every contender starts from the same weights."""
    torch.manual_seed(0)
    return CONTENDERS[contender](JOBS[job][0]())


def arguments(job: str, step: int) -> tuple[Batch, Batch]:
    """What a `Step` takes."""
    batch = JOBS[job][1](step)
    return batch, own_share(batch)


def measure(job: str, steps: int) -> dict[str, list[float]]:
    """Each contender's time for each step. They take turns, in rotating order."""
    steppers = {name: build(job, name) for name in contenders_of(job)}
    names, times = list(steppers), {name: list[float]() for name in steppers}
    for step in range(steps):
        losses = {}
        for name in names[step % len(names) :] + names[: step % len(names)]:
            given = arguments(job, step)
            dist.barrier()
            start = time.perf_counter()
            loss = steppers[name](*given).clone()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
            dist.all_reduce(loss)
            losses[name] = loss.item() / RANKS
        if not all(abs(loss - losses["DDP"]) <= LOSS_TOLERANCE for loss in losses.values()):
            raise RuntimeError(f"The losses of {job} differ at step {step}: {losses}")
    return times


def print_times(jobs: list[str], steps: int) -> None:
    """The ratio is over all steps from the fourth on, with whatever they compile."""
    print("| Job | Contender | First three steps | A later step | DDP's total / its |\n| --- | --- | --- | --- | --- |")
    for job in jobs:
        taken = auto.launch(measure, RANKS, (job, steps))[0]
        for name, seconds in taken.items():
            first, later = seconds[:WARM_UP_STEPS], seconds[WARM_UP_STEPS:]
            ratio = sum(taken["DDP"][WARM_UP_STEPS:]) / sum(later)
            print(
                f"| {job} | {name} | {sum(first):.1f} s | {sum(later) / len(later) * 1e3:.0f} ms | {ratio:.2f}x |",
                flush=True,
            )


def print_memory(jobs: list[str]) -> None:
    """Each contender has a launch of its own."""
    print("| Job | Contender | Peak of the fuller rank | Its / DDP's |\n| --- | --- | --- | --- |")
    for job in jobs:
        peaks = {}
        for name in contenders_of(job):
            ranks = auto.launch(memory_of, RANKS, (partial(build, job, name), partial(arguments, job)))
            peaks[name] = peak = max(rank.peak for rank in ranks)
            print(f"| {job} | {name} | {peak / 2**20:.1f} MiB | {peak / peaks['DDP']:.2f}x |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--measure", choices=("time", "memory"), default="time")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    if options.measure == "time":
        print_times(options.jobs, options.steps)
    else:
        print_memory(options.jobs)
