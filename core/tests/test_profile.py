"""`engine.profile`: one trace of all ranks, and no trace of it in training."""

import gzip
import json
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from small_jobs import batch, batches, regression
from torch import nn

from meshpass import auto
from meshpass.builtin.profile.trace import clock_offset
from meshpass.errors import MeshpassError
from meshpass.testing import simulate


def train(path, strategy):
    """Three steps with dropout, buffers and a schedule; with a `path`, profiled before the first and the last."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 3)).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    engine, losses = auto.Engine(model, F.mse_loss, optimizer, strategy=strategy, lr_scheduler=scheduler), []
    for step, one in enumerate(batches()):
        if path and step != 1:
            assert engine.profile(one, path) == path
        losses.append(engine.step(one))
    return losses, engine.state_dict()


def train_both_ways(path):
    # Rank 1's clock runs an hour ahead.
    export = torch.profiler.profile.export_chrome_trace

    def export_shifted(profiler, file):
        export(profiler, file)
        with open(file) as opened:
            trace = json.load(opened)
        trace["baseTimeNanoseconds"] += 3600 * 10**9 * torch.distributed.get_rank()
        with open(file, "w") as opened:
            json.dump(trace, opened)

    torch.profiler.profile.export_chrome_trace = export_shifted
    return train(path, {}), train(None, {})


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "new folder" / "trace.json.gz"
    results = auto.launch(train_both_ways, 2, (path,))
    return results, json.loads(gzip.decompress(path.read_bytes()))


def tracks_of(trace):
    events = trace["traceEvents"]
    ranks = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    threads = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in sorted((event for event in events if event["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        tracks[ranks[event["pid"]], threads[event["tid"]]].append(event)
    return tracks


def paths_in(events):
    """The names around each slice, which have to nest."""
    stack, paths = [], set()
    for event in events:
        while stack and stack[-1]["ts"] + stack[-1]["dur"] < event["ts"] + 1e-4:
            stack.pop()
        assert not stack or event["ts"] + event["dur"] <= stack[-1]["ts"] + stack[-1]["dur"] + 1e-4
        stack.append(event)
        paths.add(tuple(one["name"] for one in stack))
    return paths


def test_profiling_changes_nothing_in_training(profiled):
    for with_profile, without in profiled[0]:
        torch.testing.assert_close(with_profile, without, rtol=0, atol=0)


@pytest.mark.parametrize("rank", ["rank 0", "rank 1"])
def test_kernels_lie_in_their_modules_and_collectives_have_a_start_and_a_wait(profiled, rank):
    tracks = tracks_of(profiled[1])
    paths = paths_in(tracks[rank, "step"])
    assert ("step", "job backward, micro-batch 0", "backward", "Sequential", "3", "aten::mm") in paths
    assert any(path[-1] == "Optimizer.step#AdamW.step" for path in paths)
    starts, waits = (
        sorted(
            event["args"]["number"] for event in tracks[rank, "step"] if event["name"] == f"{verb} all_reduce over dp"
        )
        for verb in ("start", "wait for")
    )
    lanes = [events for (owner, name), events in tracks.items() if owner == rank and name.startswith("in flight")]
    assert starts and starts == waits == sorted(event["args"]["number"] for events in lanes for event in events)
    assert all(len(path) == 1 for events in lanes for path in paths_in(events))


def test_no_collective_ends_before_the_other_rank_starts_it(profiled):
    tracks, notes = tracks_of(profiled[1]), profiled[1]["otherData"]
    assert abs(notes["clock_offsets_ns"][1] + 3600 * 10**9) <= notes["clock_errors_ns"][1] < 10**9
    starts = [event for event in tracks["rank 0", "step"] if event["name"].startswith("start ")]
    waits = {event["args"]["number"]: event for event in tracks["rank 1", "step"] if event["name"].startswith("wait ")}
    for start in starts:
        wait = waits[start["args"]["number"]]
        assert start["ts"] - notes["clock_errors_ns"][1] / 1000 <= wait["ts"] + wait["dur"] < start["ts"] + 60e6


def test_clocks_are_moved_only_if_the_meetings_prove_them_apart():
    first = [(0, 50), (100, 110)]
    assert clock_offset(first, [(45, 52), (101, 109)]) == (0, 9)
    assert clock_offset(first, [(1045, 1052), (1103, 1109)]) == (-1002, 7)


def test_what_cannot_be_profiled_is_refused(tmp_path):
    engine = auto.Engine(*regression())
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "trace.json"):
        with pytest.raises(MeshpassError, match="The trace cannot be written to"):
            engine.profile(batch(), path)
    with torch.profiler.profile(), pytest.raises(MeshpassError, match="already running"):
        engine.profile(batch(), tmp_path / "trace.json")
    with pytest.raises(MeshpassError, match="Simulated ranks take turns"):
        simulate(lambda: auto.Engine(*regression()).profile(batch(), tmp_path / "trace.json"), 2)
