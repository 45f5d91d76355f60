"""Stored work is never lost, replaced by something worse, or half loaded."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from small_jobs import batch, batches, mlp, sgd
from torch import nn, optim
from torch.utils.data import TensorDataset

from meshpass import auto
from meshpass.testing import simulate

DATA = TensorDataset(*batch(12))
SPLIT = {"mesh": {"mp": 2}, "annotate": {"0.weight": ["mp", None]}}


def make(seed=0):
    torch.manual_seed(seed)
    return auto.Engine(*sgd(mlp(), F.mse_loss))


def fit(engine, **options):
    return engine.fit(**{"data": DATA, "batch_size": 2, "log_freq": None, **options})["loss"]


class Both(optim.Optimizer):
    """Matrices go to one optimizer and the rest to another, and it warms up by a count of its own."""

    def __init__(self, parameters):
        parameters = list(parameters)
        super().__init__(parameters, {})
        self.inner = [optim.Adam(parameters[::2], 0.05, eps=0.1), optim.SGD(parameters[1::2], 0.1, momentum=0.9)]
        self.count = 0

    def step(self):
        self.count += 1
        self.inner[1].param_groups[0]["lr"] = 0.01 * self.count
        for one in self.inner:
            one.step()

    def state_dict(self):
        return {"count": self.count, "inner": [one.state_dict() for one in self.inner]}

    def load_state_dict(self, saved):
        self.count = saved["count"]
        for one, state in zip(self.inner, saved["inner"], strict=True):
            one.load_state_dict(state)


def test_an_optimizer_around_two_others_resumes(tmp_path):
    def run(seed, steps, strategy):
        torch.manual_seed(seed)
        model = mlp().double()
        engine = auto.Engine(model, F.mse_loss, Both(model.parameters()), strategy=strategy)
        assert not steps.start or engine.load(tmp_path).skipped == []
        for one in batches(*[6] * 6)[steps]:
            engine.step(one)
        engine.save(tmp_path)
        return engine.state_dict()

    expected = run(0, slice(0, 6), {})
    simulate(run, 2, (0, slice(0, 3), SPLIT))
    torch.testing.assert_close(simulate(run, 2, (1, slice(3, 6), {}))[0], expected, rtol=1e-9, atol=1e-9)


class At(auto.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, state):
        if state.step == self.step:
            self.action(state)


def interrupt(_state):
    raise KeyboardInterrupt


@pytest.mark.parametrize("saves_itself", [True, False])
def test_a_save_after_an_interrupted_fit_keeps_its_position(tmp_path, saves_itself):
    expected, engine = fit(make(), epochs=2), make()
    with pytest.raises(KeyboardInterrupt):
        fit(engine, epochs=2, save_dir=tmp_path if saves_itself else None, callbacks=[At(8, interrupt)])
    engine.save(tmp_path)
    assert fit(make(1), epochs=2, save_dir=tmp_path, resume=True) == expected[8:]


def test_resuming_says_what_it_cannot_continue(tmp_path):
    fit(make(), epochs=2, save_dir=tmp_path, callbacks=[At(2, lambda state: setattr(state, "stop", True))])
    with pytest.raises(auto.CheckpointError, match="made with shuffle=True"):
        fit(make(), epochs=2, resume=tmp_path, shuffle=False)
    with pytest.warns(auto.MeshpassWarning, match="stopped this run at step 2, so resuming it trains nothing"):
        assert fit(make(), epochs=2, resume=tmp_path) == []
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(auto.CheckpointError, match="manifest.json is missing, but data-"):
        fit(make(), save_dir=tmp_path, resume=True)
    make().save(tmp_path)
    assert len(list(tmp_path.glob("data-*/*.safetensors"))) == 2


def test_a_users_own_files_are_never_touched(tmp_path):
    (own := tmp_path / "data-0123456789abcdef").mkdir()
    (own / "notes.txt").write_text("mine")
    for _ in range(2):
        make().save(tmp_path)
    assert (own / "notes.txt").read_text() == "mine" and len(list(tmp_path.iterdir())) == 3
    (tmp_path / "manifest.json").write_text(json.dumps({"name": "mine"}))
    with pytest.raises(auto.CheckpointError, match="is not a checkpoint's"):
        make().save(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text()) == {"name": "mine"}


def test_ruined_weights_do_not_replace_a_checkpoint(tmp_path):
    ruin = At(3, lambda state: state.engine.model[0].bias.data.fill_(torch.nan))
    with pytest.warns(auto.MeshpassWarning, match="not finite after step [46], so the checkpoint of step 2 stays"):
        assert len(fit(make(), save_dir=tmp_path, save_freq=2, callbacks=[ruin])) == 6
    assert fit(make(1), save_dir=tmp_path, resume=True) == fit(make())[2:]


def test_a_fresh_fit_sets_another_runs_checkpoint_aside(tmp_path):
    fit(first := make(), epochs=2, save_dir=tmp_path)
    with pytest.warns(auto.MeshpassWarning, match="another run, now in .*earlier-step-12") as caught:
        fit(make(1), save_dir=tmp_path, save_freq=2)
    engine = make(2)
    assert (len(caught), engine.load(tmp_path).steps, engine.load(tmp_path / "earlier-step-12").steps) == (1, 6, 12)
    torch.testing.assert_close(engine.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_file_that_is_overwritten_before_the_first_step_is_refused(tmp_path):
    fit(make(), save_dir=tmp_path)

    def run():
        engine = make(1)
        engine.load(tmp_path)
        engine.state_dict(), engine.evaluate(DATA, 12)
        with next(tmp_path.glob("*/*.safetensors")).open("r+b") as file:
            file.seek(-8, 2)
            file.write(bytes(8))
        with pytest.raises(auto.CheckpointError, match="was changed after it had been loaded"):
            engine.step(batch())

    simulate(run, 2)


def test_a_folder_that_cannot_be_written_fails_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    engine = make()
    with pytest.raises(auto.CheckpointError, match="could not be written"):
        fit(engine, save_dir=tmp_path / "file" / "run")
    assert not engine.logs


class Noted(nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_extra_state_is_saved_or_refused_at_once(tmp_path):
    engines = [auto.Engine(*sgd(nn.Sequential(Noted(4, 3)), F.mse_loss)) for _ in range(2)]
    engines[0].model[0].note = object()
    with pytest.raises(auto.CheckpointError, match="0._extra_state is a object"):
        fit(engines[0], save_dir=tmp_path)
    assert not engines[0].logs
    engines[0].model[0].note = {"scale": torch.ones(2), "version": 3}
    fit(engines[0], save_dir=tmp_path)
    engines[1].load(tmp_path)
    torch.testing.assert_close(engines[1].model[0].note, engines[0].model[0].note)


def test_files_whose_names_or_dtypes_do_not_fit_are_refused(tmp_path):
    weights = mlp().state_dict()
    save_file({key if key == "0.bias" else f"x{key[0]}_{key[2:]}": t for key, t in weights.items()}, tmp_path / "a")
    with pytest.raises(auto.CheckpointError, match="no tensor for 3 of the model's 4 parameters"):
        auto.Engine(mlp(), weights=tmp_path / "a")
    save_file(weights | {"0.weight": weights["0.weight"].to(torch.float8_e4m3fn)}, tmp_path / "b")
    with pytest.raises(auto.CheckpointError, match="quantized: it has 0.weight in torch.float8_e4m3fn"):
        auto.Engine(mlp(), weights=tmp_path / "b")
