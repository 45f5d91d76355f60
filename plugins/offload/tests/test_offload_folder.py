"""The folder's files, and what happens when they cannot be had."""

import copy
import errno
import gc
import os
import re
from pathlib import Path

import pytest
import torch
from offload_jobs import BATCHES, assert_same, engine_for, in_folder, moments, offloaded, plain, train

from meshpass import auto
from meshpass.testing import simulate, this_rank


def open_files(folder):
    """The status of each file of the folder that this process has open."""
    links = [link for link in Path("/proc/self/fd").iterdir() if os.path.realpath(link).startswith(f"{folder}/")]
    return list({status.st_ino: status for status in map(os.stat, links)}.values())


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_jobs_share_a_folder_and_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    engines = [engine_for(offloaded("$SCRATCH/new"), kind) for kind in ("adamw", "sgd")]
    for batch in BATCHES:
        results = [train(engine, [batch])[:2] for engine in engines]
    assert_same(results, [plain("adamw")[:2], plain("sgd")[:2]])
    files = open_files(tmp_path / "new")
    assert len(files) == 2 and all(file.st_nlink == 0 and file.st_blocks * 512 >= file.st_size for file in files)
    del engines
    for _ in range(2):  # An Engine lets go of its generated code first.
        gc.collect()
    assert not open_files(tmp_path / "new") and not list((tmp_path / "new").iterdir())


def test_loading_again_and_again_takes_no_more_room_and_leaves_old_tensors_alone(tmp_path):
    engine = engine_for(offloaded(tmp_path))
    engine.step(BATCHES[0])
    saved, (first,) = copy.deepcopy(engine.optimizer.state_dict()), open_files(tmp_path)
    for _ in range(3):
        engine.optimizer.load_state_dict(copy.deepcopy(saved))
        engine.step(BATCHES[0])
    assert open_files(tmp_path)[0].st_size == first.st_size and all(in_folder(moments(engine), tmp_path))
    held = engine.optimizer.state_dict()["state"]
    values = copy.deepcopy(held)
    engine.optimizer.load_state_dict(saved)
    engine.step(BATCHES[0])
    assert_same(held, values, 0)


def test_a_full_disk_on_one_rank_stops_all_and_loses_nothing(tmp_path, monkeypatch):
    allocate, is_full = os.posix_fallocate, [True]
    monkeypatch.setattr(os, "posix_fallocate", lambda *args: (no_space if is_full and this_rank() else allocate)(*args))

    def run():
        engine = engine_for(offloaded(tmp_path, sharding={"stage": 3}))
        with pytest.raises(auto.StrategyError, match=f"(?s){re.escape(str(tmp_path))}.*No space left.*Free some"):
            engine.step(BATCHES[0])
        is_full.clear()
        return train(engine)

    assert_same(simulate(run, 2)[0], plain())


def test_a_disk_that_fills_during_an_update_costs_only_memory(tmp_path, monkeypatch):
    engine = engine_for(offloaded(tmp_path))
    train(engine, BATCHES[:1])
    monkeypatch.setattr(os, "posix_fallocate", no_space)
    still_held = engine.optimizer.state_dict()
    engine.optimizer.load_state_dict(copy.deepcopy(still_held))
    with pytest.warns(auto.MeshpassWarning, match="is not offloaded.*No space left"):
        assert_same(train(engine, BATCHES[1:])[:2], plain()[:2])
    del still_held
    engine.step(BATCHES[0])
    assert all(in_folder(moments(engine), tmp_path))


def test_a_file_system_that_cannot_allocate_is_written_full(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "")

    monkeypatch.setattr(os, "posix_fallocate", unsupported)
    engine = engine_for(offloaded(tmp_path))
    assert_same(train(engine), plain())
    (file,) = open_files(tmp_path)
    assert file.st_blocks * 512 >= file.st_size > 0


def test_folders_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    for folder, cause in ((tmp_path / "file" / "state", "Not a directory"), ("$NOT_SET_HERE/state", "is not set")):
        with pytest.raises(auto.StrategyError, match=cause):
            engine_for(offloaded(folder)).step(BATCHES[0])


def test_the_section_tells_a_folder_from_a_mistake():
    assert auto.Strategy({"offload": {"optimizer": "Host"}}).offload.folder is None
    assert auto.Strategy({"offload": {"optimizer": Path("host")}}).offload.folder == Path("host")
    with pytest.raises(auto.StrategyError, match=r"Give 'host', or a folder as a path, such as './cpu'"):
        auto.Strategy({"offload": {"optimizer": "cpu"}})


def test_planning_and_evaluating_make_no_file(tmp_path):
    engine = engine_for(offloaded(tmp_path / "state"))
    assert engine.plan(BATCHES[0]).estimate.notes and torch.isfinite(torch.tensor(engine.evaluate(BATCHES)["loss"]))
    assert not (tmp_path / "state").exists()
