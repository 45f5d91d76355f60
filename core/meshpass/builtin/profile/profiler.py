"""Profiling a step on every rank, and writing one trace of them all."""

from __future__ import annotations

import gzip
import json
import os
import tempfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from meshpass.builtin.profile.labels import Labels
from meshpass.builtin.profile.trace import MEETING, STEP, RankTrace, clock_offset
from meshpass.plugin import MeshpassError
from meshpass.plugin.tools import (
    Communicator,
    EngineParts,
    RunningPlan,
    SimulatedCommunicator,
    Transfer,
    all_or_none,
    all_or_none_slowly,
    check_same_call,
    is_profiling,
    restored_afterwards,
)

_MEETINGS = 8
"""The more often the ranks meet, the narrower the bounds on their clocks."""


def profile_step(parts: EngineParts, batch: Any, local: bool, path: Path) -> None:
    """Run a step twice, undo both, and have rank 0 write the second one's trace. Collective."""
    stepper, store, view = parts
    world = stepper.runtime.world
    check_same_call(world, "profile")
    all_or_none(world, lambda: _check(world, path))
    parsed, local, running = stepper.ready(batch, "train", local)
    labels = Labels(world.rank)
    labelled = RunningPlan(running.plan, stepper.runtime)
    labelled.feed = running.feed
    labelled.rewrite(labels.added_to)
    on_gpu = world.device.type == "cuda"

    def step() -> None:
        labels.started.clear()
        labelled.run(parsed, local, store)
        if on_gpu:
            torch.cuda.synchronize(world.device)

    with restored_afterwards(store, view):
        step()  # The first run sets up code, buffers and the optimizer's state.
        with torch.profiler.profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
            for _ in range(_MEETINGS):
                with record_function(MEETING):
                    world.gather_numbers([0])
            with record_function(STEP):
                step()
    trace = all_or_none_slowly(world, lambda: RankTrace(_exported(profiler), labels.started, world.rank))
    meetings = world.gather_objects(trace.meetings)
    clocks = [clock_offset(meetings[0], theirs) for theirs in meetings]
    start = min(theirs[-1][0] + offset for theirs, (offset, _) in zip(meetings, clocks, strict=True))
    events = json.dumps(trace.events(start - clocks[world.rank][0]))[1:-1]
    traces = _on_rank_zero(world, zlib.compress(events.encode(), 1))
    all_or_none_slowly(world, lambda: _write(path, traces, clocks) if world.rank == 0 else None)


def _check(world: Communicator, path: Path) -> None:
    if isinstance(world, SimulatedCommunicator):
        raise MeshpassError(
            "Simulated ranks take turns, so their times mean nothing.\n  Profile under torchrun or auto.launch."
        )
    if is_profiling():
        raise MeshpassError("torch's profiler is already running.\n  Call engine.profile outside it.")
    if world.rank == 0:
        try:
            if path.is_dir():
                raise IsADirectoryError("It is a folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise MeshpassError(f"The trace cannot be written to {path}: {error}.\n  Name another file.") from None


def _exported(profiler: torch.profiler.profile) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(file := os.path.join(folder, "trace.json"))
        return json.loads(Path(file).read_text(errors="replace"), strict=False)


def _on_rank_zero(world: Communicator, part: bytes) -> list[bytes]:
    """Every rank's part, for rank 0 alone, since a large job's are large. The hosts need share no folder."""
    sizes = [size for (size,) in world.gather_numbers([len(part)])]
    if world.rank:
        world.transfer(
            [Transfer(torch.frombuffer(bytearray(part), dtype=torch.uint8).to(world.device), 0, True)]
        ).wait()
        return []
    parts = [part]
    for rank in range(1, world.size):
        arriving = torch.empty(sizes[rank], dtype=torch.uint8, device=world.device)
        world.transfer([Transfer(arriving, rank, False)]).wait()
        parts.append(arriving.cpu().numpy().tobytes())
    return parts


def _write(path: Path, parts: Sequence[bytes], clocks: Sequence[tuple[int, int]]) -> None:
    notes = {"clock_offsets_ns": [offset for offset, _ in clocks], "clock_errors_ns": [error for _, error in clocks]}
    opened: Callable[..., Any] = gzip.open if path.suffix == ".gz" else open
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with opened(partial := Path(folder, path.name), "wb") as file:
            for rank, part in enumerate(parts):
                file.write((b",\n" if rank else b'{"traceEvents": [\n') + zlib.decompress(part))
            file.write(f'\n], "otherData": {json.dumps(notes)}}}\n'.encode())
        partial.replace(path)
