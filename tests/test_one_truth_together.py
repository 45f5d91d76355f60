"""The ways to a weight and to the optimizer, under the plugins that keep shards and copies."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from meshpass import auto
from meshpass.testing import launch, simulate

STRATEGIES = {
    **{f"stage {stage}": {"sharding": {"stage": stage}} for stage in (1, 2, 3)},
    "pipeline": {"mesh": {"pp": 2}, "pipeline": {}, "accumulate_steps": 2},
}
DATA = [tuple(torch.randn(2, 6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(s))) for s in range(4)]


def make(dtype=torch.float64):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)).to(dtype)
    return model, F.mse_loss, torch.optim.Adam(model.parameters(), 0.05, eps=0.1)


def with_hooks(strategy):
    model, loss, optimizer = make()
    optimizer.register_step_pre_hook(lambda o, *_: nn.utils.clip_grad_norm_(o.param_groups[0]["params"], 0.2) and None)
    optimizer.register_step_post_hook(lambda *_: model[0].weight.data.div_(model[0].weight.data.norm()))
    engine = strategy and auto.Engine(model, loss, optimizer, strategy=strategy)
    for x, y in DATA:
        if engine:
            engine.step((x, y))
        else:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
    return dict((engine or model).state_dict())


@pytest.mark.parametrize("name", STRATEGIES)
def test_hooks_clip_and_project_as_in_one_process(name):
    torch.testing.assert_close(launch(with_hooks, 2, [STRATEGIES[name]]), [with_hooks(None)] * 2, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("stage", [1, 3])
def test_the_optimizers_shards_refuse_every_use_but_the_engines(stage):
    def run():
        model, loss, optimizer = make()
        auto.Engine(model, loss, optimizer, strategy={"sharding": {"stage": stage}}).step(DATA[0])
        uses = [optimizer.state_dict, lambda: optimizer.param_groups[0]["params"][0].data.zero_()]
        uses.append(lambda: (loss(model(DATA[0][0]), DATA[0][1]).backward(), optimizer.step()))
        for use in uses:
            with pytest.raises(auto.MeshpassError, match=r"engine.gathered\("):
                use()
        optimizer.zero_grad()
        assert model[0].weight.grad is None

    simulate(run, 2)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("route", ["inside gathered", "outside", "an early view"])
def test_a_write_through_data_reaches_the_low_precision_copy(ranks, route):
    def run():
        model, loss, optimizer = make(torch.float32)
        views = [parameter.data for parameter in model.parameters()]
        engine = auto.Engine(model, loss, optimizer, strategy={"amp": {"level": "o2"}})
        engine.step(batch := tuple(tensor.float() for tensor in DATA[0]))
        with engine.gathered() if route != "outside" else torch.no_grad():
            for tensor in views if route == "an early view" else (p.data for p in model.parameters()):
                tensor.zero_()
        return engine.step(batch), batch[1].square().mean()

    for found, expected in simulate(run, ranks):
        torch.testing.assert_close(found, expected)


def test_a_copy_of_a_trained_model_serves_as_a_teacher():
    def run():
        model, _, optimizer = make()
        teachers = [copy.deepcopy(model)]
        engine = auto.Engine(model, lambda out, x: F.mse_loss(out, 2 * teachers[0](x).detach()), optimizer)
        for x, _ in DATA:
            expected = F.mse_loss(model(x), 2 * teachers[0](x))
            torch.testing.assert_close(engine.step((x, x)), expected.detach())
            teachers[0] = copy.deepcopy(model)
        assert {type(parameter) for parameter in teachers[0].parameters()} == {nn.Parameter}
        return len(engine._stepper.plans)

    assert simulate(run, 2) == [2, 2]


def test_loaded_optimizer_state_is_found_under_the_models_parameters():
    def run():
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        engine = auto.Engine(model, torch.nn.MSELoss(), optimizer, strategy={"sharding": {"stage": 1}})
        engine.step(batch := (torch.ones(2, 4), torch.zeros(2, 4)))
        with engine.gathered(optimizer=True):
            kept = copy.deepcopy(optimizer.state_dict())
        optimizer.load_state_dict(kept)
        del optimizer.state[model.weight]
        engine.step(batch)
        return [optimizer.state[parameter]["step"].item() for parameter in model.parameters()]

    assert simulate(run, 2) == [[1, 2]] * 2
