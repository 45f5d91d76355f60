"""Adam's update as one kernel call, which nothing around the optimizer may notice."""

import copy

import pytest
import torch
import torch.nn.functional as F
from small_jobs import batches, mlp
from torch import optim

from meshpass import auto
from meshpass.state import fused_adam


def engine_with(kind=optim.AdamW, **options):
    torch.manual_seed(0)
    model = mlp().double()
    groups = [{"params": model[0].parameters(), "weight_decay": 0.3}, {"params": model[2].parameters(), "lr": 0.02}]
    optimizer = kind(groups, **options)
    return auto.Engine(model, F.mse_loss, optimizer, lr_scheduler=optim.lr_scheduler.StepLR(optimizer, 2))


@pytest.fixture
def direct_calls(monkeypatch):
    calls, kernel = [], fused_adam.fused_adam
    monkeypatch.setattr(fused_adam, "fused_adam", lambda *args: calls.append(kernel(*args)))
    return calls


@pytest.mark.parametrize(("options", "fused"), [({}, True), ({"foreach": False}, None), ({"fused": False}, False)])
def test_adam_is_fused_unless_the_user_chose(options, fused, direct_calls):
    engine = engine_with(**options)
    for batch in batches():
        engine.step(batch)
    assert engine.optimizer.param_groups[0]["fused"] is fused
    assert len(direct_calls) == (4 if fused else 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kind", "options"), [(optim.AdamW, {}), (optim.Adam, {"amsgrad": True, "maximize": True})])
def test_it_equals_step_bit_for_bit_whatever_is_done_to_the_state(kind, options, direct_calls):
    def train(hooked):
        engine, seen = engine_with(kind, **options), []
        model, optimizer = engine.model, engine.optimizer
        if hooked:
            optimizer.register_step_post_hook(lambda *_: seen.append(model[0].weight.grad is not None))
        edits = [
            lambda: None,
            lambda: optimizer.state[model[0].bias]["step"].zero_(),
            lambda: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
            lambda: model[0].bias.requires_grad_(False),
            lambda: model[0].bias.requires_grad_(True),
            lambda: optimizer.state.pop(model[2].weight),
            lambda: None,
            lambda: None,
        ]
        for edit in edits:
            engine.step(batches()[0])
            edit()
        assert seen == [True] * len(edits) * hooked
        return engine.state_dict(), optimizer.state_dict()["state"]

    expected = train(hooked=True)
    assert direct_calls == []
    torch.testing.assert_close(train(hooked=False), expected, rtol=0, atol=0)
    assert len(direct_calls) == 2 * 6


def test_a_wrapped_step_is_still_called():
    engine, calls = engine_with(), []
    step = engine.optimizer.step
    engine.optimizer.step = lambda: calls.append(step())
    engine.lr_scheduler = None
    for batch in batches():
        engine.step(batch)
    assert len(calls) == 3
