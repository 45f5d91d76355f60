"""The tensor memory of one contender, on ranks that run nothing else.

torch's CPU allocator counts the bytes that it has handed out, from before the model is built, and the profiler
reads that count at each allocation. It covers what would be device memory on an accelerator: tensors, buckets and
scratch buffers, but not Python's heap.
"""

from __future__ import annotations

import ctypes
import gc
import json
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from decoder import Workload, make_batch
from harness import WARM_UP_STEPS, Step
from torch.profiler import ProfilerActivity, profile

MEASURED_STEPS = 2


class Memory(NamedTuple):
    """In bytes: the most that is held during a step, and what is held between two."""

    peak: int
    lasting: int


def measure_memory(build: Callable[[Workload], Step], workload: Workload) -> Memory:
    """This rank's memory on a workload of the benchmark decoder."""
    return memory_of(partial(build, workload), partial(make_batch, workload))


def memory_of(build: Callable[[], Callable[..., object]], arguments_for: Callable[[int], Sequence[Any]]) -> Memory:
    """This rank's memory, in the steps that follow the warm-up."""
    _count_on_every_thread()
    batches = [arguments_for(seed) for seed in range(WARM_UP_STEPS + MEASURED_STEPS)]
    step = build()
    for batch in batches[:WARM_UP_STEPS]:
        step(*batch)
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        for batch in batches[WARM_UP_STEPS:]:
            step(*batch)
        dist.barrier()
        gc.collect()
        torch.empty(1)  # The count is read only when it changes.
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiled.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    readings = sorted(
        (event["ts"], event["args"]["Total Allocated"]) for event in events if event["name"] == "[memory]"
    )
    return Memory(max(held for _, held in readings), readings[-1][1])


def _count_on_every_thread() -> None:
    """Left to the profiler, the allocator would miss what gloo's threads free, and overstate the peers."""
    c10 = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
    ctypes.c_bool.in_dll(c10, "FLAGS_caffe2_report_cpu_memory_usage").value = True
