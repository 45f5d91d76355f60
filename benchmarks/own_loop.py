"""A step of the user's own loop under `auto.parallelize`, beside `engine.step` and DDP on two ranks."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from decoder import WORKLOADS, make_batch, token_loss
from harness import LOSS_TOLERANCE, RANKS, WARM_UP_STEPS, make_model, make_optimizer, own_share

from meshpass import auto

STRATEGIES: dict[str, dict[str, Any]] = {"data parallel": {}, "stage 3": {"sharding": {"stage": 3}}}
_SETTLING_STEPS = WARM_UP_STEPS + 2


def measure(name: str, strategy: dict[str, Any], steps: int) -> dict[str, float]:
    """The median seconds of each contender's step. They take turns, in rotating order."""
    models = [make_model(WORKLOADS[name]) for _ in range(3)]
    optimizers = [make_optimizer(model.parameters()) for model in models]
    strategy, batch = {"device": "cpu", **strategy}, make_batch(WORKLOADS[name])
    tokens, labels = map(own_share, batch)
    engine = auto.Engine(models[0], token_loss, optimizers[0], strategy=strategy)

    def looping(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], torch.Tensor]:
        def step() -> torch.Tensor:
            loss = token_loss(model(tokens), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    contenders: dict[str, Callable[[], torch.Tensor]] = {
        "engine.step": lambda: engine.step(batch),
        "parallelize": looping(*auto.parallelize(models[1], optimizers[1], strategy)),
        "DDP": looping(
            torch.nn.parallel.DistributedDataParallel(models[2], gradient_as_bucket_view=True), optimizers[2]
        ),
    }
    names, times = list(contenders), {one: list[float]() for one in contenders}
    for step in range(_SETTLING_STEPS + steps):
        losses = []
        for one in names[step % 3 :] + names[: step % 3]:
            dist.barrier()
            start = time.perf_counter()
            losses.append(contenders[one]().clone())
            times[one].append(time.perf_counter() - start)
        dist.all_reduce(found := torch.stack(losses))
        if (found.max() - found.min()) / RANKS > LOSS_TOLERANCE:
            raise RuntimeError(f"The losses of {name} differ at step {step}: {found / RANKS}")
    return {one: statistics.median(taken[_SETTLING_STEPS:]) for one, taken in times.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    print(
        "| Workload | Strategy | `engine.step` | `parallelize` | Its time / the Engine's | DDP |\n" + "| --- " * 6 + "|"
    )
    for workload in options.workloads:
        for title, settings in STRATEGIES.items():
            ours, loop, ddp = auto.launch(measure, RANKS, (workload, settings, 100 if workload == "overhead" else 20))[
                0
            ].values()
            print(
                f"| {workload} | {title} | {ours * 1e3:.1f} ms | {loop * 1e3:.1f} ms | {loop / ours:.2f} |",
                f"{ddp * 1e3:.1f} ms |",
                flush=True,
            )
