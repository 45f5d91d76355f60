"""Evaluation and prediction."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from small_jobs import Custom, batch, regression, sgd
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from meshpass import auto
from meshpass.testing import simulate

X = batch(11)[0]
LABELS = batch(11)[1].argmax(1)
STRATEGIES = [{}, {"accumulate_steps": 3}, {"mesh": {"mp": 2}, "annotate": {"a.weight": ["mp", None]}}]


def classifier():
    def forward(model, x):
        hidden = auto.fetch(model.drop(model.norm(model.a(x))), "hidden")
        auto.fetch(hidden.mean(), "level")
        return model.b(hidden)

    torch.manual_seed(0)
    members = {"a": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4), "drop": nn.Dropout(), "b": nn.Linear(4, 3)}
    return sgd(Custom(forward, **members), F.cross_entropy)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_each_sample_counts_once_and_predictions_come_in_order(strategy):
    model = classifier()[0].eval()
    scores, hidden = model(X).detach(), model.norm(model.a(X)).detach()

    def run():
        engine, data = auto.Engine(*classifier(), strategy=strategy), TensorDataset(X, LABELS)
        found = engine.evaluate(data, 5), engine.predict(data, 5, has_labels=True)
        assert engine.model.training and engine.model.drop.training
        return found

    expected = {"loss": F.cross_entropy(scores, LABELS).item(), "hidden": hidden, "level": hidden.mean().item()}
    torch.testing.assert_close(simulate(run, 2), [(expected, scores)] * 2, rtol=1e-9, atol=1e-9)


def test_torchmetrics_on_real_ranks_count_each_sample_once():
    def run():
        metrics = {
            "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3),
            "confusion": torchmetrics.ConfusionMatrix("multiclass", num_classes=3),
        }
        return auto.Engine(*classifier(), metrics=metrics).evaluate(DataLoader(TensorDataset(X, LABELS), 4))

    right = classifier()[0].eval()(X).argmax(1) == LABELS
    for report in auto.launch(run, 2):
        assert report["accuracy"] == pytest.approx(right.double().mean().item())
        assert (report["confusion"].sum(), report["confusion"].trace()) == (11, right.sum())


def test_evaluation_sees_the_trained_weights_and_does_not_disturb_training():
    def run(evaluates):
        engine, losses = auto.Engine(*classifier(), strategy=STRATEGIES[2]), []
        for _ in range(3):
            losses.append(engine.step((X, LABELS)).item())
            if evaluates:
                loss = engine.evaluate(TensorDataset(X, LABELS), 11)["loss"]
                with engine.gathered() as model:
                    assert loss == pytest.approx(F.cross_entropy(model.eval()(X), LABELS).item(), abs=1e-12)
                    model.train()
        return losses

    assert simulate(run, 2, [True]) == simulate(run, 2, [False])


def test_outputs_keep_their_structure_and_padded_ones_come_as_a_list():
    model = Custom(
        lambda m, ids: {"each": m.embed(ids), "pooled": (m.embed(ids).sum(1), None)}, embed=nn.Embedding(9, 2)
    )
    rows = [torch.arange(length) for length in (2, 3, 5, 4, 1)]

    def pad(samples):
        return {"ids": nn.utils.rnn.pad_sequence(samples, batch_first=True), "labels": torch.zeros(len(samples))}

    output = auto.Engine(model).predict(rows, 2, collate_fn=pad)
    assert [len(row) for row in output["each"]] == [3, 3, 5, 5, 1]
    torch.testing.assert_close(output["pooled"][0][2], model.embed(rows[2]).sum(0))
    assert output["pooled"][1] is None


def test_labels_are_recognised_by_the_models_signature_or_asked_about():
    engine = auto.Engine(*regression())
    assert torch.equal(engine.predict(TensorDataset(*batch()), 4), engine.predict(TensorDataset(batch()[0]), 4))
    with pytest.raises(auto.BatchError, match="has_labels=True or False"):
        auto.Engine(*classifier()).predict(TensorDataset(X, LABELS), 4)


def test_outputs_without_a_row_a_sample_are_never_averaged():
    model = nn.Sequential(nn.Linear(4, 2), nn.Flatten(0)).double()
    torch.testing.assert_close(torch.cat(auto.Engine(model).predict(TensorDataset(X[:8]), 4)), model(X[:8]).detach())


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: nn.functional.cross_entropy(z[y >= 0], y[y >= 0]),
        lambda z, y: nn.functional.mse_loss(z[y >= 0], torch.ones_like(z)[y >= 0]) + z[y > 0].mean() / 2,
        lambda z, y: nn.functional.cross_entropy(z, y).nan_to_num(),
    ],
)
def test_a_mean_over_picked_rows_is_that_of_the_whole_data_set(loss):
    torch.manual_seed(0)
    model, x = nn.Linear(8, 4).double(), torch.randn(12, 8).double()
    y = torch.tensor([1, 2, 0, 3, -100, -100, -100, -100, -100, 2, -100, -100])
    data = torch.utils.data.TensorDataset(x, y)
    found = simulate(lambda: auto.Engine(copy.deepcopy(model), loss).evaluate(data, 4)["loss"], 2)
    assert found == pytest.approx([loss(model(x), y).item()] * 2, rel=1e-9)
