"""Steady steps exchange nothing between the hosts, and still notice every disagreement before they write."""

import os
import signal
import time
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

from meshpass import auto
from meshpass.distributed import current_world, faults, host_exchange
from meshpass.distributed.streak import Streak
from meshpass.distributed.watch import VOTE, Operation, Watch
from meshpass.testing import simulate

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(16, 64, 4, generator=GENERATOR).double(), torch.randn(16, 64, 3, generator=GENERATOR).double()


def plain(normed=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6) if normed else nn.Tanh(), nn.Linear(6, 3)).double()
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def make(normed=True, **strategy):
    model, optimizer = plain(normed)
    return auto.Engine(model, F.mse_loss, optimizer, strategy=strategy)


def reference(batches, normed=True, before=lambda model, step: None):
    model, optimizer = plain(normed)
    for step, (x, y) in enumerate(batches):
        before(model, step)
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    return dict(model.state_dict())


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)


def exchanges():
    return current_world().started["objects"]


@pytest.mark.parametrize(("ranks", "local"), [(8, False), (8, True), pytest.param(64, False, marks=pytest.mark.sweep)])
def test_a_steady_step_has_no_host_exchange(ranks, local):
    def run():
        engine, counts = make(), []
        rows = slice(engine.data_rank * 8, engine.data_rank * 8 + 8) if local else slice(None)
        for x, y in zip(X[:6], Y[:6], strict=True):
            engine.step((x[rows], y[rows]), local=local)
            counts.append(exchanges())
        assert counts[1:] == counts[1:2] * 5
        return engine.state_dict()

    close(simulate(run, ranks)[-1], reference(zip(X[:6], Y[:6], strict=True)))


def other_samples(engine, x, y):
    return x + 1, y


def other_shape(engine, x, y):
    return x[:10], y[:10]


def other_rate(engine, x, y):
    engine.optimizer.param_groups[0]["lr"] = 0.5
    return x, y


def other_mode(engine, x, y):
    engine.model.eval()
    return x, y


def other_call(engine, x, y):
    engine.resolve()


FAULTS = {
    other_samples: "different samples",
    other_shape: "different batches",
    other_rate: "learning rates",
    other_mode: "different programs",
    other_call: "calls under way",
}


def disagreeing():
    engine, seen = make(), []
    for fault, message in FAULTS.items():
        while not engine.parts.store.shards.world.streak.is_on:
            seen.append(len(seen) % len(X))
            engine.step((X[seen[-1]], Y[seen[-1]]))
        with pytest.raises(auto.MeshpassError, match=message):
            engine.step(fault(engine, X[4], Y[4]) if current_world().rank == 1 else (X[4], Y[4]))
        engine.optimizer.param_groups[0]["lr"] = 0.1
        engine.model.train()
    return engine.state_dict(), seen


@pytest.mark.parametrize("start", [simulate, auto.launch])
def test_a_disagreement_is_raised_in_its_own_step_and_leaves_no_trace(start):
    for state, seen in start(disagreeing, 3):
        close(state, reference(zip(X[seen], Y[seen], strict=True)))


def test_an_edit_on_one_rank_in_a_streak_reaches_all():
    def edit(model, step):
        if step in (4, 9):
            with torch.no_grad():
                model[0].weight.mul_(0.5)
                model[1].running_mean.zero_()

    def run():
        engine = make()
        for step, batch in enumerate(zip(X[:12], Y[:12], strict=True)):
            if current_world().rank == 1:
                edit(engine.model, step)
            engine.step(batch)
        return engine.state_dict()

    for state in simulate(run, 3):
        close(state, reference(zip(X[:12], Y[:12], strict=True), before=edit))


class Rows(IterableDataset):
    def __init__(self, rank, count):
        self.rows, self.count, self.next = slice(rank * 32, rank * 32 + 32), count, 0

    def __iter__(self):
        while self.next < self.count:
            self.next += 1
            yield X[self.next - 1, self.rows], Y[self.next - 1, self.rows]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class At(auto.Callback):
    def __init__(self, step, action):
        self.step, self.action, self.counts = step, action, []

    def on_step(self, state):
        self.counts.append(getattr(current_world(), "started", {}).get("objects"))
        if (state.step, state.rank) == (self.step, 1):
            self.action(state)


@pytest.mark.parametrize("local", [False, True])
def test_fit_exchanges_nothing_between_steps_and_one_rank_can_still_stop_it(local):
    def run():
        engine, callback = make(), At(7, lambda state: setattr(state, "stop", True))
        data = Rows(engine.data_rank, 16) if local else TensorDataset(X.flatten(0, 1), Y.flatten(0, 1))
        options = {"local": True} if local else {"batch_size": 64, "shuffle": False}
        assert len(engine.fit(data, callbacks=[callback], log_freq=None, **options)["loss"]) == 7
        assert len(set(callback.counts[1:])) == 1
        return engine.state_dict()

    for state in simulate(run, 2):
        close(state, reference(zip(X[:7], Y[:7], strict=True)))


