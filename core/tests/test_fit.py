"""The training loop and its data."""

import random

import pytest
import torch
import torch.nn.functional as F
from small_jobs import Custom, batch, regression, sgd
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

from meshpass import auto
from meshpass.engine import stepper
from meshpass.testing import simulate

DATA = TensorDataset(*batch(9))


def scheduled(**options):
    torch.manual_seed(0)
    model, loss, optimizer = regression()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)
    return auto.Engine(model, loss, optimizer, lr_scheduler=scheduler, **options)


def plain_losses(epochs):
    engine, losses = scheduled(), []
    for x, y in [*DataLoader(DATA, 4)] * epochs:
        engine.optimizer.zero_grad()
        losses.append(F.mse_loss(engine.model(x), y))
        losses[-1].backward()
        engine.optimizer.step()
        engine.lr_scheduler.step()
    return [loss.item() for loss in losses]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


@pytest.mark.parametrize(
    "options",
    [
        {"data": DATA, "batch_size": 4, "shuffle": False},
        {
            "data": DATA,
            "batch_size": 4,
            "shuffle": False,
            "collate_fn": lambda rows: [torch.stack(c) for c in zip(*rows, strict=True)],
        },
        {"data": DataLoader(DATA, 4)},
        {"data": Stream(), "batch_size": 4},
        {"data": DataLoader(Stream(), 4)},
        {"data": DATA, "batch_size": 4, "shuffle": False, "epochs": 3, "steps_per_epoch": 2},
    ],
    ids=["map", "collate", "loader", "iterable", "iterable loader", "steps_per_epoch"],
)
def test_every_kind_of_data_trains_as_a_plain_loop_short_last_batch_included(options):
    histories = simulate(lambda: scheduled().fit(**{"epochs": 2, "log_freq": None, **options}), 2)
    assert [history["loss"] for history in histories] == [pytest.approx(plain_losses(2), abs=1e-12)] * 2


