"""Optimizers, and what the user's model holds."""

import pytest
import torch
import torch.nn.functional as F
from small_jobs import batch, batches, mlp, regression
from torch import optim

from meshpass import auto
from meshpass.testing import assert_equals_reference, simulate, this_rank

SPLIT = {"mesh": {"mp": 4}, "annotate": {"0.weight": ["mp", None], "2.weight": [None, "mp"]}}
ELEMENTWISE = "SGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD"


def with_optimizer(kind, **options):
    def make():
        model = mlp().double()
        groups = [{"params": model[0].parameters(), "lr": 0.03}, {"params": model[2].parameters()}]
        return model, F.mse_loss, kind(groups, lr=0.01, **options)

    return make


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ELEMENTWISE.split()),
        ("AdamW", {"fused": True}),
        ("Adam", {"foreach": True, "amsgrad": True}),
    ],
)
def test_elementwise_optimizers_update_pieces_by_group(name, options):
    plan = assert_equals_reference(with_optimizer(getattr(optim, name), **options), batches(), SPLIT, ranks=4)
    assert plan.program(0).find("all_gather") == []


class Normalised(optim.SGD):
    """A subclass of an element-wise optimizer that is not one."""

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad /= parameter.grad.norm()
        super().step()


@pytest.mark.parametrize("kind", [optim.Adafactor, Normalised])
def test_other_optimizers_get_whole_tensors(kind):
    assert_equals_reference(with_optimizer(kind), batches(), SPLIT, ranks=4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: optim.LBFGS(model.parameters()), "LBFGS needs a closure"),
        (lambda model: optim.SGD(mlp().parameters(), 0.1), r"shape \[6, 4\] that the model and the loss lack"),
    ],
)
def test_optimizers_that_cannot_work_are_refused(make, message):
    model = mlp()
    with pytest.raises(auto.StrategyError, match=message):
        auto.Engine(model, F.mse_loss, make(model))


def test_schedulers_earlier_state_new_groups_and_freezing_are_followed():
    def train(distributed):
        torch.manual_seed(0)
        model = mlp().double()
        optimizer = optim.SGD(model[0].parameters(), lr=0.1, momentum=0.9)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def plain_step(one):
            model.zero_grad()
            F.mse_loss(model(one[0]), one[1]).backward()
            optimizer.step()

        plain_step(batch())
        engine = auto.Engine(model, F.mse_loss, optimizer, strategy=SPLIT) if distributed else None
        for step, one in enumerate(batches(6, 6, 6, 6)):
            if step == 1:
                optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.2})
            if step == 3:
                model[0].weight.requires_grad_(False)
            (engine.step if engine else plain_step)(one)
            scheduler.step()
        return dict((engine or model).state_dict())

    torch.testing.assert_close(simulate(train, 4, [True]), [train(False)] * 4, rtol=1e-9, atol=1e-9)


def test_a_split_model_raises_outside_gathered_and_keeps_what_is_written_inside():
    def run():
        model, loss, optimizer = regression()
        weight, (x, y) = model[0].weight, batch()
        engine = auto.Engine(model, loss, optimizer, strategy=SPLIT)
        engine.step((x, y))
        for use in (lambda: model(x), lambda: weight.sum(), model.state_dict, lambda: weight.data):
            with pytest.raises(auto.MeshpassError, match=r"0.weight is spread.*\n.*engine.gathered\(\)"):
                use()
        assert weight.shape == (6, 4)
        with engine.gathered():
            torch.testing.assert_close(dict(model.state_dict()), engine.state_dict(), rtol=0, atol=0)
            if this_rank() == 0:
                with torch.no_grad():
                    weight.mul_(2)
            with pytest.raises(auto.MeshpassError, match="Leave that block"):
                engine.step((x, y))
            expected = loss(model(x), y).item()
        return expected, engine.step((x, y)).item()

    results = simulate(run, 4)
    assert [found for _, found in results] == pytest.approx([results[0][0]] * 4, abs=1e-12)


def test_a_whole_model_is_always_current_and_edits_reach_every_rank():
    def run():
        model, loss, optimizer = regression()
        engine, (x, y) = auto.Engine(model, loss, optimizer), batch()
        engine.step((x, y))
        if this_rank() == 1:
            model[0].weight.data = torch.zeros(6, 4).double()
        expected = loss(model(x), y).item()
        return expected, engine.step((x, y)).item()

    results = simulate(run, 2)
    assert [found for _, found in results] == pytest.approx([results[1][0]] * 2, abs=1e-12)


def test_state_dict_options():
    def run():
        model, loss, optimizer = regression()
        model[2].requires_grad_(False)
        engine = auto.Engine(model, loss, optimizer, strategy=SPLIT)
        engine.step(batch())
        return list(engine.state_dict(rank0_only=True, trainable_only=True))

    assert simulate(run, 4) == [["0.weight", "0.bias"], [], [], []]


def test_two_engines_share_a_process_and_a_returned_loss_stays_put():
    def run():
        engines = [auto.Engine(*regression(), strategy=strategy) for strategy in ({}, SPLIT)]
        engines[1].model.load_state_dict(engines[0].state_dict())
        return torch.stack([engine.step(one) for one in batches() for engine in engines])

    for losses in auto.launch(run, 4):
        torch.testing.assert_close(losses[::2], losses[1::2])
        assert len(losses[::2].unique()) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.append(torch.nn.Linear(3, 3)), "modules or tensors changed.* 3.weight was added"),
        (lambda model: model.float(), "0.weight was replaced, reshaped or cast"),
        (lambda model: setattr(model[0], "bias", torch.nn.Parameter(torch.zeros(6).double())), "0.bias was replaced"),
    ],
)
def test_a_model_that_is_rebuilt_under_the_engine_is_refused(change, message):
    engine = auto.Engine(*regression())
    engine.step(batch())
    change(engine.model)
    with pytest.raises(auto.MeshpassError, match=message):
        engine.step(batch())


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("text", "not a batch"),
        ((batch()[0].numpy(), batch()[1]), "torch.from_numpy"),
        ({"input": batch()[0]}, "under 'labels'"),
        (batch(0), "no samples"),
    ],
    ids=["text", "numpy", "no labels", "empty"],
)
def test_bad_batches_are_refused_and_training_goes_on(bad, message):
    engine = auto.Engine(*regression())
    with pytest.raises(auto.BatchError, match=message):
        engine.step(bad)
    assert engine.step(batch()).isfinite()
