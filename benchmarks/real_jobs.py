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
from real import WORKLOADS, Batch
from torch.nn.parallel import DistributedDataParallel

from meshpass import auto

STRATEGY = {"device": "cpu", "plugins": ["cpu"]}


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


def contenders(make: Callable[[], torch.nn.Module]) -> dict[str, Callable[[Batch, Batch], torch.Tensor]]:
    """Each takes the global batch and this rank's share, and returns a term whose mean over the ranks is the loss."""
    models = [(torch.manual_seed(0), make())[1] for _ in range(3)]
    of_shares, of_batches = (
        auto.Engine(m, None, make_optimizer(m.parameters()), strategy=STRATEGY) for m in models[:2]
    )
    wrapped, optimizer = DistributedDataParallel(models[2]), make_optimizer(models[2].parameters())

    def ddp(batch: Batch, share: Batch) -> torch.Tensor:
        own, everyone = ((one["labels"][:, 1:] != -100).sum() for one in (share, batch))
        loss: torch.Tensor = wrapped(**share).loss * (RANKS * own / everyone)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return {
        "DDP": ddp,
        "Meshpass, local=True": lambda _, share: of_shares.step(share, local=True),
        "Meshpass, global batch": lambda batch, _: of_batches.step(batch),
    }


def measure(job: str, steps: int) -> dict[str, list[float]]:
    """Each contender's time for each step. They take turns, in rotating order."""
    make, batch_for = JOBS[job]
    steppers = contenders(make)
    names, times = list(steppers), {name: list[float]() for name in steppers}
    for step in range(steps):
        batch, losses = batch_for(step), {}
        for name in names[step % len(names) :] + names[: step % len(names)]:
            share = own_share(batch)
            dist.barrier()
            start = time.perf_counter()
            loss = steppers[name](batch, share).clone()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
            dist.all_reduce(loss)
            losses[name] = loss.item() / RANKS
        if max(losses.values()) - min(losses.values()) > LOSS_TOLERANCE:
            raise RuntimeError(f"The losses of {job} differ at step {step}: {losses}")
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| Job | Contender | First three steps | A later step | DDP's total / its |\n| --- | --- | --- | --- | --- |")
    for job in options.jobs:
        taken = auto.launch(measure, RANKS, (job, options.steps))[0]
        for name, seconds in taken.items():
            first, later = seconds[:WARM_UP_STEPS], seconds[WARM_UP_STEPS:]
            ratio = sum(taken["DDP"][WARM_UP_STEPS:]) / sum(later)
            print(
                f"| {job} | {name} | {sum(first):.1f} s | {sum(later) / len(later) * 1e3:.0f} ms | {ratio:.2f}x |",
                flush=True,
            )