class Augmented(Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.read.append(index)
        return DATA[index][0] + torch.rand(4) + random.random(), DATA[index][1]


def fit_augmented(workers=0):
    data = Augmented()
    return scheduled().fit(data, 4, 2, num_workers=workers, log_freq=None)["loss"], data.read


def test_a_rank_loads_only_its_samples_and_shuffling_and_augmentation_ignore_the_mesh():
    (alone, order), ((first, ours), (_, theirs)) = fit_augmented(), simulate(fit_augmented, 2)
    assert first == pytest.approx(alone, abs=1e-12)
    assert (ours, theirs) == tuple([index for i, index in enumerate(order) if i % 4 // 2 == rank] for rank in (0, 1))
    assert sorted(order[:8]) == sorted(order[8:]) == list(range(8)) != order[:8] != order[8:]


def test_workers_on_real_ranks_load_the_same_batches():
    assert auto.launch(fit_augmented, 2, [1])[0] == (pytest.approx(fit_augmented()[0], abs=1e-12), [])


@pytest.mark.parametrize(
    "data", [Augmented, Stream, lambda: DataLoader(DATA, 2, True, generator=torch.Generator().manual_seed(1))]
)
def test_resuming_in_the_middle_of_an_epoch_is_bit_exact(tmp_path, data):
    class Crash(auto.Callback):
        def on_step(self, state):
            if state.step == 8:
                raise KeyError

    def run(**options):
        torch.manual_seed(options.pop("seed", 0))
        model, loss, optimizer = sgd(nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3)), F.mse_loss)
        engine = auto.Engine(
            model, loss, optimizer, lr_scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        )
        size = None if isinstance(source := data(), DataLoader) else 2
        return engine.fit(source, size, 3, log_freq=None, **options)["loss"], engine.state_dict()

    losses, weights = simulate(run, 2)[0]
    saving = {"save_dir": tmp_path, "save_freq": 7, "resume": True}
    with pytest.raises(KeyError):
        simulate(lambda: run(callbacks=[Crash()], **saving), 2)
    torch.testing.assert_close(simulate(lambda: run(seed=5, **saving), 2)[1], (losses[7:], weights), rtol=0, atol=0)
    assert simulate(lambda: run(**saving), 2)[0][0] == []


def test_resuming_with_other_data_is_refused(tmp_path):
    scheduled().fit(DATA, 4, save_dir=tmp_path, log_freq=None)
    with pytest.raises(auto.CheckpointError, match=r"\[9, 4\] samples and batch size, not \[9, 3\]"):
        scheduled().fit(DATA, 3, 2, resume=tmp_path)


def test_validation_early_stopping_tensorboard_and_plain_progress_lines(tmp_path, capsys):
    def run():
        callbacks = [auto.EarlyStopping(patience=2, min_delta=10), auto.TensorBoard(tmp_path)]
        return scheduled().fit(DATA, 4, 50, valid_data=DATA, log_freq=2, callbacks=callbacks)

    history = simulate(run, 2)[0]
    assert (len(history["loss"]), len(history["val_loss"])) == (9, 3)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("valid/loss")] == [
        (3 * i + 3, pytest.approx(loss)) for i, loss in enumerate(history["val_loss"])
    ]
    assert events.Scalars("train/loss")[0].value == pytest.approx(history["loss"][1])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(set(lines)) == 9 and "\x1b" not in "".join(lines)
    assert lines[0].startswith(f"step 2/150  epoch 1  loss {history['loss'][1]:.4f}")
    assert "samples/s" in lines[0] and lines[0].endswith("left")


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    scheduled().fit(DATA, 3)
    shown = capsys.readouterr().out
    assert "━" in shown and "3/3" in shown and "samples/s" in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"data": DataLoader(DATA, 2, sampler=DistributedSampler(DATA, 2, 0))},
            "DistributedSampler is for rank 0 of 2",
        ),
        ({"data": DataLoader(DATA, 2), "batch_size": 2}, "Set them on the DataLoader"),
        ({"data": DATA}, "batch_size is None"),
        ({"data": batch()[0], "batch_size": 2}, "TensorDataset"),
        ({"data": Stream(), "batch_size": 2, "shuffle": True}, "cannot be shuffled"),
        ({"data": iter(DATA), "batch_size": 9, "epochs": 2}, "Pass 2 over the data has no samples"),
        ({"data": DATA, "batch_size": 2, "epochs": 0}, "epochs is 0"),
        ({"data": DATA, "batch_size": 2, "resume": True}, "need save_dir"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(auto.MeshpassError, match=message):
        scheduled().fit(**options)


def branching_on_length():
    def forward(model, ids):
        hidden = model.embed(ids)[:, 1:] / ids.shape[1]
        return (hidden.tanh() if ids.shape[1] > 8 else hidden.sin()).sum() * torch.arange(ids.shape[1]).sum()

    torch.manual_seed(0)
    return sgd(Custom(forward, embed=nn.Embedding(9, 2)))


def test_new_lengths_reuse_the_capture_for_as_long_as_the_model_takes_the_same_path():
    model = branching_on_length()[0]
    engine, exports = auto.Engine(model, None, torch.optim.SGD(model.parameters(), 0)), []
    for rows, length in [(3, 4), (3, 5), (4, 7), (2, 8), (3, 9), (5, 12), (3, 6), (1, 6)]:
        ids = torch.randint(9, (rows, length))
        assert engine.step(ids).item() == pytest.approx(model(ids).item(), abs=1e-12)
        exports.append(engine._stepper.capturer.exports)
    assert exports == [1, 2, 2, 2, 3, 3, 3, 4]


def test_the_cache_is_bounded_and_constant_recompiling_gets_one_warning(monkeypatch):
    monkeypatch.setattr(stepper, "CACHED_PLANS", 4)
    model = Custom(lambda m, ids: sum(m.embed(column).sum() for column in ids.T), embed=nn.Embedding(9, 2))
    engine = auto.Engine(*sgd(model))
    with pytest.warns(auto.MeshpassWarning, match="as a loop over it does. Pad batches to a few lengths") as caught:
        [engine.step(torch.zeros(2, length, dtype=torch.int64)) for length in range(2, 19)]
    assert (len(caught), len(engine._stepper.plans)) == (1, 4)


def test_each_call_shuffles_anew():
    engine, data = scheduled(), Augmented()
    for _ in range(2):
        engine.fit(data, 8, log_freq=None)
    assert data.read[:8] != data.read[8:]


def test_a_text_column_is_a_constant_on_any_number_of_ranks():
    def run():
        torch.manual_seed(0)
        model = Custom(lambda m, x, text: m.a(x).mean() * len(text), a=nn.Linear(4, 1))
        return auto.Engine(*sgd(model)).fit([{"x": DATA[i][0], "text": str(i)} for i in range(4)], 4, log_freq=None)

    torch.testing.assert_close(simulate(run, 2), [run()] * 2)
