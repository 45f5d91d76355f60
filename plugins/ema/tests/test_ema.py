import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from meshpass import auto
from meshpass.cli import build_app
from meshpass.testing import simulate

GENERATOR = torch.Generator().manual_seed(0)
BATCHES = [(torch.randn(4, 5, generator=GENERATOR), torch.randn(4, 1, generator=GENERATOR)) for _ in range(4)]
EMA = {"ema": {"decay": 0.75}}


def job():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))
    return model, torch.optim.SGD(model.parameters(), 0.1, 0.9)


def plain():
    model, optimizer = job()
    average = copy.deepcopy(model)
    for x, y in BATCHES:
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
            kept.data.mul_(0.75).add_(weight.data, alpha=0.25)
    return model, average


def trained(strategy, steps, folder):
    model, optimizer = job()
    engine = auto.Engine(model, F.mse_loss, optimizer, strategy=EMA | strategy)
    if steps.start:
        engine.load(folder)
    for batch in BATCHES[steps]:
        engine.step(batch)
        with engine.using("ema"):
            average, loss = engine.state_dict(), engine.evaluate(BATCHES[:1])["loss"]
    engine.save(folder)
    held = sum(tensor.numel() for name, tensor in engine.parts.store.tensors.items() if name.startswith("ema:"))
    return engine.state_dict(), average, loss, held


@pytest.mark.parametrize("strategy", [{}, {"sharding": {"stage": 3}}])
def test_the_average_is_sharded_resumed_and_exported(strategy, tmp_path):
    simulate(trained, 3, ({}, slice(0, 2), tmp_path / "run"))
    ranks = simulate(trained, 2, (strategy, slice(2, 4), tmp_path / "run"))
    model, average = plain()
    loss = F.mse_loss(average(BATCHES[0][0]), BATCHES[0][1]).item()
    torch.testing.assert_close(ranks[1][:2], (model.state_dict(), average.state_dict()))
    assert ranks[1][2] == pytest.approx(loss, rel=1e-5) and ranks[0][3] + ranks[1][3] == 50 and ranks[0][3] < 30
    build_app()(
        ["export", str(tmp_path / "run"), str(tmp_path / "ema.safetensors"), "--weights", "ema"], standalone_mode=False
    )
    torch.testing.assert_close(load_file(tmp_path / "ema.safetensors"), dict(average.state_dict()))


def test_in_a_loop_of_the_users_own():
    def script():
        model, optimizer = auto.parallelize(*job(), EMA | {"sharding": {"stage": 1}})
        engine = auto.engine_of(model)
        for x, y in BATCHES:
            F.mse_loss(model(x.chunk(2)[engine.data_rank]), y.chunk(2)[engine.data_rank]).backward()
            optimizer.step()
            optimizer.zero_grad()
        with engine.using("ema"), torch.no_grad():
            return model(BATCHES[0][0])

    torch.testing.assert_close(simulate(script, 2)[1], plain()[1](BATCHES[0][0]))


def test_validation_can_use_the_average():
    model, optimizer = job()
    engine = auto.Engine(model, F.mse_loss, optimizer, strategy={"ema": {"decay": 0.75, "evaluate": True}})
    (loss,) = engine.fit(BATCHES, valid_data=BATCHES[:1], log_freq=None)["val_loss"]
    assert loss == pytest.approx(F.mse_loss(plain()[1](BATCHES[0][0]), BATCHES[0][1]).item(), rel=1e-5)


@pytest.mark.parametrize("call", [lambda engine, _: engine.step(BATCHES[0]), lambda engine, path: engine.save(path)])
def test_the_average_is_neither_trained_nor_saved_as_the_weights(call, tmp_path):
    model, optimizer = job()
    engine = auto.Engine(model, F.mse_loss, optimizer, strategy=EMA)
    with engine.using("ema"), pytest.raises(auto.MeshpassError, match="Leave that block"):
        call(engine, tmp_path)
