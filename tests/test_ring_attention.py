"""The tutorial's ring attention, beside the bundled plugins."""

import importlib
from pathlib import Path

import pytest
import torch
from decoder import Decoder, Workload, make_batch, token_loss

from meshpass import auto
from meshpass.testing import assert_equals_reference, only_plugins, simulate

SOURCE = Path(__file__).parents[1] / "examples" / "ring_attention.py"
SHAPE = Workload(width=16, depth=2, heads=2, vocab=11, seq=12, batch=4)
TOKENS = [make_batch(SHAPE, seed) for seed in range(2)]
BUNDLED = ("amp", "cpu", "mpu", "overlap", "pipeline", "recompute", "reshard", "sharding")


@pytest.fixture(autouse=True)
def plugins(monkeypatch):
    monkeypatch.syspath_prepend(SOURCE.parent)
    bundled = {name: importlib.import_module(f"meshpass_{name}") for name in BUNDLED}
    with only_plugins(ring=importlib.import_module("ring_attention"), **bundled):
        yield


def decoder(dtype=torch.float64):
    model = Decoder(SHAPE).to(dtype)
    return model, token_loss, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def test_it_is_short_and_uses_only_the_plugin_interface():
    lines = SOURCE.read_text().splitlines()
    assert len(lines) < 100
    assert [line for line in lines if "meshpass" in line and "import" in line] == ["from meshpass.plugin import ("]


@pytest.mark.parametrize(
    ("strategy", "ranks", "real"),
    [
        ({"mesh": {"cp": 3}}, 3, False),
        ({"mesh": {"cp": 2}, "sharding": {"stage": 3, "axes": ["cp"]}}, 2, True),
        ({"mesh": {"dp": 2, "cp": 2}, "sharding": {"stage": 3}, "accumulate_steps": 2}, 4, True),
        ({"mesh": {"pp": 2, "cp": 2}, "pipeline": {}, "accumulate_steps": 2}, 4, True),
        ({"mesh": {"cp": 2, "mp": 2}, "mpu": {}, "recompute": {}}, 4, False),
        (
            {"mesh": {"pp": 2, "dp": 2, "cp": 2}, "pipeline": {}, "sharding": {"stage": 3, "axes": ["dp", "cp"]}},
            8,
            False,
        ),
    ],
)
def test_equals_the_reference(strategy, ranks, real):
    assert_equals_reference(decoder, TOKENS, strategy, ranks=ranks, real=real)
    plan = auto.Engine(*decoder(), strategy=strategy).plan(TOKENS[0])
    assert not plan.global_program.find("aten.scaled_dot_product_attention")
    assert plan.program(0).find("shift")


def test_under_amp_keys_travel_in_low_precision():
    def losses(mesh):
        torch.manual_seed(0)
        engine = auto.Engine(*decoder(torch.float32), strategy={"mesh": mesh, "amp": {}})
        return torch.stack([engine.step(batch) for batch in TOKENS]), engine.plan(TOKENS[0])

    (found, plan), (expected, _) = simulate(losses, 2, [{"cp": 2}])[0], losses({"dp": 1})
    torch.testing.assert_close(found, expected, rtol=1.6e-2, atol=0)
    assert {op.result.dtype for op in plan.program(0).find("shift")} == {torch.bfloat16}


def test_a_shift_is_waited_for_only_after_the_products_that_it_overlaps():
    plan = auto.Engine(*decoder(), strategy={"mesh": {"cp": 2}}).plan(TOKENS[0])
    calls = plan.kernels().calls
    first = next(call for call in calls if call.name == "shift")
    wait = next(call for call in calls if call.name == "wait" and call.args[0] is first.outputs)
    assert "bmm" in [call.name for call in calls[calls.index(first) : calls.index(wait)]]
