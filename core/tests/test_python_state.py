"""Python state that a step reads, and state that it writes."""

import argparse
import dataclasses
import functools
import itertools
import math
import os
import time
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scripts import assert_same_script, train
from small_jobs import Custom, batch, batches, job, mlp, sgd
from torch import nn

from meshpass import auto
from meshpass.testing import simulate, this_rank


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Schedule:
    def __init__(self):
        self._step = 0

    @property
    def gain(self):
        return 1 + self._step


class Aliased:
    def __init__(self):
        self.width = 1.0

    def __getattr__(self, name):
        if name != "gain":
            raise AttributeError(name)
        return object.__getattribute__(self, "width")


def module_with(source):
    names = {"__name__": "settings"}
    exec(source, names)
    return names


def reader(holder, read, change):
    return lambda: (lambda: read(held), lambda: change(held)) if (held := holder()) is not None else None


def environment():
    os.environ["MESHPASS_TEST_GAIN"] = "1"
    return os.environ


READERS = {
    "namespace": reader(lambda: argparse.Namespace(beta=1.0), lambda a: a.beta, lambda a: setattr(a, "beta", 3.0)),
    "vars": reader(lambda: SimpleNamespace(k=1.0), lambda a: sum(vars(a).values()), lambda a: vars(a).update(k=3.0)),
    "getattr": reader(lambda: SimpleNamespace(g7=1.0), lambda a: getattr(a, f"g{7}"), lambda a: vars(a).update(g7=2.0)),
    "absent": reader(SimpleNamespace, lambda a: getattr(a, "late", 1.0), lambda a: setattr(a, "late", 2.0)),
    "list": reader(lambda: [1.0, 2.0], lambda w: w[0], lambda w: w.reverse()),
    "growing list": reader(lambda: [1.0], sum, lambda w: w.append(2.0)),
    "nested dict": reader(lambda: {"a": {"b": 1.0}}, lambda d: d["a"]["b"], lambda d: d["a"].update(b=2.0)),
    "deep": reader(lambda: [[[[[{"x": 1}]]]]], lambda d: d[0][0][0][0][0]["x"], lambda d: d[0][0][0][0][0].update(x=2)),
    "long": reader(lambda: [1.0] * 1000, lambda w: w[-1], lambda w: w.__setitem__(-1, 2.0)),
    "partial": reader(lambda: functools.partial(lambda k: k, k=1.0), lambda p: p(), lambda p: p.keywords.update(k=2.0)),
    "default": reader(lambda: lambda k=1.0: k, lambda f: f(), lambda f: setattr(f, "__defaults__", (2.0,))),
    "global": reader(lambda: module_with("K = 1.0\ndef f(): return K"), lambda m: m["f"](), lambda m: m.update(K=2.0)),
    "class": reader(lambda: type("C", (), {"k": 1.0})(), lambda c: c.k, lambda c: setattr(type(c), "k", 2.0)),
    "instance over class": reader(lambda: type("C", (), {"k": 1.0})(), lambda c: c.k, lambda c: setattr(c, "k", 2.0)),
    "slots": reader(Slotted, lambda s: s.gain, lambda s: setattr(s, "gain", 2.0)),
    "asdict": reader(Slotted, lambda s: sum(dataclasses.asdict(s).values()), lambda s: setattr(s, "gain", 2.0)),
    "numpy": reader(lambda: [np.float32(1)], lambda w: w[0], lambda w: w.__setitem__(0, np.float32(2))),
    "array": reader(lambda: np.ones(2), lambda w: float(w[1]), lambda w: w.fill(2)),
    "set": reader(lambda: {"a"}, lambda s: 1 + ("b" in s), lambda s: (s.clear(), s.add("b"))),
    "dtype": reader(lambda: [torch.float32], lambda d: d[0].itemsize, lambda d: d.__setitem__(0, torch.float16)),
    "schedule": reader(Schedule, lambda s: s.gain, lambda s: setattr(s, "_step", 1)),
    "alias": reader(Aliased, lambda s: s.gain, lambda s: setattr(s, "width", 2.0)),
    "tuple": reader(
        lambda: [namedtuple("P", "k")(1.0)], lambda w: w[0].k, lambda w: w.__setitem__(0, w[0]._replace(k=2.0))
    ),
    "tensor": reader(lambda: [torch.ones(())], lambda w: w[0], lambda w: w.__setitem__(0, torch.tensor(2.0))),
    "environment": reader(
        environment, lambda _: float(os.getenv("MESHPASS_TEST_GAIN")), lambda e: e.update(MESHPASS_TEST_GAIN="2")
    ),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("in_loss", [True, False], ids=["loss", "forward"])
def test_a_step_follows_what_it_reads_wherever_that_lives(name, in_loss):
    def script(make_engine):
        read, change = READERS[name]()
        if in_loss:
            engine = make_engine(*sgd(mlp(), lambda out, y: F.mse_loss(out, y) * read()))
        else:
            engine = make_engine(*job(lambda m, x, y: F.mse_loss(m.b(x) * read(), y))())
        return train(engine, lambda step: step == 2 and change(), batches(6, 6, 6, 6))

    assert_same_script(script, ranks=1 if name == "environment" or in_loss else 2)


class Gain:
    def __init__(self):
        self.gain = 1.0

    def __call__(self, module, args, output):
        return output * self.gain


def hooked(model):
    model.hook = Gain()
    model.a.register_forward_hook(model.hook)
    model.factor = factor = [1.0]
    model.b.register_forward_pre_hook(lambda _, args: args[0] * factor[0])


CHANGES = {
    "function": lambda m: setattr(m, "act", torch.relu),
    "forward": lambda m: setattr(m.a, "forward", lambda x: x * m.a.bias),
    "module": lambda m: setattr(m, "between", nn.Sequential(nn.GELU(), nn.Softsign())),
    "hook's field": lambda m: setattr(m.hook, "gain", 2.0),
    "hook's closure": lambda m: m.factor.__setitem__(0, 2.0),
    "new hook": lambda m: m.between.register_forward_hook(lambda _, args, output: -output),
    "class": lambda m: setattr(m.between, "__class__", nn.Tanh),
    "new buffer": lambda m: m.register_buffer("shift", torch.ones(4).double()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_step_follows_code_that_is_swapped(name):
    def forward(m, x, y):
        return F.mse_loss(m.b(m.between(m.act(m.a(x))) + getattr(m, "shift", 0)), y)

    def script(make_engine):
        model, loss, optimizer = job(forward, act=lambda: torch.tanh, between=nn.Identity)()
        hooked(model)
        return train(make_engine(model, loss, optimizer), lambda step: step == 2 and CHANGES[name](model))

    assert_same_script(script, {"mesh": {"mp": 2}, "annotate": {"b.weight": ["mp", None]}})


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


ANNEALED = {
    "product": lambda h, t: h * t + (1 - t) * h.tanh(),
    "temperature": lambda h, t: (h / (1 + t)).softmax(-1) ** (2 - t),
    "cosine": lambda h, t: h * 0.5 * (1 + math.cos(math.pi * t)) * np.exp(-t),
    "warm-up": lambda h, t: h * min(1.0, float(t) / 0.3),
    "clamp": lambda h, t: h.clamp(-t - 0.1, 1.0).masked_fill(h > t, t) + torch.where(h > 0, t, h),
    "tensor": lambda h, t: torch.lerp(h, h.sin(), t) + torch.tensor(t, dtype=h.dtype) + torch.add(h, h, alpha=t),
    "smoothing": lambda h, t: h * F.cross_entropy(h, h.argmax(1), label_smoothing=t, reduction="none")[:, None],
    "function": lambda h, t: Reverse.apply(h, t),
}


def annealing(use, seen):
    def script(make_engine):
        model, loss, optimizer = job(lambda m, x, y: F.mse_loss(m.b(use(m.a(x), m.t)), y), t=lambda: 0.0)()
        engine = make_engine(model, loss, optimizer)
        result = train(engine, lambda step: setattr(model, "t", (step + 1) / 8), batches(*[6] * 7))
        seen.extend([len(engine._stepper.plans)] if isinstance(engine, auto.Engine) else [])
        return result

    return script


@pytest.mark.parametrize("name", ANNEALED)
def test_annealing_compiles_twice(name):
    programs = []
    assert_same_script(annealing(ANNEALED[name], programs), {"accumulate_steps": 1 if name == "function" else 2})
    assert programs == [2, 2]


def test_annealing_on_real_ranks():
    assert_same_script(annealing(ANNEALED["cosine"], []), real=True)


@pytest.mark.parametrize(
    ("use", "programs"),
    [(lambda h, t: h * t if t < 0.6 else h.sin() * t, 3), (lambda h, t: F.leaky_relu(h, t), 7)],
    ids=["branch", "no tensor form"],
)
def test_a_number_that_python_needs_selects_programs(use, programs):
    seen = []
    assert_same_script(annealing(use, seen), ranks=1)
    assert seen == [programs]


def test_an_annealed_dropout_drops_its_share():
    model = Custom(lambda m, x: (m.drop(x * m.one) == 0).double().mean() + m.one, one=nn.Parameter(torch.ones(())))
    model.drop = nn.Dropout()
    engine = auto.Engine(model, None, torch.optim.SGD(model.parameters(), 0))
    for model.drop.p in (0.1, 0.3, 0.6, 0.8):
        assert engine.step(torch.ones(100, 100)).item() - 1 == pytest.approx(model.drop.p, abs=0.02)
    assert len(engine._stepper.plans) == 2


def test_what_is_not_read_or_is_equal_compiles_nothing():
    args, table, history = argparse.Namespace(beta=1.0, epoch=0), {"used": 1.0, "other": 0}, []
    model, _, optimizer = sgd(mlp())
    engine = auto.Engine(model, lambda out, y: F.mse_loss(out, y) * args.beta * table["used"], optimizer)
    for step in range(4):
        args.epoch = model.note = table["other"] = step
        args.beta, model.history = float("1"), history
        history.append(step)
        engine.step(batch())
    assert engine._stepper.capturer.exports == 1


def test_ranks_that_disagree_on_a_changing_number_are_stopped():
    def run():
        engine = auto.Engine(*job(lambda m, x, y: m.a(x).sum() * m.gain, gain=lambda: 1.0)())
        for engine.model.gain in (1.0, 2.0, 3.0):
            engine.step(batch())
        engine.model.gain = 4.0 + this_rank()
        with pytest.raises(auto.RankError, match="rank 0 has model.gain = 4.0 and rank 1 has model.gain = 5.0"):
            engine.step(batch())

    simulate(run, 2)


@pytest.mark.parametrize(
    ("read", "named"),
    [(lambda m: next(m.counter), "model.counter"), (lambda m: time.time() * 0, "the clock time.time")],
)
def test_what_cannot_be_guarded_is_named_once(read, named):
    engine = auto.Engine(*job(lambda m, x, y: m.a(x).sum() * read(m), counter=itertools.count)())
    with pytest.warns(auto.MeshpassWarning, match=f"reads {named}, which cannot be compared") as caught:
        train(engine, data=batches(6, 5, 6))
    assert len(caught) == 1


def test_code_that_asks_which_weights_are_frozen_gets_the_models_answer():
    model, _, optimizer = sgd(mlp())

    def loss(out, y):
        return F.mse_loss(out, y) + sum(p.square().sum() for p in model.parameters() if p.requires_grad)

    engine, (x, y) = auto.Engine(model, loss, optimizer), batch()
    for frozen in (False, True):
        model[0].requires_grad_(not frozen)
        assert engine.evaluate(iter([(x, y)]))["loss"] == pytest.approx(loss(model(x), y).item(), abs=1e-12)


def counts(m, x, y):
    m.n += 1
    return F.mse_loss(m.b(x) * (1 + 1 / m.n), y) * (2 if m.n % 4 == 0 else 1)


def recurs(m, x, y):
    hidden = m.a(x if m.h is None else x + m.h).tanh()
    m.h = hidden.detach()
    return F.mse_loss(m.b(hidden), y)


def recurs_in_a_tuple(m, x, y):
    state = tuple(part.detach() for part in m.memory["state"]) if m.memory else None
    m.memory["state"] = m.cell(x, state)
    return F.mse_loss(m.b(m.memory["state"][0]), y)


def differs_at_first(m, x, y):
    if m.h is None:
        m.h, x = "ready", 2 * x
    return F.mse_loss(m.b(x), y)


def sets_up(m, x, y):
    if m.h is None:
        m.h = features = []
        m.a.register_forward_hook(lambda _, args, output: features.append(output))
        m.pool = nn.Softmax(1)
        m.register_buffer("seen", torch.zeros((), dtype=x.dtype))
    m.h.clear()
    m.seen += x.sum()
    return F.mse_loss(m.b(m.pool(m.a(x))), y) + sum(feature.square().mean() for feature in m.h)


def caches(m, x, y):
    if m.h is None or m.n < x.shape[1]:
        m.n, m.h = x.shape[1], torch.arange(x.shape[1]) > 1
    return F.mse_loss(m.b(x * m.h), y)


def logs(m, x, y):
    m.h = (m.a(x) ** 2).mean()
    m.log.append(m.h.detach())
    return F.mse_loss(m.b(x), y) + m.h


def stateful(forward):
    return job(forward, n=lambda: 0, h=lambda: None, memory=dict, log=list, cell=lambda: nn.LSTMCell(4, 4))()


@pytest.mark.parametrize(
    ("forward", "micro_batches"),
    # A cell has no rule, so its micro-batches would be averaged.
    [*itertools.product([counts, recurs, differs_at_first, sets_up, caches, logs], [1, 2]), (recurs_in_a_tuple, 1)],
)
def test_what_forward_assigns_is_carried_to_the_next_step(forward, micro_batches):
    def script(make_engine):
        engine = make_engine(*stateful(forward))
        if isinstance(engine, auto.Engine):
            engine.plan(batch())  # It is no step.
        losses, weights = train(engine, data=batches(*[6] * 7))
        model = engine.model
        assert not isinstance(engine, auto.Engine) or len(engine._stepper.plans) <= 2 + (forward is counts)
        return losses, weights, model.n, model.log, model.h.detach() if torch.is_tensor(model.h) else 0

    assert_same_script(script, {"accumulate_steps": micro_batches})


def test_carried_state_can_be_reset_and_can_change_its_size():
    def script(make_engine):
        engine = make_engine(*stateful(recurs))
        return train(
            engine, lambda step: step in (2, 4) and setattr(engine.model, "h", None), batches(6, 6, 4, 4, 6, 6)
        )

    assert_same_script(script, real=True)


def test_under_averaged_micro_batches_a_cache_is_kept_and_carried_state_is_refused():
    def mixing(forward):
        return stateful(lambda m, x, y: forward(m, x, y).sqrt())

    engine = auto.Engine(*mixing(caches), strategy={"accumulate_steps": 2})
    with pytest.warns(auto.MeshpassWarning, match="averaged"):
        train(engine)
    assert engine.model.h.tolist() == [False, False, True, True]
    with pytest.warns(auto.MeshpassWarning), pytest.raises(auto.MeshpassError, match="model.h is assigned in forward"):
        train(auto.Engine(*mixing(recurs), strategy={"accumulate_steps": 2}))


def test_an_activation_that_forward_only_stores_is_not_gathered_and_says_so():
    def stores(m, x, y):
        m.last = hidden = m.a(x)
        return F.mse_loss(m.b(hidden), y)

    engine = auto.Engine(*job(stores)())
    train(engine)
    assert engine._stepper.capturer.exports == 1 and engine.model.last.shape == (6, 4)
    with pytest.raises(auto.MeshpassError, match=r"model.last is assigned in forward.*\n.*auto.fetch"):
        engine.model.last.sum()


def test_a_capture_that_fails_leaves_nothing_behind():
    def fails(m, x, y):
        return sets_up(m, x, y) / 0 if x.sum() > 0 else 0

    def late(m, x, y):
        sets_up(m, x, y)
        return fails(m, x, y)

    engine = auto.Engine(*stateful(late))
    with pytest.raises(auto.CaptureError, match="The loss is int"):
        engine.step(batch())
    model = engine.model
    assert (model.h, dict(model.a._forward_hooks), hasattr(model, "pool"), hasattr(model, "seen")) == (None, {}, 0, 0)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4).double()),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: nn.BatchNorm1d(4, momentum=None),
    ],
    ids=["spectral_norm", "parametrized", "weight_norm", "cumulative batch norm"],
)
def test_torchs_own_stateful_layers(layer):
    make = job(lambda m, x, y: F.mse_loss(m.b(m.layer(m.a(x))), y), layer=layer)
    assert_same_script(lambda make_engine: train(make_engine(*make())))


def test_unread_entries_of_a_batch_are_ignored_and_a_changing_number_is_an_input():
    def script(make_engine):
        engine = make_engine(*job(lambda m, x, y, gain, **_: F.mse_loss(m.b(x) * gain, y))())
        data = [
            {"x": x, "y": y, "gain": 1 + step / 4, "text": [f"{step} {i}" for i in range(6)], "ids": [step] * 6}
            for step, (x, y) in enumerate(batches(*[6] * 5))
        ]
        result = train(engine, data=data)
        assert not isinstance(engine, auto.Engine) or len(engine._stepper.plans) == 2
        return result

    assert_same_script(script)


def test_text_that_the_model_reads_selects_a_program():
    def script(make_engine):
        engine = make_engine(*job(lambda m, x, y, words, mode: getattr(m.b(x), mode)().sum() * len("".join(words)))())
        rows = zip(batches(6, 6, 6), ("a", "bb", "ccc"), ("sin", "cos", "sin"), strict=True)
        return train(engine, data=[(x, y, [word], mode) for (x, y), word, mode in rows])

    assert_same_script(script)
