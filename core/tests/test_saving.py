"""Saves in the background, kept checkpoints, and what a checkpoint says of itself."""

import json
import os
import stat
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from typer.testing import CliRunner

from meshpass import __version__, auto
from meshpass.cli import build_app
from meshpass.distributed import current_world
from meshpass.state.checkpoint import Reader, commit, part, reader
from meshpass.testing import simulate

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(48, 4, generator=GENERATOR).double(), torch.randn(48, 3, generator=GENERATOR).double()
DATA = TensorDataset(X, Y)


def make(**strategy):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    return auto.Engine(model, F.mse_loss, torch.optim.AdamW(model.parameters(), 0.01), strategy=strategy)


def fit(folder, steps, **options):
    engine = make()
    history = engine.fit(DATA, 8, max_steps=steps, save_dir=folder, save_freq=2, log_freq=None, **options)
    return engine.state_dict(), len(history["loss"])


def steps_in(folder):
    found = (file.parent for file in folder.rglob("manifest.json"))
    return {str(one.relative_to(folder)): Reader(one).manifest.steps for one in found}


def same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def spoil(folder):
    file = next(folder.glob("data-*/rank-*"))
    file.write_bytes((contents := file.read_bytes())[:-1] + bytes([contents[-1] ^ 1]))


def test_a_background_save_holds_the_state_of_its_call_while_training_goes_on(tmp_path, monkeypatch):
    may_write, write = threading.Event(), part.save_tensors
    monkeypatch.setattr(part, "save_tensors", lambda *args: may_write.wait(60) and write(*args))

    def run():
        engine = make()
        engine.step((X, Y))
        then, saving = engine.state_dict(), engine.save(tmp_path, wait=False)
        next_loss = engine.step((X, Y))
        assert not saving.done()
        assert not (tmp_path / "manifest.json").exists()
        current_world().gather_objects(None)
        may_write.set()
        saving.result()
        assert engine.load(tmp_path).steps == 1
        same(engine.state_dict(), then)
        same(engine.step((X, Y)), next_loss)

    simulate(run, 3)


@pytest.mark.parametrize(("start", "failing"), [(simulate, 0), (auto.launch, 1)])
def test_a_failed_background_save_is_raised_once_at_the_next_call_on_every_rank(tmp_path, monkeypatch, start, failing):
    write = part.save_tensors
    monkeypatch.setattr(part, "save_tensors", write)

    def full_disk(tensors, file, metadata):
        if file.name.startswith(f"rank-{failing:05}"):
            raise OSError(28, "No space left on device")
        write(tensors, file, metadata)

    def run():
        engine = make()
        for _ in range(6):
            engine.step((X, Y))
        engine.save(tmp_path, "earlier")
        part.save_tensors = full_disk
        engine.save(tmp_path, "later", wait=False)
        if current_world().rank == failing:
            current_world().errands.finish()
        before = engine.state_dict()
        with pytest.raises(auto.CheckpointError, match=rf"background, on rank {failing}: .*No space left"):
            engine.step((X, Y))
        same(engine.state_dict(), before)
        engine.step((X, Y))
        return engine.load(tmp_path).extra

    assert start(run, 2) == ["earlier"] * 2
    assert len(list(tmp_path.iterdir())) == 2


def test_a_failure_that_no_call_follows_still_fails_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(part, "save_tensors", lambda *_: os.open("", os.O_RDONLY))
    with pytest.raises(auto.CheckpointError, match="failed in the background"):
        simulate(lambda: make().save(tmp_path, wait=False), 2)


def test_the_newest_are_kept_and_nothing_else_is_touched(tmp_path):
    make().save(tmp_path / "step-1")
    simulate(lambda: fit(tmp_path, 9, save_keep=3), 2)
    assert steps_in(tmp_path) == {".": 9, "step-8": 8, "step-6": 6, "step-1": 0}
    simulate(lambda: fit(tmp_path, 10, save_keep=2, resume=True), 2)
    assert steps_in(tmp_path) == {".": 10, "step-9": 9, "step-1": 0}
    with pytest.warns(auto.MeshpassWarning, match="another run"):
        simulate(lambda: fit(tmp_path, 1, save_keep=2), 2)
    assert steps_in(tmp_path) == {".": 1, "earlier-step-10": 10, "earlier-step-10/step-9": 9, "step-1": 0}


@pytest.mark.parametrize(
    "damage",
    [spoil, lambda folder: (folder / "manifest.json").write_text("\0\0"), lambda f: (f / "manifest.json").unlink()],
)
def test_resuming_passes_over_damaged_checkpoints_says_so_and_keeps_them(tmp_path, damage):
    unbroken, _ = simulate(lambda: fit(tmp_path / "unbroken", 10), 2)[0]
    run = tmp_path / "run"
    simulate(lambda: fit(run, 8, save_keep=3), 2)
    damage(run)
    spoil(run / "step-6")
    with pytest.warns(auto.MeshpassWarning, match=r"from step 4 in .*step-4, and passing over") as warned:
        weights, steps = simulate(lambda: fit(run, 10, save_keep=2, resume=True), 2)[0]
    assert any("does not match its checksum" in str(one.message) for one in warned)
    same(weights, unbroken)
    assert steps == 6
    assert len(list(run.glob("damaged*/data-*"))) == 2
    assert sorted(one.name for one in run.glob("step-*")) == ["step-8"]


