"""How long a save holds up training, beside torch.distributed.checkpoint under FSDP2, on two ranks."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from meshpass import auto

WIDTH = 2048


def _model(layers: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))


def _measure(folder: Path, layers: int, rounds: int) -> dict[str, list[float]]:
    batch, ours, theirs = torch.randn(4, WIDTH), _model(layers), _model(layers)
    engine = auto.Engine(ours, F.mse_loss, torch.optim.AdamW(ours.parameters()), strategy={"sharding": {"stage": 3}})
    engine.step((batch, batch))
    fully_shard(theirs, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(theirs.parameters())
    theirs(batch).sum().backward()
    optimizer.step()

    def with_torch(save: Any) -> Any:
        weights, state = get_state_dict(theirs, optimizer)
        return save({"model": weights, "optimizer": state}, checkpoint_id=folder / "torch")

    contenders: dict[str, Callable[[], Any]] = {
        "engine.save": lambda: engine.save(folder / "ours"),
        "engine.save(wait=False)": lambda: engine.save(folder / "ours", wait=False),
        "dcp.save": lambda: with_torch(dcp.save),  # type: ignore[attr-defined]
        "dcp.async_save": lambda: with_torch(dcp.async_save),  # type: ignore[attr-defined]
    }
    seconds = defaultdict(list)
    for _ in range(rounds):
        for name, save in contenders.items():
            dist.barrier()
            start = time.perf_counter()
            handle = save()
            seconds[name].append(time.perf_counter() - start)
            if hasattr(handle, "result"):
                handle.result()
    return seconds


def main() -> None:
    """Print each contender's first and median stall."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ranks = auto.launch(_measure, 2, (Path(folder), options.layers, options.rounds))
    print(f"{options.layers * WIDTH * (WIDTH + 1) * 12 / 2**20:.0f} MiB of weights and AdamW state; the slower rank")
    for name in ranks[0]:
        stalls = list(map(max, *(seconds[name] for seconds in ranks)))
        print(f"{name:24} first {stalls[0] * 1e3:6.0f} ms   median {statistics.median(stalls) * 1e3:6.0f} ms")


if __name__ == "__main__":
    main()
