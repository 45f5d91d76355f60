"""Tensors and state that a step reaches around the model, and edits that give a weight other memory."""

import collections
import configparser
import contextvars
import copy
import functools
import multiprocessing
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scripts import Plain, assert_same_script, train
from small_jobs import Custom, batch, mlp, sgd
from torch import nn

from meshpass import auto
from meshpass.testing import simulate, this_rank


class Box:
    gain = 0.0


def by_attribute(box, read):
    return read, lambda step: setattr(box, "gain", float(step))


def by_key(view):
    settings = {"gain": 0.0}
    shown = view(settings)
    return shown, lambda step: settings.update(gain=float(step))


def weakly():
    reference = weakref.ref(box := Box())
    return by_attribute(box, lambda: reference().gain)


def cached():
    settings = functools.cache(lambda: types.SimpleNamespace(gain=0.0))
    return lambda: settings().gain, lambda step: setattr(settings(), "gain", float(step))


def in_context():
    variable = contextvars.ContextVar("settings")
    variable.set(box := Box())
    return by_attribute(box, lambda: variable.get().gain)


def of_the_thread():
    local = threading.local()
    local.gain = 0.0
    return by_attribute(local, lambda: local.gain)


def parsed():
    parser = configparser.ConfigParser()
    parser["loss"] = {"gain": "0"}
    return lambda: parser.getfloat("loss", "gain"), lambda step: parser.set("loss", "gain", str(step))


def shared():
    number = multiprocessing.RawValue("d", 0.0)
    return lambda: number.value, lambda step: setattr(number, "value", step)


def scheduled():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return lambda: scheduler.get_last_lr()[0], lambda _: (optimizer.step(), scheduler.step())


def taken_from_a_tensor():
    tensor = torch.tensor(0.0)
    return lambda: tensor.item(), tensor.fill_


def given_other_memory():
    tensor = nn.Parameter(torch.tensor(0.0).double(), requires_grad=False)
    return lambda: tensor, lambda step: setattr(tensor, "data", torch.tensor(step).double())


def proxied():
    shown, change = by_key(types.MappingProxyType)
    return lambda: shown["gain"], change


def bound():
    get, change = by_key(lambda settings: settings.get)
    return lambda: get("gain"), change


@pytest.mark.parametrize(
    "source",
    [
        *(weakly, cached, in_context, of_the_thread, parsed, shared, scheduled),
        *(taken_from_a_tensor, given_other_memory, proxied, bound),
    ],
)
def test_a_coefficient_is_followed_wherever_it_is_kept(source):
    def script(make):
        read, change = source()
        return train(make(*sgd(mlp(), lambda out, y: F.mse_loss(out, y) + read() * out.square().mean())), change)

    assert_same_script(script, ranks=1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_swapping_averaged_weights_in_and_out_keeps_the_trained_ones(ranks):
    def script(make):
        engine = make(*sgd(model := mlp(), F.mse_loss))
        averaged = copy.deepcopy(model)

        def swap():
            for ours, theirs in zip(model.parameters(), averaged.parameters(), strict=True):
                ours.data, theirs.data = theirs.data, ours.data

        def evaluate(_step):
            swap()
            if not isinstance(engine, Plain):
                engine.evaluate([batch()])
            swap()

        return train(engine, evaluate), averaged.state_dict()

    assert_same_script(script, ranks=ranks)


def run_with(forward, **attributes):
    def script(make):
        model = Custom(forward, a=nn.Linear(4, 3))
        vars(model).update(copy.deepcopy(attributes))
        return train(make(*sgd(model, F.mse_loss))), {key: dict(vars(model))[key] for key in attributes}

    return script


def test_a_running_total_that_starts_as_a_number_is_carried():
    def forward(self, x):
        self.total += (out := self.a(x)).detach().mean()
        return out

    assert_same_script(run_with(forward, total=0.0))


def test_appending_under_a_variable_key_needs_no_new_programs():
    def forward(self, x):
        for key, value in {"mean": (out := self.a(x)).detach().mean()}.items():
            self.seen[key].append(value)
        return out

    engine = auto.Engine(*sgd(model := Custom(forward, a=nn.Linear(4, 3)), F.mse_loss))
    model.seen = collections.defaultdict(list)
    train(engine)
    assert len(model.seen["mean"]) == 5 and engine._stepper.capturer.exports == 2


def test_a_write_to_a_numpy_array_is_refused_and_undone():
    def forward(self, x):
        self.counts[0] += 1
        return self.a(x)

    engine = auto.Engine(*sgd(model := Custom(forward, a=nn.Linear(4, 3)), F.mse_loss))
    model.counts = np.zeros(1)
    with pytest.raises(auto.CaptureError, match=r"numpy array model\.counts"):
        engine.step(batch())
    assert model.counts[0] == 0


def test_another_optimizer_cannot_step_a_tensor_that_the_loss_closes_over():
    weight = torch.zeros((), dtype=torch.double, requires_grad=True)
    engine = auto.Engine(*sgd(mlp(), lambda out, y: F.mse_loss(out, y) * weight.exp()))
    engine.step(batch())
    with pytest.raises(auto.MeshpassError, match="weight is not in the Engine's optimizer"):
        torch.optim.SGD([weight], 0.1).step()


def test_the_optimizer_cannot_be_replaced():
    engine = auto.Engine(*sgd(model := mlp(), F.mse_loss))
    with pytest.raises(auto.MeshpassError, match="keeps its optimizer"):
        engine.optimizer = torch.optim.SGD(model.parameters(), 1.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, opt: opt.register_step_post_hook(lambda *_: model[0].bias.data.zero_()), "different weights"),
        (lambda _, opt: opt.param_groups[0].update(weight_decay=0.5), "settings of the optimizer"),
    ],
)
def test_an_update_that_differs_between_ranks_is_refused(change, message):
    def run():
        engine = auto.Engine(*sgd(mlp(), F.mse_loss))
        if this_rank() == 0:
            change(engine.model, engine.optimizer)
        with pytest.raises(auto.RankError, match=message):
            engine.step(batch())

    simulate(run, 2)


@pytest.mark.parametrize("note", [lambda n: Path(f"{n}.txt"), lambda n: n + 0.5, lambda n: np.array([str(n)] * 6)])
def test_unread_entries_may_differ_between_ranks_and_steps(note):
    class Noted(nn.Linear):
        def forward(self, x, note):
            return super().forward(x)

    def script(make):
        rank = 0 if make is Plain else this_rank()
        data = [{"x": (one := batch())[0], "note": note(2 * n + rank), "labels": one[1]} for n in range(4)]
        return train(make(*sgd(Noted(4, 3), F.mse_loss)), data=data)

    assert_same_script(script)