def test_with_every_checkpoint_damaged_resuming_is_an_error(tmp_path):
    simulate(lambda: fit(tmp_path, 4, save_keep=2), 1)
    spoil(tmp_path)
    spoil(tmp_path / "step-2")
    with pytest.raises(auto.CheckpointError, match="is damaged"):
        simulate(lambda: fit(tmp_path, 6, resume=True), 2)


def test_a_kill_at_each_change_to_the_folder_leaves_the_old_or_the_new_checkpoint(tmp_path, monkeypatch):
    engine, snapshots = make(), []
    engine.fit(DATA, 8, max_steps=2, save_dir=tmp_path / "run", save_freq=1, save_keep=2, log_freq=None)

    def noting(change):
        def changed(*args, **kwargs):
            files = (file for file in (tmp_path / "run").rglob("*") if file.is_file())
            snapshots.append({file.relative_to(tmp_path / "run"): file.read_bytes() for file in files})
            return change(*args, **kwargs)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir", "mkdir", "fsync"):
            patch.setattr(os, name, noting(getattr(os, name)))
        engine.fit(DATA, 8, max_steps=3, save_dir=tmp_path / "run", save_keep=2, resume=True, log_freq=None)
    expected, resumed = engine.state_dict(), set()
    assert len(snapshots) > 12
    for number, files in enumerate(snapshots):
        for name, contents in files.items():
            (tmp_path / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / str(number) / name).write_bytes(contents)
        options = {"save_dir": tmp_path / str(number), "save_keep": 2, "resume": True, "log_freq": None}
        resumed.add(len(engine.fit(DATA, 8, max_steps=3, **options)["loss"]))
        same(engine.state_dict(), expected)
        engine.fit(DATA, 8, max_steps=4, **options)
        assert steps_in(tmp_path / str(number)) == {".": 4, "step-3": 3}
        assert len(list((tmp_path / str(number)).rglob("data-*"))) == 2
    assert resumed == {0, 1}


def test_ruined_weights_in_a_background_save_do_not_replace_the_checkpoint(tmp_path):
    def run():
        engine = make()
        engine.step((X, Y))
        engine.save(tmp_path)
        engine.step((X * torch.nan, Y))
        engine.save(tmp_path, wait=False).result()

    with pytest.warns(auto.MeshpassWarning, match="not finite after step 2"):
        simulate(run, 2)
    assert steps_in(tmp_path) == {".": 1, commit.NOT_FINITE: 2}


def test_files_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        make().save(tmp_path / "run")
        CliRunner().invoke(build_app(), ["export", str(tmp_path / "run"), str(tmp_path / "weights.safetensors")])
    finally:
        os.umask(before)
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*.*")] == [0o640] * 3


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("at_once", [0, 64])
def test_nothing_stays_open_from_a_checkpoint_that_is_saved_over(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(reader, "_OPENED_AT_ONCE", at_once)
    first = make()
    first.step((X, Y))
    first.save(tmp_path)
    (old,) = tmp_path.glob("data-*")

    def run():
        engine = make()
        engine.load(tmp_path)  # The optimizer's state waits in the files until the first step.
        engine.save(tmp_path, wait=False).result()
        links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        assert not old.exists()
        assert old.name not in "".join([Path("/proc/self/maps").read_text(), *links])
        return [engine.step((X, Y)) for _ in range(2)]

    torch.testing.assert_close(simulate(run, 2)[1], [first.step((X, Y)) for _ in range(2)], rtol=0, atol=1e-12)


def test_a_file_of_another_save_is_refused(tmp_path):
    for name in "ab":
        make().save(tmp_path / name)
    next(tmp_path.glob("a/data-*/rank-*")).replace(next(tmp_path.glob("b/data-*/rank-*")))
    with pytest.raises(auto.CheckpointError, match="it was written as data-"):
        make().load(tmp_path / "b")


def test_inspect_shows_the_strategy_and_the_versions(tmp_path):
    simulate(lambda: make(accumulate_steps=2).fit(DATA, 8, save_dir=tmp_path, save_freq=4, save_keep=2), 2)
    facts = json.loads(CliRunner().invoke(build_app(), ["inspect", str(tmp_path), "--json", "--verify"]).output)
    assert (facts["steps"], facts["ranks"], facts["mesh"], facts["kept"]) == (6, 2, {"dp": 2}, ["step-4"])
    assert facts["strategy"] == {"accumulate_steps": 2}
    assert (facts["versions"]["meshpass"], facts["versions"]["torch"]) == (__version__, torch.__version__)
    old = CliRunner().invoke(build_app(), ["inspect", str(Path(__file__).parent / "fixtures/checkpoint-format-1")])
    assert "format: 1\nsteps: 3" in old.output


@pytest.mark.parametrize("has_sampler", [False, True])
def test_a_job_goes_on_with_the_same_global_batches_on_fewer_and_on_more_ranks(tmp_path, has_sampler):
    def run(folder, steps):
        engine, data, size = make(), DATA, 12
        if has_sampler:
            sampler = DistributedSampler(DATA, engine.data_size, engine.data_rank)
            data, size = DataLoader(DATA, 12 // engine.data_size, sampler=sampler), None
        engine.fit(data, size, max_steps=steps, save_dir=folder, resume=True, log_freq=None)
        return engine.state_dict()

    for ranks, steps in ((3, 3), (2, 6), (4, 9)):
        resumed = simulate(run, ranks, (tmp_path / "resized", steps))[0]
    torch.testing.assert_close(resumed, simulate(run, 1, (tmp_path / "alone", 9))[0], rtol=0, atol=1e-12)