def test_a_pass_ends_where_one_rank_runs_out_in_a_streak():
    def run():
        engine = make()
        engine.fit(Rows(engine.data_rank, 6 + engine.data_rank), local=True, log_freq=None)
        return engine.state_dict()

    with pytest.warns(auto.MeshpassWarning, match="Rank 0 has run out of data"):
        close(simulate(run, 2)[1], reference(zip(X[:6], Y[:6], strict=True)))


def test_sigterm_on_one_rank_in_a_streak_saves_the_streams_where_training_stood(tmp_path):
    def run():
        engine, options = make(), {"local": True, "log_freq": None, "save_dir": tmp_path, "resume": True}
        terminate = At(5, lambda state: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(SystemExit):
            engine.fit(Rows(engine.data_rank, 9), callbacks=[terminate], **options)
        engine = make()
        assert len(engine.fit(Rows(engine.data_rank, 9), **options)["loss"]) == 4
        return engine.state_dict()

    close(auto.launch(run, 2)[0], reference(zip(X[:9], Y[:9], strict=True)))


def test_a_streak_that_never_pays_is_tried_less_and_less():
    votes = []
    streak, owner = Streak(lambda numbers: votes.append(numbers) or (lambda: numbers)), Rows(0, 0)
    for _ in range(1000):
        streak.note_calm(owner.state_dict)
        streak.leave()
    assert len(votes) == 9


@pytest.mark.parametrize("ranks", [8, 64, 1024])
def test_a_host_talks_to_few_others(ranks):
    peers = []

    def start(tensors, peer, tag):
        peers.append(peer)
        return SimpleNamespace(wait=lambda: None)

    host_exchange.gather_numbers(SimpleNamespace(rank=lambda: 5, size=lambda: ranks, send=start, recv=start), [1])
    assert len(peers) == 2 * (ranks.bit_length() - 1)


def test_hosts_gather_in_rank_order_on_a_count_that_is_no_power_of_two():
    def run():
        world = current_world()
        return world.gather_objects("x" * 1000 * world.rank), world.gather_numbers([world.rank, -1])

    assert auto.launch(run, 5) == [(["x" * 1000 * rank for rank in range(5)], [[rank, -1] for rank in range(5)])] * 5


@pytest.mark.sweep
def test_a_stall_names_the_missing_rank_and_the_collective(tmp_path):
    def run():
        engine = make(timeout=6)
        for batch in zip(X[:4], Y[:4], strict=True):
            engine.step(batch)
        if current_world().rank == 1:
            while not (tmp_path / "0").exists() or not (tmp_path / "2").exists():
                time.sleep(0.1)
            return None
        with pytest.raises(auto.RankError) as raised:
            engine.step((X[4], Y[4]))
        (tmp_path / str(os.environ["RANK"])).touch()
        return str(raised.value)

    for message in filter(None, auto.launch(run, 3)):
        assert message.startswith("Rank 1 died, or stalled")
        assert "waiting for it in all_" in message
        assert "with ranks 0, 1, 2" in message


class CountingStore:
    def __init__(self):
        self.store, self.calls = torch.distributed.HashStore(), 0

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self.store, name)


@pytest.mark.parametrize("ranks", [8, 64, 1024])
def test_explaining_a_stall_costs_the_store_a_few_calls_a_rank(ranks):
    notes, gather = CountingStore(), str(Operation("all_gather", tuple(range(ranks)), 4096))
    for rank in set(range(ranks)) - {5}:
        faults.note_waiting(notes, rank, str(Operation("recv", (5,), 64)) if rank == 6 else gather)
    messages = {str(faults.stall_error(notes, rank, ranks, 0.4, gather)).split("\n  Rank")[0] for rank in range(5)}
    (message,) = messages
    assert message.startswith("Rank 5 died, or stalled")
    assert "In recv of 64 bytes with rank 5: rank 6." in message
    assert notes.calls < 3 * ranks + 60


def test_a_stalled_device_is_explained_by_the_watch(capsys):
    notes, events = (
        torch.distributed.HashStore(),
        [SimpleNamespace(query=lambda: False), SimpleNamespace(query=lambda: True)],
    )
    watch = Watch(notes, 0, 2, 0.4, events.pop)
    watch.follow_on_device(Operation(VOTE, (0, 1)))
    watch.follow_on_device(Operation("reduce_scatter", (0, 1), 512))
    deadline = time.monotonic() + 60
    while watch.verdict is None and time.monotonic() < deadline:
        time.sleep(0.02)
    watch.close()
    assert "Rank 1 died, or stalled" in str(watch.verdict)
    assert "in reduce_scatter of 512 bytes with ranks 0, 1" in capsys.readouterr().err
