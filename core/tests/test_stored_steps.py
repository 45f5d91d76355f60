"""Compiled steps on disk: a second launch loads them, and any change that matters makes them stale."""

import importlib
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshpass import auto
from meshpass.engine.stored import cache
from meshpass.testing import simulate

SOURCE = """
import functools, os, pathlib
import torch

GAIN, TABLE = 2.0, torch.ones(4)


def helper(x):
    return x.tanh()


@functools.cache
def remembered(name):
    return float(pathlib.Path(name).read_text())


class Model(torch.nn.Module):
    def __init__(self, extra=""):
        super().__init__()
        self.first, self.last, self.extra = torch.nn.Linear(3, 4), torch.nn.Linear(4, 1), extra

    def forward(self, x):
        x = helper(self.first(x)) * GAIN * float(os.environ.get("SCALE", 1)) + torch.arange(4.0)
        if self.extra:
            x = x * (TABLE if self.extra == "table" else self.gain())
        return self.last(x).square().mean()

    def gain(self):
        return remembered(self.extra)
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHPASS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_FEWEST_SECONDS", 0)
    monkeypatch.setattr(cache, "_FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "stored_job.py").write_text(SOURCE)
    yield importlib.import_module("stored_job")
    del sys.modules["stored_job"]


def exports(job, strategy=None, shapes=((4, 3),), extra=""):
    """How often a launch runs the model's Python. It must agree with plain PyTorch either way."""
    torch.manual_seed(0)
    plain, model = job.Model(extra), job.Model(extra)
    model.load_state_dict(plain.state_dict())
    engine = auto.Engine(model, None, torch.optim.SGD(model.parameters(), 0.1), strategy=strategy)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for x in map(torch.randn, (*shapes, shapes[-1])):
        optimizer.zero_grad()
        (loss := plain(x)).backward()
        optimizer.step()
        torch.testing.assert_close(engine.step((x,)), loss.detach())
    return engine._stepper.capturer.exports


def test_a_second_launch_captures_nothing(job):
    settings = {"sharding": {"stage": 3}, "accumulate_steps": 2}, ((8, 5, 3), (8, 6, 3), (8, 9, 3))
    assert sum(simulate(exports, 2, (job, *settings))) == 2
    assert simulate(exports, 2, (job, *settings)) == [0, 0]


def edit_source(job, monkeypatch):
    with open(job.__file__, "w") as file:
        file.write(SOURCE.replace("tanh", "sin"))
    importlib.reload(job)


@pytest.mark.parametrize(
    "change",
    [
        edit_source,
        lambda job, patch: patch.setattr(job, "GAIN", 3.0),
        lambda job, patch: patch.setattr(job, "helper", torch.sigmoid),
        lambda job, patch: patch.setenv("SCALE", "4"),
        lambda job, patch: patch.setattr(torch, "__version__", type(torch.__version__)("2.13.1")),
        lambda job, patch: {"strategy": {"accumulate_steps": 2}},
        lambda job, patch: {"shapes": ((5, 3),)},
    ],
)
def test_a_change_makes_it_stale(job, monkeypatch, change):
    assert (exports(job), exports(job)) == (1, 0)
    assert exports(job, **(change(job, monkeypatch) or {})) == 1


def test_a_loaded_step_is_still_guarded(job):
    exports(job)
    engine, x = auto.Engine(model := job.Model(), None, torch.optim.SGD(model.parameters(), 0.0)), torch.randn(4, 3)
    for job.GAIN in (2.0, 5.0, 6.0, 7.0):
        torch.testing.assert_close(engine.step((x,)), model(x).detach())
    assert engine._stepper.capturer.exports == 1


def test_what_the_next_launch_could_not_compare_is_not_stored(job, tmp_path):
    for value in (2, 3):
        job.TABLE.fill_(value)
        job.remembered.cache_clear()
        (tmp_path / "gain").write_text(str(value))
        assert exports(job, extra="table") == exports(job, extra=str(tmp_path / "gain")) == 1


def test_a_damaged_file_is_made_again(job, tmp_path):
    exports(job)
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(file.read_bytes()[:-200])
    assert (exports(job), exports(job)) == (1, 0)


def test_a_step_is_stored_for_each_choice_of_attention_kernels(job):
    assert exports(job) == 1
    with sdpa_kernel(SDPBackend.MATH):
        assert [exports(job), exports(job)] == [1, 0]
    assert exports(job) == 0
