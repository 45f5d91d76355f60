"""How long it takes to plan large jobs, to reach a first step, and to compile a deeper model.

Each row has a fresh process, whose whole life is timed, imports included.
"""

from __future__ import annotations

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from decoder import WORKLOADS, Decoder, make_batch, token_loss
from harness import own_share

from meshpass import auto
from meshpass.plugin import load_job

CONFIGS = Path(__file__).parent.parent / "examples" / "configs"
LARGE_JOB: dict[str, Any] = {
    "max_grad_norm": 1.0,
    "amp": {"dtype": "bfloat16", "level": "o2"},
    "mpu": {"sequence_parallel": True},
    "pipeline": {"schedule_mode": "1F1B"},
    "recompute": {"enable": True},
    "sharding": {"stage": 1},
}


def plan_llama(size: str, mesh: dict[str, int], micro_batches: int) -> str:
    """Capture, rewrite, partition and check, with one sequence of 8,192 tokens a micro-batch on each rank."""
    source = str(CONFIGS / f"llama-3-{size}.json")
    job = load_job(source, weights=False, batch_size=mesh["dp"] * micro_batches, sequence_length=8192)
    strategy = {**LARGE_JOB, "mesh": mesh, "accumulate_steps": micro_batches}
    start = time.perf_counter()
    plan = auto.Engine(job.model, job.loss, job.optimizer, strategy=strategy).plan(job.batch)
    taken = time.perf_counter() - start
    return f"{len(plan.global_program.ops):,} ops planned in {taken:.1f} s and {_peak_gigabytes():.2f} GB"


def _first_step(name: str, cache: str | None) -> float:
    job = load_job(name, batch_size=2, sequence_length=64)
    start = time.perf_counter()
    if cache is None:
        torch.nn.parallel.DistributedDataParallel(job.model)(
            **{k: own_share(v) for k, v in job.batch.items()}
        ).loss.backward()
        job.optimizer.step()
    else:
        os.environ["MESHPASS_CACHE"] = cache
        auto.Engine(job.model, job.loss, job.optimizer).step(job.batch).item()
    return time.perf_counter() - start


def first_step(name: str) -> str:
    """From a loaded model to its first loss, under data parallelism on two ranks."""
    with tempfile.TemporaryDirectory() as folder:
        runs = [auto.launch(_first_step, 2, (name, folder))[0] for _ in range(2)]
    plain = auto.launch(_first_step, 2, (name, None))[0]
    cells = [f"{first:.1f} s in the {which} launch" for first, which in zip(runs, ("first", "second"), strict=True)]
    return f"Engine and first step in {' and '.join(cells)}; {plain:.1f} s under DDP"


def compile_depths(depths: tuple[int, ...]) -> str:
    """The plan and one rank's code of the benchmark decoder, under every strategy at once."""
    strategy = {**LARGE_JOB, "mesh": {"pp": 2, "dp": 2, "mp": 2}, "accumulate_steps": 2, "sharding": {"stage": 3}}
    cells = []
    for depth in (2, *depths):  # The first fills the caches that all depths share.
        workload = replace(WORKLOADS["overhead"], depth=depth)
        model, start = Decoder(workload), time.perf_counter()
        engine = auto.Engine(model, token_loss, torch.optim.AdamW(model.parameters()), strategy=strategy)
        engine.plan(make_batch(workload)).source(0)
        taken = time.perf_counter() - start
        cells.append(f"{depth} layers in {taken:.1f} s, {taken / depth * 1e3:.0f} ms each")
    return "; ".join(cells[1:])


ROWS: dict[str, Callable[[], str]] = {
    "llama-8b": partial(plan_llama, "8b", {"pp": 4, "dp": 4, "mp": 4}, 16),
    "llama-70b": partial(plan_llama, "70b", {"pp": 8, "dp": 16, "mp": 8}, 32),
    "gpt2": partial(first_step, "openai-community/gpt2"),
    "depth": partial(compile_depths, (8, 80)),
}


def _peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    """Print a line for each row."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--here", choices=ROWS, help="run one row in this process, as for a profiler")
    options = parser.parse_args()
    os.environ["MESHPASS_CACHE"] = "off"
    if options.here:
        print(ROWS[options.here]())
        return
    for name in options.only:
        start = time.perf_counter()
        run = subprocess.run([sys.executable, __file__, "--here", name], check=True, stdout=subprocess.PIPE, text=True)
        print(f"{name}: {run.stdout.strip()}; the process took {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
