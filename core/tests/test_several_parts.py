"""An objective, several optimizers, and Engines that share modules."""

import pytest
import torch
import torch.nn.functional as F
from loops import adam, mlp, samples, weights
from torch import nn

from meshpass import auto
from meshpass.distributed import simulate

STAGE_3 = {"sharding": {"stage": 3}}


def plain_step(loss, *optimizers):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.detach()


def two_views(model, batch):
    first, second = model(batch["x"]), model(batch["x"].flip(1))
    distance = (first - second).square().mean()
    return {"loss": F.cross_entropy(first, batch["y"]) + distance, "distance": distance, "views": 2}


@pytest.mark.parametrize("strategy", [None, STAGE_3 | {"accumulate_steps": 2}])
def test_an_objective_calls_the_model_twice(strategy):
    batches = [dict(zip("xy", samples(0, step, rows=6), strict=True)) for step in range(2)]

    def compiled():
        model = mlp()
        engine = auto.Engine(model, optimizer=adam(model), objective=two_views, strategy=strategy)
        for batch in batches:
            engine.step(batch)
        return engine.logs["distance"], engine.logs["views"].item(), engine.state_dict()

    model = mlp()
    optimizer = adam(model)
    for batch in batches:
        plain_step((found := two_views(model, batch))["loss"], optimizer)
    torch.testing.assert_close(simulate(compiled, 2)[1], (found["distance"], 2.0, weights(model)))


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda model, x: {"size": model(x).sum()}, "under 'loss'"),
        (lambda model, x: model(x), "not one floating-point number"),
        (lambda model, x: {"loss": model(x).sum(), "note": "text"}, "'note' is a str"),
    ],
)
def test_a_faulty_objective_is_named(objective, message):
    model = mlp()
    with pytest.raises(auto.CaptureError, match=message):
        auto.Engine(model, optimizer=adam(model), objective=objective).step(torch.ones(2, 8))


def matrix_job(kind):
    torch.manual_seed(1)
    model = mlp(nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    optimizers = [kind(matrices, lr=0.02), torch.optim.AdamW(rest, 0.01, eps=1e-3)]
    return model, optimizers, [torch.optim.lr_scheduler.StepLR(one, 1, 0.7) for one in optimizers]


@pytest.mark.parametrize(
    ("kind", "stage"), [(torch.optim.Adafactor, 1), (torch.optim.Adafactor, 3), (torch.optim.Muon, 3)]
)
def test_each_matrix_has_one_owner(kind, stage, tmp_path):
    # Muon rounds to bfloat16, which would magnify any other order of adding. So only one rank has samples.
    batches = [samples(0, step, rows=1 if kind is torch.optim.Muon else 6) for step in range(3)]

    def compiled(strategy, steps):
        model, optimizers, schedules = matrix_job(kind)
        engine = auto.Engine(model, F.cross_entropy, optimizers, lr_scheduler=schedules, strategy=strategy)
        if steps.start:
            engine.load(tmp_path)
        for batch in batches[steps]:
            engine.step(batch)
        engine.save(tmp_path)
        return engine.state_dict(), {n for n, p in model.named_parameters() if optimizers[0].state.get(p)}

    owned = [names for _, names in simulate(compiled, 2, ({"sharding": {"stage": stage}}, slice(0, 2)))]
    assert list(map(len, owned)) == [2, 2] and owned[0].isdisjoint(owned[1])
    model, optimizers, schedules = matrix_job(kind)
    for x, y in batches:
        plain_step(F.cross_entropy(model(x), y), *optimizers)
        for schedule in schedules:
            schedule.step()
    torch.testing.assert_close(simulate(compiled, 3, ({"sharding": {"stage": 2}}, slice(2, 3)))[2][0], weights(model))


def gan():
    torch.manual_seed(0)
    judge = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))
    return nn.ModuleDict({"maker": mlp(), "judge": judge})


def judging(model, batch):
    return (
        F.softplus(model["judge"](model["maker"](batch[0]).detach())).mean()
        + F.softplus(-model["judge"](batch[1])).mean()
    )


def making(model, batch):
    return F.softplus(-model["judge"](model["maker"](batch[0]))).mean()


GAN_BATCHES = [(samples(0, step, rows=6)[0], samples(1, step, rows=6, width=4)[0]) for step in range(3)]


def two_engines(first, second, late):
    model = gan()
    judge = auto.Engine(model, optimizer=adam(model["judge"]), objective=judging, strategy=first)
    for step, batch in enumerate(GAN_BATCHES):
        if step == 0 and late:
            judge.step(batch)
        if step == 0:
            maker = auto.Engine(nn.ModuleDict(model), optimizer=adam(model["maker"]), objective=making, strategy=second)
        if step or not late:
            judge.step(batch)
        maker.step(batch)
        if step == 1:
            with judge.gathered(), torch.no_grad():
                model["maker"][0].bias.mul_(0.5)
    return judge.state_dict(), maker.state_dict()


@pytest.mark.parametrize(
    ("first", "second", "late"),
    [(None, None, False), (STAGE_3, STAGE_3, False), (STAGE_3, {"sharding": {"stage": 1}}, True)],
)
def test_the_two_steps_of_a_gan(first, second, late):
    model = gan()
    optimizers = adam(model["judge"]), adam(model["maker"])
    for step, batch in enumerate(GAN_BATCHES):
        for objective, optimizer in zip((judging, making), optimizers, strict=True):
            plain_step(objective(model, batch), optimizer)
        if step == 1:
            model["maker"][0].bias.data.mul_(0.5)
    torch.testing.assert_close(simulate(two_engines, 2, (first, second, late))[1], (weights(model),) * 2)


def test_a_gan_keeps_its_masters_under_amp():
    half = {"amp": {"level": "o2", "dtype": "bfloat16"}}
    sharded, whole = (simulate(two_engines, 2, (one, one, False))[0] for one in (half | STAGE_3, half))
    torch.testing.assert_close(sharded[0], sharded[1], rtol=0, atol=0)
    torch.testing.assert_close(sharded, whole)
    assert all((weight != weight.bfloat16()).any() for name, weight in sharded[0].items() if "weight" in name)


def test_generating_between_steps_compiles_nothing():
    def script():
        model = mlp()
        engine = auto.Engine(model, F.cross_entropy, adam(model), strategy=STAGE_3)
        for step in range(3):
            x = samples(0, step)[0]
            with engine.gathered(), torch.no_grad():
                chosen = model.eval()(x).argmin(1)
            model.train()
            engine.step((x, chosen))
        return len(engine.parts.stepper.plans)

    assert simulate(script, 2) == [1, 1]


def test_a_job_that_an_engine_already_holds_can_be_verified():
    model = mlp()
    optimizer = adam(model)
    auto.Engine(model, F.cross_entropy, optimizer).step(samples(0, 0))
    assert auto.verify(model, F.cross_entropy, optimizer, samples(0, 1), {"mesh": {"dp": 2}}).ok
