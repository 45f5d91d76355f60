"""When an update runs during backward, and when it must not."""

import threading

import pytest
import torch
import torch.nn.functional as F
from offload_jobs import BATCHES, assert_same, engine_for, make, offloaded, plain, train
from random_jobs.offloaded import AtOnce, AtTheEnd
from torch import nn

from meshpass import auto
from meshpass_offload import homes


@pytest.fixture
def started(monkeypatch):
    """The early updates so far. Each runs at once, so one that is too early changes the result."""
    monkeypatch.setattr(homes.CpuHome, "run_first", lambda _, update: update())
    updates = []

    class Noting(AtOnce):
        def start(self, update):
            updates.append(update)
            update()

    monkeypatch.setattr(homes, "Worker", Noting)
    return updates


def test_an_update_runs_on_another_thread_while_backward_goes_on(tmp_path):
    model, optimizer, _ = make()
    last, before, seen = model[-1].weight, model[-1].weight.detach().clone(), []
    worker_waits, backward_went_on, updated = threading.Event(), threading.Event(), threading.Event()
    engine = auto.Engine(model, F.mse_loss, optimizer, strategy=offloaded(tmp_path))
    home = engine.parts.store.optimizer.home
    start = home.start

    def held_back(update):
        def first():
            seen.append(backward_went_on.wait(20))
            update()
            updated.set()

        if not worker_waits.is_set():
            worker_waits.set()
            return start(first)
        backward_went_on.set()
        seen.append(updated.wait(20) and not torch.equal(last, before) and not optimizer.state.get(model[0].weight))
        return start(update)

    home.start = held_back
    engine.step(BATCHES[0])
    assert len(seen) >= 3 and all(seen)
    source = engine.plan(BATCHES[0]).source()
    assert source.index("rt.update_early(") < source.rindex("# backward")


class ReadsLate(nn.Module):
    """`b` gets its gradient first, from the last layer, and backward then reads it through views without one."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(6, 8), nn.Linear(8, 4), nn.Linear(8, 8)

    def forward(self, x):
        seen = F.dropout(self.b.weight.detach(), 0.5, training=False).t()
        return self.b(self.c(torch.tanh(self.a(x)) @ seen @ seen.t()))


@pytest.mark.parametrize("worker", [AtOnce, AtTheEnd])
def test_a_weight_waits_for_its_last_reader(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(homes, "Worker", worker)

    def job():
        torch.manual_seed(0)
        model = ReadsLate().double()
        optimizer = torch.optim.SGD(model.parameters(), 0.3, 0.9)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)

    engine = engine_for({"offload": {"optimizer": tmp_path, "part_size": 1}}, job=job())
    assert_same(train(engine), plain(job=job()))
    order = [op["names"] for op in engine.plan(BATCHES[0]).program(0).find("update") if op.job == "backward"]
    assert order.index(("c.weight",)) < order.index(("b.weight",))


@pytest.mark.parametrize(
    ("strategy", "reason"),
    [
        ({"max_grad_norm": 1.0}, "because clipping needs the norm"),
        ({"amp": {"dtype": "float16"}}, "because loss scaling skips"),
        ({"cuda_graphs": True}, "because cuda_graphs replays"),
        ({"offload": {"overlap": False, "part_size": 1}}, "because offload.overlap is off"),
        ({"mesh": {"dp": 2}, "overlap": False}, "no whole part of the gradients is ready earlier"),
    ],
)
def test_the_plan_says_why_it_waits(strategy, reason, tmp_path):
    plan = engine_for(offloaded(tmp_path) | strategy, dtype=torch.float32).plan([t.float() for t in BATCHES[0]])
    assert reason in str(plan) and "update_early" not in plan.source()


def test_a_hook_sees_one_whole_step_from_when_it_is_added(started, tmp_path):
    def halve(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad.mul_(0.5 if optimizer.param_groups[0]["lr"] < 0.045 else 1)

    reference = make()
    reference[1].register_step_pre_hook(halve)
    engine = engine_for(offloaded(tmp_path))
    train(engine, BATCHES[:1])
    count = len(started)
    assert count and "hooks" not in str(engine.plan(BATCHES[0]))
    engine.optimizer.register_step_pre_hook(halve)
    assert_same(train(engine, BATCHES[1:])[:2], plain(job=reference)[:2])
    assert len(started) == count and "because the optimizer has hooks" in str(engine.plan(BATCHES[0]))


def test_an_unknown_optimizer_is_stepped_once(started, tmp_path):
    engine = engine_for(offloaded(tmp_path), "counting")
    engine.step(BATCHES[0])
    assert engine.optimizer.param_groups[0]["calls"] == 1 and not started
    assert "because Counting has a step of its own" in str(engine.plan(BATCHES[0]))


class Branching(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        return y * 2 if (y.sum() * x[0, 0]) > 0 else y


def test_a_step_that_a_branch_drops_has_updated_nothing(started, tmp_path):
    def job():
        model, optimizer, scheduler = make()
        return Branching(*model), optimizer, scheduler

    engine = engine_for(offloaded(tmp_path), job=job())
    assert_same(train(engine), plain(job=job()))
    assert len(list(engine.parts.stepper.plans)) == 2 and not started
    assert "because a branch on data" in str(engine.parts.stepper.last_plan)


def test_a_step_that_the_ranks_drop_has_updated_nothing(started, tmp_path):
    engine = engine_for(offloaded(tmp_path))
    before, count = train(engine, BATCHES[:1])[:2], len(started)
    parsed, local, running = engine.parts.stepper.ready(BATCHES[1], "train", False)
    running.runtime.agreement = lambda: False
    running.run(parsed, local, engine.parts.store)
    running.runtime.agreement = None
    assert_same(train(engine, [])[:2], before, 0)
    assert len(started) == count > 0
    assert_same(train(engine, BATCHES[1:])[:2], plain()[:2])


def test_a_failure_on_the_thread_is_raised_by_the_step(tmp_path):
    engine = engine_for(offloaded(tmp_path), "sgd")
    engine.step(BATCHES[0])
    engine.optimizer.state[engine.model[-1].weight]["momentum_buffer"] = "lost"
    with pytest.raises((TypeError, AttributeError, RuntimeError)):
        engine.step(BATCHES[1])


@pytest.mark.parametrize(("cluster", "place", "leaves"), [("h100", "host", 1), ("h100", "/nvme", 1), (None, "host", 0)])
def test_the_estimate_leaves_out_what_is_offloaded(cluster, place, leaves):
    def estimate(offload):
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8)))
        strategy = {"amp": {"level": "o2"}, "offload": offload}
        engine = auto.Engine(model, F.mse_loss, torch.optim.AdamW(model.parameters()), strategy=strategy)
        return engine.plan((torch.randn(2, 64), torch.randn(2, 64)), cluster).estimate

    with_it, without = estimate({"optimizer": place, "part_size": 1}), estimate(False)
    state = 8 * 64 * 64 * 12
    assert without.classes[0].lasting_bytes - with_it.classes[0].lasting_bytes == state * leaves
    assert without.peak_bytes - with_it.peak_bytes > 0.8 * state * leaves
    assert ("384 KiB of a rank's optimizer state" in " ".join(with_it.notes)) == bool(leaves)
