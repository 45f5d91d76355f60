"""A code back end with the other plugins. The quick cases only run the graphs; `make sweep` runs Inductor."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from decoder import Decoder, Workload, make_batch, token_loss
from tiny_models import TOLERANCE, batches, job
from torch import nn

from meshpass import auto
from meshpass.testing import assert_equals_reference, simulate
from meshpass_inductor.backend import Inductor

TINY = Workload(width=16, depth=2, heads=2, vocab=11, seq=4, batch=4)
BATCHES = [make_batch(TINY, seed) for seed in range(3)]
ON = {"inductor": {}}

sweep = pytest.mark.sweep


@pytest.fixture(params=["plain", pytest.param("inductor", marks=sweep)])
def _backend(request):
    plain = patch.object(Inductor, "compile", lambda self, graph, examples: lambda inputs: graph(*inputs))
    with plain if request.param == "plain" else nullcontext():
        yield


with_either_backend = pytest.mark.usefixtures("_backend")


def decoder(dtype=torch.float64, dropout=0.0):
    torch.manual_seed(0)
    model = Decoder(TINY).to(dtype)
    model.head.weight = model.embed.weight
    nn.init.normal_(model.embed.weight, std=0.3)
    for block in model.blocks if dropout else ():
        block.down = nn.Sequential(nn.Dropout(dropout), block.down)
    return model, token_loss, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def both_ways(run, ranks, strategy):
    """What rank 0 gets with the back end and without it. The replicas have to agree to the last bit."""
    found = simulate(run, ranks, (strategy | ON,))
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0, equal_nan=True)
    return found[0], simulate(run, ranks, (strategy,))[0]


STRATEGIES = {
    "zero-bubble pipeline": (2, {"mesh": {"pp": 2}, "accumulate_steps": 2, "pipeline": {"schedule_mode": "ZBH1"}}),
    "stage 3 recomputed": (2, {"sharding": {"stage": 3}, "recompute": {}, "max_grad_norm": 0.5}),
    "sequence parallel": (2, {"mesh": {"mp": 2}, "mpu": {"sequence_parallel": True}}),
    "empty pieces": (3, {"sharding": {"stage": 2}, "accumulate_steps": 2}),
}


@with_either_backend
@pytest.mark.parametrize("name", [pytest.param(n, marks=[sweep] * (i > 1)) for i, n in enumerate(STRATEGIES)])
def test_equals_the_reference(name):
    ranks, strategy = STRATEGIES[name]
    plan = assert_equals_reference(decoder, BATCHES, strategy | ON, ranks=ranks)
    assert ".run(" in plan.source(0)


@sweep
def test_on_real_ranks_with_a_short_last_micro_batch():
    given = [tuple(torch.cat([tensor, tensor[:3]]) for tensor in batch) for batch in BATCHES]
    assert_equals_reference(decoder, given, {"accumulate_steps": 2} | ON, ranks=2, real=True)


@sweep
@with_either_backend
@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet"])
def test_model_families(name):
    assert_equals_reference(job(name), batches(name, 4), ON, ranks=2, tolerance=TOLERANCE[name])


@sweep
@with_either_backend
@pytest.mark.parametrize("rng", ["fast", "exact"])
def test_recomputed_dropout_draws_the_same_masks(rng):
    def run(strategy):
        engine = auto.Engine(*decoder(dropout=0.5), strategy=strategy)
        return [engine.step(batch) for batch in BATCHES], engine.state_dict()

    torch.testing.assert_close(*both_ways(run, 2, {"recompute": {}, "rng": rng}), rtol=1e-9, atol=1e-9)


@sweep
@with_either_backend
def test_evaluation_and_prediction():
    def run(strategy):
        engine, data = auto.Engine(*decoder(), strategy=strategy), torch.utils.data.TensorDataset(*BATCHES[0])
        return engine.evaluate(data, 4)["loss"], engine.predict(data, 4)

    torch.testing.assert_close(*both_ways(run, 2, {}), rtol=1e-9, atol=1e-9)


@sweep
@with_either_backend
def test_the_planner_chooses_around_it():
    plan = assert_equals_reference(decoder, BATCHES, {"planner": {"cluster": "h100"}} | ON, ranks=2)
    assert ".run(" in plan.source(0)


@sweep
@with_either_backend
def test_verify_passes_it_and_finds_a_wrong_graph():
    def verdict():
        return auto.verify(*decoder(torch.float32, 0.5), BATCHES[0], {"mesh": {"dp": 2}} | ON)

    def off_by_a_percent(self, graph, examples):
        function = right(self, graph, examples)
        return lambda inputs: [one * 1.01 if one.ndim == 3 else one for one in function(inputs)]

    right = Inductor.compile
    assert (report := verdict()).ok, report
    with patch.object(Inductor, "compile", off_by_a_percent):
        assert not verdict().ok


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Layers(nn.Module):
    def __init__(self, between=torch.tanh):
        super().__init__()
        self.a, self.b, self.between = nn.Linear(16, 16), nn.Linear(16, 16), between

    def forward(self, x):
        return self.b(self.between(self.a(x).sin()).cos())


def layers(between, dtype=torch.float32):
    torch.manual_seed(0)
    model = Layers(between).to(dtype)
    return model, F.mse_loss, torch.optim.SGD(model.parameters(), lr=0.5)


ROWS = tuple(torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(0)))


@sweep
@with_either_backend
def test_an_autograd_function_keeps_its_backward_and_a_cast_its_rounding():
    def make():
        return layers(lambda x: Reversed.apply(x.bfloat16().double()), torch.float64)

    assert_equals_reference(make, [tuple(rows.double() for rows in ROWS)] * 2, ON, ranks=2)


@sweep
@with_either_backend
@pytest.mark.parametrize(("dtype", "level"), [("bfloat16", "o1"), ("float16", "o2")])
def test_amp_rounds_and_skips_as_without_it(dtype, level):
    overflowing = (ROWS[0], ROWS[1] * 1e4)

    def run(strategy):
        engine = auto.Engine(*layers(torch.tanh), strategy=strategy)
        given = [ROWS, overflowing, ROWS] if dtype == "float16" else [ROWS] * 3
        return [(engine.step(batch), engine.logs.get("skipped_steps", 0)) for batch in given], engine.state_dict()

    found, expected = both_ways(run, 2, {"amp": {"dtype": dtype, "level": level}, "sharding": {"stage": 1}})
    assert found[0][-1][1] == (dtype == "float16")
    epsilon = torch.finfo(getattr(torch, dtype)).eps
    torch.testing.assert_close(found, expected, rtol=epsilon, atol=epsilon / 16)


@sweep
@pytest.mark.parametrize("wrong", [-1, TINY.vocab])
@pytest.mark.parametrize("position", [0, 1], ids=["token", "label"])
def test_an_index_out_of_range_is_an_error(position, wrong):
    def run():
        batch = [tensor.clone() for tensor in BATCHES[0]]
        batch[position][:, 0] = wrong
        with pytest.raises((IndexError, RuntimeError), match="out of (range|bounds)"):
            auto.Engine(*decoder(), strategy=ON).step(batch)

    simulate(run, 2)
