"""Measures this host on ranks that work at once, as they would in a step, and prints a cluster's fields as JSON."""

from __future__ import annotations

import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pkgutil import resolve_name

import torch

from meshpass.codegen.calls import Call, Var
from meshpass.codegen.kernel_passes import run_kernel_passes
from meshpass.distributed import Communicator, current_world, launch
from meshpass.hooks import Context, Strategy
from meshpass.hooks.registry import available_plugins, sound_registry
from meshpass.ops import Meta, RuleTable

_ETHERNET = 12.5e9
"""One host cannot measure its links to others, so they are taken to be no faster than 100 Gb/s."""


def _seconds(work: Callable[[], object], repeats: int, device: torch.device) -> float:
    """The median. On a CPU it is of processor time, so that a busy host gives the figures of an idle one."""

    def now() -> float:
        if device.type == "cpu":
            return time.process_time() / torch.get_num_threads()
        torch.cuda.synchronize(device)
        return time.perf_counter()

    times = []
    for _ in range(repeats + 1):
        start = now()
        work()
        times.append(now() - start)
    return statistics.median(times[1:])


def _product_kernel(square: torch.Tensor) -> Callable[..., object]:
    """What a step would multiply two such matrices with, after the plugins' kernel passes."""
    left, right, result = (Var(Meta.dense(tuple(square.shape), square.dtype)) for _ in range(3))
    # By name, since this function is pickled for the ranks, and `torch.ops` cannot be.
    call = Call(resolve_name("torch:ops.aten.mm.default"), [left, right], {}, result, None)
    strategy = Strategy({"plugins": list(sound_registry(available_plugins())[1])})
    run_kernel_passes([call], square.device, Context(strategy, RuleTable({}), square.device), "final")
    return call.kernel or torch.mm


def _matmul_rate(dtype: torch.dtype, device: torch.device) -> float:
    def rate(side: int, repeats: int) -> float:
        left, right = torch.randn(2, side, side, device=device).to(dtype)
        multiply = _product_kernel(left)
        # As in a step: of three products, the one for the weight's gradient has its left side transposed.
        sides = (left, left, left.t())
        return 6 * side**3 / _seconds(lambda: [multiply(one, right) for one in sides], repeats, device)

    # A CPU without half-precision units may emulate them a hundred times slower.
    first = rate(256, 3)
    return first if first < 5e9 else rate(768 if device.type == "cpu" else 8192, 4)


def _call_overhead(device: torch.device) -> float:
    rows, weight = torch.ones(16, 32, device=device), torch.ones(32, 32, device=device)

    def layers() -> None:
        for _ in range(20):
            scale = torch.rsqrt(torch.mean(torch.pow(rows, 2), -1, True))
            torch.add(rows, torch.mm(torch.mul(rows, scale), torch.t(weight)).view(16, 32))

    return _seconds(layers, 30, device) / (20 * 8)


def _links(world: Communicator) -> dict[str, float]:
    def reduction(numel: int, repeats: int) -> float:
        tensor = torch.ones(numel, device=world.device)
        return _seconds(lambda: world.all_reduce((0, 1), tensor, "max").wait(), repeats, world.device)

    numel = 2**23 if world.device.type == "cpu" else 2**26
    latency, bandwidth = reduction(64, 200) / 2, 4 * numel / reduction(numel, 8)
    return {"node_latency": latency, "node_bandwidth": bandwidth}


def _rates(device_type: str) -> dict[str, float]:
    world = current_world(device_type)
    device = world.device
    # Together these outgrow the caches.
    tensors = itertools.cycle(torch.ones(16, 2**21 if device.type == "cpu" else 2**24, device=device))
    float32 = _matmul_rate(torch.float32, device)
    links = _links(world) if world.size > 1 else {"node_latency": 5e-6, "node_bandwidth": _ETHERNET}
    return {
        "float32_flops": float32,
        # Slow half-precision kernels are widened to float32.
        "half_flops": max(float32, _matmul_rate(torch.bfloat16, device)),
        "memory_bandwidth": 3 * next(tensors).nbytes / _seconds(lambda: next(tensors).add_(next(tensors)), 32, device),
        "call_overhead": _call_overhead(device),
        **links,
        "network_latency": links["node_latency"],
        "network_bandwidth": min(links["node_bandwidth"], _ETHERNET),
    }


def main(device: str) -> None:
    """A CPU's devices are its cores, each with an equal share of the memory."""
    if device == "cpu":
        count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        memory, ranks = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // count, 2
    else:
        count = torch.cuda.device_count()
        memory, ranks = torch.cuda.get_device_properties(0).total_memory, min(count, 2)
    rates = {name: float(f"{rate:.3g}") for name, rate in launch(_rates, ranks, (device,))[0].items()}
    print(json.dumps({"device": device, "devices_per_node": count, "memory": memory, "efficiency": 1, **rates}))


if __name__ == "__main__":
    main(sys.argv[1])
