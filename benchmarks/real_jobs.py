"""Unedited transformers models beside their peers, on two ranks and with the same matrix kernels. Compiles count."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from harness import LOSS_TOLERANCE, RANKS, WARM_UP_STEPS, make_optimizer
from memory import memory_of
from real import WORKLOADS, Batch
from real_peers import Step, by_hand, loop, with_ddp, with_fsdp, with_trl_head

from meshpass import auto

STRATEGY = {"device": "cpu", "plugins": ["cpu"]}
"""With the plugin `cpu` blocked, both sides have torch's own matrix kernels."""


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


JOBS = {**WORKLOADS, "functions": (with_functions, WORKLOADS["llama"][1])}


def own_share(batch: Batch) -> Batch:
    """This rank's rows, padded only to their own longest."""
    rows = {key: entry.chunk(RANKS)[dist.get_rank()] for key, entry in batch.items()}
    if "attention_mask" not in rows:
        return rows
    return {key: entry[:, : rows["attention_mask"].sum(1).max()].contiguous() for key, entry in rows.items()}


def with_engine(model: torch.nn.Module, local: bool = False, **strategy: Any) -> Step:
    """On this rank's share if `local`, or else on the global batch."""
    engine = auto.Engine(model, None, make_optimizer(model.parameters()), strategy=STRATEGY | strategy)
    return lambda batch, share: engine.step(share if local else batch, local=local)


def in_own_loop(model: torch.nn.Module) -> Step:
    """DDP's script, with its one line changed."""
    return loop(*auto.parallelize(model, make_optimizer(model.parameters()), STRATEGY))


class Contender(NamedTuple):
    """`peer` is what its ratio is over. `jobs` are those that it runs, if not all."""

    build: Callable[..., Step]
    peer: str = "DDP"
    jobs: tuple[str, ...] = ()


CONTENDERS = {
    "DDP": Contender(with_ddp),
    "Meshpass": Contender(with_engine),
    "local=True": Contender(partial(with_engine, local=True), jobs=("lengths", "chat")),
    "parallelize": Contender(in_own_loop, jobs=("lengths", "chat", "resnet")),
    "by hand": Contender(by_hand, jobs=("lengths", "chat")),
    "TRL's head": Contender(with_trl_head, jobs=("vocabulary", "chat")),
    "FSDP2": Contender(with_fsdp, "FSDP2"),
    "stage 3": Contender(partial(with_engine, sharding={"stage": 3}), "FSDP2"),
    "torch.compile": Contender(partial(with_ddp, compiled=True), "torch.compile"),
    "Inductor": Contender(partial(with_engine, inductor={}), "torch.compile"),
}
ENGINES = ("Meshpass", "stage 3", "Inductor")


def build(job: str, contender: str) -> Step:
    """Every contender starts from the same weights."""
    torch.manual_seed(0)
    spread = {"mesh": {"ep": RANKS}, "expert": {}} if job == "experts" and contender in ENGINES else {}
    return CONTENDERS[contender].build(JOBS[job][0](), **spread)


def arguments(job: str, step: int) -> tuple[Batch, Batch]:
    """What a `Step` takes."""
    batch = JOBS[job][1](step)
    return batch, own_share(batch)


def measure(job: str, names: list[str], steps: int) -> dict[str, list[float]]:
    """Each contender's time for each step. They take turns, in rotating order."""
    steppers, times = {name: build(job, name) for name in names}, {name: list[float]() for name in names}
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
        # An Engine's batch norm sees the samples of all ranks, and the others' those of one.
        alike = [loss for name, loss in losses.items() if job != "resnet" or name not in ENGINES]
        if (job != "resnet" or step < WARM_UP_STEPS) and max(alike) - min(alike) > LOSS_TOLERANCE:
            raise RuntimeError(f"The losses of {job} differ at step {step}: {losses}")
    return times


def print_times(jobs: dict[str, list[str]], steps: int) -> None:
    """The ratio is over all steps from the fourth on, with whatever they compile."""
    print("| Job | Contender | First three steps | A later step | Peer's total / its |" + "\n" + "| --- " * 5 + "|")
    for job, names in jobs.items():
        taken = auto.launch(measure, RANKS, (job, names, steps))[0]
        for name, seconds in taken.items():
            first, later, peer = seconds[:WARM_UP_STEPS], seconds[WARM_UP_STEPS:], CONTENDERS[name].peer
            ratio = f"{sum(taken[peer][WARM_UP_STEPS:]) / sum(later):.2f}x {peer}"
            print(
                f"| {job} | {name} | {sum(first):.1f} s | {sum(later) / len(later) * 1e3:.0f} ms | {ratio} |",
                flush=True,
            )


def print_memory(jobs: dict[str, list[str]]) -> None:
    """Each contender has a launch of its own."""
    print("| Job | Contender | Peak of the fuller rank | Its / the peer's |\n| --- | --- | --- | --- |")
    for job, names in jobs.items():
        peaks = {}
        for name in names:
            ranks = auto.launch(memory_of, RANKS, (partial(build, job, name), partial(arguments, job)))
            peaks[name], peer = max(rank.peak for rank in ranks), CONTENDERS[name].peer
            print(
                f"| {job} | {name} | {peaks[name] / 2**20:.1f} MiB | {peaks[name] / peaks[peer]:.2f}x {peer} |",
                flush=True,
            )


def main() -> None:
    """Print a table of times, and one of memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="and their peers")
    parser.add_argument("--measure", nargs="+", choices=("time", "memory"), default=["time", "memory"])
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ["MESHPASS_CACHE"] = "off"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    chosen = {*options.only, *(CONTENDERS[name].peer for name in options.only)}
    jobs = {
        job: [name for name, one in CONTENDERS.items() if name in chosen and job in (one.jobs or [job])]
        for job in options.jobs
    }
    if "time" in options.measure:
        print_times(jobs, options.steps)
    if "memory" in options.measure:
        print_memory(jobs)


if __name__ == "__main__":
    main()
