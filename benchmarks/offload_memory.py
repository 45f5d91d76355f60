"""A rank's private memory and step time with the optimizer's state in a folder, and without offloading. Linux only."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import threading
import time
from typing import Any, NamedTuple

import torch
from decoder import Decoder, Workload, make_batch, token_loss
from meta_memory import private_bytes

from meshpass import auto

WORKLOAD = Workload(width=768, depth=8, heads=8, vocab=4096, seq=16, batch=2)
STEPS = 6
JOBS: dict[str, tuple[int, dict[str, Any]]] = {
    "one rank": (1, {}),
    "one rank, clipping": (1, {"max_grad_norm": 1.0}),
    "one rank, amp o2": (1, {"amp": {"level": "o2"}}),
    "two ranks": (2, {}),
    "two ranks, stage 3": (2, {"sharding": {"stage": 3}}),
}


class Measured(NamedTuple):
    """`steady` is the median `RssAnon` between steps, and `peak` the largest in any step, the first included."""

    state: int
    steady: float
    peak: int
    seconds: float
    loss: float


def measure(strategy: dict[str, Any]) -> Measured:
    """Train with AdamW in this process, which must be a fresh one."""
    torch.manual_seed(0)
    model, batch = Decoder(WORKLOAD), make_batch(WORKLOAD)
    engine = auto.Engine(model, token_loss, torch.optim.AdamW(model.parameters()), strategy=strategy)
    peak, done, between, seconds = [0], threading.Event(), [], []

    def watch() -> None:
        while not done.wait(0.002):
            peak[0] = max(peak[0], private_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        for _ in range(STEPS):
            start = time.perf_counter()
            loss = engine.step(batch).item()
            seconds.append(time.perf_counter() - start)
            between.append(private_bytes())
    finally:
        done.set()
        watcher.join()
    store = engine.parts.store
    state = [entry for name in store.updated for entry in store.optimizer.of(name).values()]
    state += [tensor for name, tensor in store.tensors.items() if name.startswith("master:")]
    nbytes = sum(tensor.nbytes for tensor in state)
    return Measured(nbytes, statistics.median(between[2:]), peak[0], statistics.median(seconds[2:]), loss)


def main() -> None:
    """Print a row for each job, for the rank that saves least. Exits with 1 if that is under 80% of its state."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="JOB", help=f"of {list(JOBS)}")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="on a disk, not in a tmpfs")
    options, shares = parser.parse_args(), []
    print("| Job | State, MiB | Between steps, MiB | Saved | Peak, MiB | Saved | Step, s |\n" + "| --- " * 7 + "|")
    for name in options.jobs:
        ranks, strategy = JOBS[name]
        runs = [
            auto.launch(measure, ranks, ({**strategy, "device": "cpu", "offload": offload},))
            for offload in (False, {"optimizer": options.folder})
        ]
        old, new = min(zip(*runs, strict=True), key=lambda pair: pair[0].steady - pair[1].steady)
        if old.loss != new.loss:
            raise SystemExit(f"{name}: the loss is {new.loss} with offload, and {old.loss} without.")
        shares.append((old.steady - new.steady) / old.state)
        print(
            f"| {name} | {old.state / 2**20:.0f} | {old.steady / 2**20:.0f} → {new.steady / 2**20:.0f} "
            f"| {shares[-1]:.0%} | {old.peak / 2**20:.0f} → {new.peak / 2**20:.0f} "
            f"| {(old.peak - new.peak) / old.state:.0%} | {old.seconds:.2f} → {new.seconds:.2f} |",
            flush=True,
        )
    raise SystemExit(min(shares) < 0.8)


if __name__ == "__main__":
    main()
