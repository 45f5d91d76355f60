"""Checkpoints: across strategies, damaged, and interrupted."""

import hashlib
import json
import math
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from small_jobs import batch, batches
from torch import nn
from typer.testing import CliRunner

from meshpass import auto
from meshpass.cli import build_app
from meshpass.state.checkpoint import Reader
from meshpass.state.sources import InFiles, whole_box
from meshpass.testing import simulate, this_rank

FORMAT_1 = Path(__file__).parent / "fixtures" / "checkpoint-format-1"
FORMAT_1_LOSS = 1.3481279528969368  # Of the sixth of six unbroken steps.
ROWS = {"mesh": {"mp": -1}, "annotate": {"0.weight": ["mp", None]}}
COLUMNS = {"mesh": {"dp": 2, "mp": -1}, "annotate": {"0.weight": ["Shard(0)", "Shard(1, outer=2)"]}}


def make(strategy=None, width=5, seed=0, optimizer=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.BatchNorm1d(width), nn.Linear(width, 3)).double()
    chosen = optimizer([{"params": model[0].parameters(), "lr": 0.02}, {"params": model[1:].parameters()}], lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(chosen, [2, 4], 0.5)
    return auto.Engine(model, F.mse_loss, chosen, strategy=strategy, lr_scheduler=scheduler)


def train(engine, steps):
    for one in batches(*[6] * 6)[steps]:
        engine.step(one)
    return engine


def contents(folder):
    reader = Reader(folder)
    return {name: reader.source(s).read(whole_box(s.shape)) for name, s in reader.manifest.stored_tensors(True)}


@pytest.mark.parametrize(
    ("first", "second"), [((ROWS, 4), (COLUMNS, 4)), ((COLUMNS, 4), ({}, 1)), (({}, 2), (ROWS, 3))]
)
@pytest.mark.parametrize("warm", [False, True], ids=["before any step", "after a step"])
def test_training_goes_on_under_another_strategy(tmp_path, first, second, warm):
    simulate(lambda: train(make(first[0]), slice(3)).save(tmp_path), first[1])

    def resume():
        engine = train(make(second[0], seed=1), slice(warm))
        assert engine.load(tmp_path).steps == 3
        return train(engine, slice(3, 6)).state_dict()

    expected = train(make(), slice(6)).state_dict()
    torch.testing.assert_close(simulate(resume, second[1]), [expected] * second[1], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("saving", "loading"), [(4, 3), (12, 2)])
def test_weights_and_adam_state_come_back_bit_equal_and_are_stored_once(tmp_path, saving, loading):
    def save():
        engine = train(make(ROWS, width=5 if saving == 4 else 12), slice(2))
        engine.save(tmp_path / "first")
        return engine.state_dict()

    def load_and_save():
        engine = train(make(ROWS, width=5 if saving == 4 else 12, seed=1), slice(1))
        engine.load(tmp_path / "first")
        engine.save(tmp_path / "second")
        return engine.state_dict()

    torch.testing.assert_close(simulate(save, saving)[0], simulate(load_and_save, loading)[0], rtol=0, atol=0)
    first = contents(tmp_path / "first")
    assert first["exp_avg of 0.weight"].abs().min() > 0
    torch.testing.assert_close(contents(tmp_path / "second"), first, rtol=0, atol=0)
    files = [load_file(file) for file in (tmp_path / "first").glob("*/*.safetensors")]
    assert len(files) == saving
    assert sum(t.numel() for file in files for t in file.values()) == sum(t.numel() for t in first.values())


def test_a_rank_reads_only_the_pieces_it_will_hold(tmp_path, monkeypatch):
    train(make(width=8), slice(1)).save(tmp_path)
    read, sizes = InFiles.read, []

    def counting(self, box):
        piece = read(self, box)
        sizes.extend([piece.numel()] * (self.shape == (8, 4)))
        return piece

    def run():
        with torch.device("meta"):
            engine = make({**ROWS, "device": "cpu"}, width=8)
        engine.load(tmp_path)
        train(engine, slice(1))

    monkeypatch.setattr(InFiles, "read", counting)
    simulate(run, 4)
    assert sizes == [8] * 3 * 4  # The weight and Adam's two moments, on each rank.


def test_extra_comes_back_exactly_and_objects_are_refused(tmp_path):
    extra = {"best": math.inf, 3: (1, [None, "x"]), "float": {"tuple": 0.1}, "state": torch.arange(3).bfloat16()}
    make().save(tmp_path, extra)
    assert repr(make().load(tmp_path).extra) == repr(extra)
    with pytest.raises(auto.CheckpointError, match=r"extra\['path'\] is a \w*Path"):
        make().save(tmp_path, {"path": tmp_path})
    assert len(list(tmp_path.iterdir())) == 2


def data_file(folder):
    return sorted(folder.glob("*/*.safetensors"))[-1]


def flip_a_bit(folder):
    data = bytearray(data_file(folder).read_bytes())
    data[-1] ^= 1
    data_file(folder).write_bytes(data)


def edit_manifest(old, new, resign=False):
    def edit(folder):
        document = json.loads((folder / "manifest.json").read_text().replace(old, new))
        if resign:
            document["sha256"] = hashlib.sha256(json.dumps(document["contents"], sort_keys=True).encode()).hexdigest()
        (folder / "manifest.json").write_text(json.dumps(document))

    return edit


def link_outside(folder):
    file = data_file(folder)
    file.symlink_to(file.rename(folder.parent / "outside"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(data_file(folder), 100), r"rank-00001.safetensors is damaged \(it has 100 bytes"),
        (flip_a_bit, r"rank-00001.safetensors is damaged \(.* does not match its checksum"),
        (lambda folder: data_file(folder).unlink(), "rank-00001.safetensors is missing"),
        (lambda folder: os.truncate(folder / "manifest.json", 100), "manifest.json is damaged"),
        (lambda folder: (folder / "manifest.json").unlink(), "manifest.json is missing"),
        (edit_manifest('"steps": 3', '"steps": 4'), "manifest.json is damaged .*checksum"),
        (edit_manifest('"format": 1', '"format": 3'), "has format 3.*\n  Upgrade"),
        (edit_manifest('"data-', '"../data-', resign=True), r"manifest.json is damaged \(files.\.\./data"),
        (link_outside, "links to a place outside"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name_on_every_rank_and_nothing_changes(tmp_path, damage, message):
    folder = Path(shutil.copytree(FORMAT_1, tmp_path / "checkpoint"))
    damage(folder)

    def run():
        engine = make(seed=1)
        before = engine.state_dict()
        with pytest.raises(auto.CheckpointError, match=message):
            engine.load(folder)
        torch.testing.assert_close(engine.state_dict(), before, rtol=0, atol=0)
        assert engine.lr_scheduler.last_epoch == 0

    simulate(run, 2)


def test_what_does_not_fit_is_refused_or_listed():
    def other():
        model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 5, bias=False), nn.Identity(), nn.Linear(5, 2)).double()
        return auto.Engine(model, F.mse_loss, torch.optim.SGD(model.parameters(), 0.1))

    with pytest.raises(auto.CheckpointError, match=r"3.weight has shape \[3, 5\] there, and \[2, 5\] here"):
        other().load(FORMAT_1)
    engine = other()
    skipped = engine.load(FORMAT_1, strict=False).skipped
    assert skipped[0] == "1.weight is missing from the checkpoint"
    assert "2.running_mean is in the checkpoint, but not in the model" in skipped
    assert skipped[-1] == "the optimizer is AdamW there, and SGD here"
    assert torch.equal(engine.model[0].weight, contents(FORMAT_1)["0.weight"])


def test_without_the_optimizer_only_weights_load():
    engine = make(optimizer=torch.optim.SGD)
    engine.load(FORMAT_1, load_optimizer=False)
    assert torch.equal(engine.model[3].bias, contents(FORMAT_1)["3.bias"])
    assert (engine.optimizer.param_groups[0]["lr"], engine.lr_scheduler.last_epoch) == (0.02, 0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_format_always_loads_whole(version):
    """A fixture is three steps on two ranks. Never write it again: it stands for what users have stored."""
    engine, note = make(seed=1), {"note": f"format {version}"}
    loaded = engine.load(FORMAT_1.with_name(f"checkpoint-format-{version}"))
    assert (loaded.extra, loaded.steps, engine.optimizer.param_groups[0]["lr"]) == (note, 3, 0.01)
    assert train(engine, slice(3, 6)).logs["loss"].item() == pytest.approx(FORMAT_1_LOSS, abs=1e-9)


def test_export_gives_a_plain_state_dict(tmp_path):
    result = CliRunner().invoke(build_app(), ["export", str(FORMAT_1), str(tmp_path / "weights.safetensors")])
    assert result.exit_code == 0
    exported, loaded = make().model, make()
    exported.load_state_dict(load_file(tmp_path / "weights.safetensors"))
    loaded.load(FORMAT_1)
    torch.testing.assert_close(dict(exported.state_dict()), loaded.state_dict(), rtol=0, atol=0)


def test_a_full_disk_on_one_rank_leaves_the_earlier_checkpoint(tmp_path):
    def run():
        engine = make()
        engine.save(tmp_path, "earlier")
        if this_rank() == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (200, resource.RLIM_INFINITY))
        try:
            with pytest.raises(auto.CheckpointError, match="rank-00001.safetensors could not be written"):
                engine.save(tmp_path, "later")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return engine.load(tmp_path).extra

    assert auto.launch(run, 2) == ["earlier"] * 2
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(("rank", "flush"), [(1, 1), *((0, flush) for flush in range(1, 6))])
def test_killing_a_rank_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path, rank, flush):
    def run():
        engine, flushes = make(), []
        engine.save(tmp_path, "earlier")

        def die_in_turn(descriptor):
            flushes.append(descriptor)
            if (this_rank(), len(flushes)) == (rank, flush):
                os.kill(os.getpid(), signal.SIGKILL)

        os.fsync = die_in_turn
        engine.save(tmp_path, "later")

    with pytest.raises(auto.RankError, match=f"Rank {rank} of 2 failed.\nIts process died"):
        auto.launch(run, 2)
    engine = make()
    assert engine.load(tmp_path).extra == ("later" if flush == 5 else "earlier")
    engine.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert engine.step(batch()).isfinite()
