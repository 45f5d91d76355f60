"""Evaluation, prediction and other batch shapes go through the same stages."""

import pytest
import torch
import torch.nn.functional as F
from pipeline_models import (
    MAIN_SCHEDULES,
    WIDTH,
    Chain,
    Tied,
    alone,
    batches,
    held,
    job,
    strategy,
    token_batches,
    token_loss,
)
from torch import nn

from meshpass import auto
from meshpass.plugin import PostPass, Role, hookimpl
from meshpass.testing import assert_equals_reference, simulate


class Spy(PostPass):
    """A plugin that keeps the programs that are compiled for rank 0."""

    name, after = "spy", ("pipeline.schedule",)

    def __init__(self):
        self.programs = []

    def apply(self, program, context):
        if program.rank == 0:
            self.programs.append(program)

    @hookimpl
    def meshpass_post_passes(self):
        return [self]

    def cuts(self):
        return {frozenset(n for n, s in one.states.items() if s.kind == "parameter") for one in self.programs}


@pytest.fixture(autouse=True)
def spy():
    with alone(spy=(made := Spy())):
        yield made


def train_evaluate_predict(make, data, settings, ranks):
    def run():
        torch.manual_seed(0)
        engine = auto.Engine(*make(), strategy=settings)
        engine.step(data[0])
        samples = torch.utils.data.TensorDataset(*data[1])
        found = engine.evaluate(samples, 4)["loss"], engine.predict(samples, 4), engine.state_dict()
        engine.step(data[2])
        return found

    for evaluated, predicted, weights in simulate(run, ranks):
        model, loss, _ = make()
        model.load_state_dict(weights)
        expected = model.eval()(data[1][0]).detach()
        torch.testing.assert_close(predicted, expected, rtol=1e-9, atol=1e-9)
        assert evaluated == pytest.approx(loss(expected, data[1][1]).item(), abs=1e-9)


@pytest.mark.parametrize("mode", MAIN_SCHEDULES)
def test_evaluation_and_prediction_run_forward_only_on_the_same_stages(spy, mode):
    train_evaluate_predict(job(Tied, token_loss), token_batches(5), strategy(2, 2, schedule_mode=mode), 2)
    assert len(spy.cuts()) == 1
    forward_only = [one for one in spy.programs if not one.find("update")]
    assert len(forward_only) >= 4
    for program in forward_only:
        assert all(op.role is Role.FORWARD for op in program.ops)
        assert not any(one.name.startswith(("backward", "weights")) for one in program.jobs)
        assert any(op.job.startswith("send.forward") for op in program.ops)


@pytest.mark.filterwarnings("ignore::meshpass.errors.MeshpassWarning")
@pytest.mark.parametrize("points", [None, ["2"]])
def test_layers_that_differ_in_evaluation(spy, points):
    def build():
        first, second = (nn.Linear(WIDTH, WIDTH) for _ in "ab")
        return nn.Sequential(first, nn.BatchNorm1d(WIDTH), nn.Dropout(0.2), second, nn.BatchNorm1d(WIDTH))

    train_evaluate_predict(job(build), batches(8), strategy(2, 2, {"dp": 2}, split_points=points), 4)
    assert len(spy.cuts()) == 1


class TwoLengths(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Chain(4), Chain(4)

    def forward(self, source, target):
        return F.mse_loss(self.decoder(target + self.encoder(source).mean(1, keepdim=True)), target)


def test_the_first_cut_holds_for_shapes_that_would_balance_elsewhere(spy):
    long, short = (torch.randn(4, length, WIDTH, dtype=torch.float64) for length in (2000, 2))
    data, make = [(long, short), (short, long), (long[:1], long[:1])], job(TwoLengths, None)
    assert_equals_reference(make, data, strategy(2, 2), ranks=2)
    assert len(spy.cuts()) == 1
    first, second = (auto.Engine(*make(), strategy=strategy(2, 2)).plan(batch) for batch in data[:2])
    assert held(first, 0) < held(second, 0)
