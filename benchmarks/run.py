"""Measures Meshpass beside its peers. Each `compare_*.py` here adds its `COMPARISONS`."""

from __future__ import annotations

import argparse
import importlib
import os
from pathlib import Path

from decoder import WORKLOADS, Workload
from harness import RANKS, SAME_KERNELS, Comparison, measure
from memory import Memory, measure_memory

from meshpass import auto

STEPS = {"overhead": 100, "compute": 25, "traffic": 25}
COLUMNS = {
    "time": ["Meshpass", "Peers", "Fastest peer / Meshpass"],
    "memory": ["Meshpass's peak per rank", "Peers' peak", "Meshpass's lasting state"],
}


def main() -> None:
    """Print a Markdown table with a row for each comparison and workload."""
    modules = [importlib.import_module(file.stem) for file in sorted(Path(__file__).parent.glob("compare_*.py"))]
    comparisons: dict[str, Comparison] = {one.name: one for module in modules for one in module.COMPARISONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=comparisons, default=list(comparisons))
    parser.add_argument("--workloads", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--steps", type=int, help="timed steps of each contender")
    parser.add_argument("--measure", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--same-kernels", action="store_true", help="block the plugin cpu")
    options = parser.parse_args()
    if options.same_kernels:
        os.environ[SAME_KERNELS] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Each rank has one core.
    # Keep the profiler's log lines, and the peers' warnings, out of the table.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::FutureWarning,ignore:::_distutils_hack")
    titles = [
        "Strategy",
        "Workload",
        *(title for kind in COLUMNS if kind in options.measure for title in COLUMNS[kind]),
    ]
    _print_row(titles)
    _print_row(["---"] * len(titles))
    for name in options.only:
        for workload in options.workloads:
            cells = [name, workload]
            if "time" in options.measure:
                cells += _time_cells(comparisons[name], WORKLOADS[workload], options.steps or STEPS[workload])
            if "memory" in options.measure:
                cells += _memory_cells(comparisons[name], WORKLOADS[workload])
            _print_row(cells)
    for note in dict.fromkeys(comparisons[name].note for name in options.only if comparisons[name].note):
        print(f"\n{note}")


def _print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _time_cells(comparison: Comparison, workload: Workload, steps: int) -> list[str]:
    times = auto.launch(measure, RANKS, (comparison, workload, steps))[0]
    ours = times.pop("meshpass")
    peers = ", ".join(f"{peer} {seconds * 1e3:.1f} ms" for peer, seconds in times.items())
    return [f"{ours * 1e3:.1f} ms", peers, f"{min(times.values()) / ours:.2f}x"]


def _memory_cells(comparison: Comparison, workload: Workload) -> list[str]:
    """Each contender gets a launch of its own, and the figure of its fullest rank."""
    ours, *others = (
        Memory(*map(max, zip(*auto.launch(measure_memory, RANKS, (build, workload)), strict=True)))
        for build in (comparison.ours, *comparison.peers.values())
    )
    peers = ", ".join(f"{peer} {_mib(memory.peak)}" for peer, memory in zip(comparison.peers, others, strict=True))
    lasting = _mib(ours.lasting)
    if comparison.expected_state is not None:
        lasting += f", {ours.lasting / comparison.expected_state(workload):.3f}x the formula"
    return [_mib(ours.peak), peers, lasting]


def _mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:.1f} MiB"


if __name__ == "__main__":
    main()
