"""`fit` and `evaluate` on data of which each rank loads only its share, and what `fit` keeps and logs."""

import csv
import json

import pytest
import torch
import torch.nn.functional as F
from loops import adam, weights
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from meshpass import auto
from meshpass.distributed import simulate
from meshpass.plugin import Cluster

ROWS = [
    torch.randint(1, 9, (2 + number * 7 % 5,), generator=torch.Generator().manual_seed(number)) for number in range(11)
]


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 9))


def loss(scores, labels):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten())


def padded(rows):
    return pad_sequence(rows, True), pad_sequence([row.flip(0) for row in rows], True, -100)


def engine_of(function=loss, **options):
    model = tagger()
    return auto.Engine(model, function, adam(model), **options)


def trained_on(groups, function=loss):
    model = tagger()
    optimizer = adam(model)
    for group in groups:
        ids, labels = padded([ROWS[number] for number in group])
        optimizer.zero_grad()
        function(model(ids), labels).backward()
        optimizer.step()
    return weights(model)


def loader_for(engine, shuffle):
    sampler = DistributedSampler(ROWS, engine.data_size, engine.data_rank, shuffle)
    return DataLoader(ROWS, 2, sampler=sampler, collate_fn=padded)


def test_a_distributed_sampler_shuffles_each_epoch():
    def script():
        engine = engine_of()
        engine.fit(loader_for(engine, True), epochs=2, log_freq=None)
        return engine.state_dict()

    orders = [torch.randperm(11, generator=torch.Generator().manual_seed(epoch)).tolist() for epoch in range(2)]
    groups = [(order + order[:1])[start : start + 4] for order in orders for start in (0, 4, 8)]
    torch.testing.assert_close(simulate(script, 2)[1], trained_on(groups))


def test_a_sampler_for_other_ranks_is_refused():
    with pytest.raises(auto.BatchError, match=r"rank=engine\.data_rank"):
        engine_of().fit(DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS, 2, 0), collate_fn=padded))


def mixing(scores, labels):
    first = scores[:, 0]
    return loss(scores, labels) + (first @ first.T).logsumexp(1).mean()


@pytest.mark.filterwarnings("ignore:.*gathers")
@pytest.mark.parametrize(("function", "largest"), [(loss, 2), (mixing, 4)])
def test_a_rank_pads_only_its_share_if_the_shares_add_up(function, largest):
    def script():
        engine, sizes = engine_of(function), []
        engine.fit(
            ROWS, 4, shuffle=False, collate_fn=lambda rows: sizes.append(len(rows)) or padded(rows), log_freq=None
        )
        return engine.state_dict(), max(sizes)

    expected = trained_on([range(4), range(4, 8), range(8, 11)], function)
    torch.testing.assert_close(simulate(script, 2)[0], (expected, largest))


class Stream(IterableDataset):
    def __init__(self, engine):
        self.own, self.place, self.read = ROWS[engine.data_rank :: engine.data_size], 0, 0

    def __iter__(self):
        while self.place < len(self.own):
            self.place, self.read = self.place + 1, self.read + 1
            yield self.own[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def test_a_stream_that_is_split_by_rank_resumes_from_its_state(tmp_path):
    def script(steps):
        engine = engine_of()
        stream = Stream(engine)
        engine.fit(
            stream, 2, max_steps=steps, local=True, collate_fn=padded, save_dir=tmp_path, resume=True, log_freq=None
        )
        return engine.state_dict(), stream.read

    simulate(script, 2, (3,))
    torch.testing.assert_close(simulate(script, 2, (5,))[1], (trained_on([(n, n + 1) for n in range(0, 10, 2)]), 2))


def test_a_pass_ends_with_the_shortest_stream():
    def script():
        engine = engine_of()
        history = engine.fit(Stream(engine), 2, local=True, collate_fn=padded, valid_data=Stream(engine), log_freq=None)
        assert history["val_loss"] == pytest.approx([engine.evaluate([padded(ROWS)])["loss"]])
        return len(history["loss"])

    with pytest.warns(auto.MeshpassWarning, match="Rank 1 has run out"):
        assert simulate(script, 2) == [5, 5]


def two_means(scores, labels):
    counted = labels >= 0
    size = (scores.square().sum(2) * counted).sum() / counted.sum().clamp(min=1)
    return loss(scores, labels) + 0.3 * size - scores[:, 0].mean() / 2


def summed(scores, labels):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten(), reduction="sum")


@pytest.mark.parametrize(
    ("function", "data", "strategy"),
    [
        (loss, "sampler", None),
        (loss, "stream", None),
        (two_means, "all", {"accumulate_steps": 2}),
        (summed, "all", None),
    ],
)
def test_evaluate_gives_the_loss_of_the_whole_data_set(function, data, strategy):
    def script():
        engine = engine_of(function, strategy=strategy)
        if data == "sampler":
            return engine.evaluate(loader_for(engine, False))["loss"]
        rows, size = (Stream(engine), 2) if data == "stream" else (ROWS, 4)
        return engine.evaluate(rows, size, collate_fn=padded, local=data == "stream" or None)["loss"]

    ids, labels = padded(ROWS)
    assert simulate(script, 2) == pytest.approx([function(tagger()(ids), labels).item()] * 2, rel=1e-6)


def test_a_batch_without_labels_does_not_count():
    ids, labels = padded(ROWS)
    found = engine_of().evaluate([(ids, torch.full_like(labels, -100)), (ids, labels)])["loss"]
    assert found == pytest.approx(loss(tagger()(ids), labels).item(), rel=1e-6)


def test_the_best_checkpoint_has_only_the_trainable_weights(tmp_path):
    model = tagger()
    model[0].requires_grad_(False)
    engine = auto.Engine(model, loss, adam(model))
    ids, labels = padded(ROWS)
    opposite = [(ids, labels.where(labels < 0, 0))]
    options = {"valid_data": opposite, "valid_freq": 1, "save_best": tmp_path, "trainable_only": True, "log_freq": None}
    history = engine.fit([(ids, labels)], max_steps=4, **options)
    assert len(history["loss"]) == 4 and history["val_loss"] == sorted(history["val_loss"])
    assert engine.load(tmp_path).extra == {"step": 1, "loss": history["val_loss"][0]}
    assert list(json.loads((tmp_path / "manifest.json").read_text())["contents"]["model"]) == ["1.weight", "1.bias"]


def test_rates_and_memory_are_logged_to_a_csv_file(tmp_path):
    def script():
        engine = engine_of()
        engine.fit([padded(ROWS)], max_steps=2, log_freq=2, valid_data=[padded(ROWS)], callbacks=[auto.CSVLogger(file)])

    file = tmp_path / "logs" / "run.csv"
    simulate(script, 2)
    rows = {
        row["name"]: float(row["value"]) for row in csv.DictReader(file.read_text().splitlines()) if row["step"] == "2"
    }
    assert rows["train/tokens_per_second"] == pytest.approx(6 * rows["train/samples_per_second"])
    flops = rows["train/mfu"] * 2 * Cluster.load("host", "cpu").float32_flops / rows["train/tokens_per_second"]
    assert flops == pytest.approx(3 * 2 * 6 * 9) and rows["train/peak_memory"] > 2**26 and "valid/loss" in rows


def test_weights_and_biases_offline(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    history = engine_of().fit([padded(ROWS)], max_steps=2, callbacks=[auto.WandB(mode="offline", dir=tmp_path)])
    wandb.teardown()
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"train/mfu" in record.read_bytes() and repr(history["loss"][1]).encode() in record.read_bytes()
