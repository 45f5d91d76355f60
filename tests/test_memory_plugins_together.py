"""amp, recompute and sharding in one step."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from decoder import Decoder, Workload, make_batch, token_loss
from tiny_models import MODELS, TOLERANCE, batches, job
from torch import nn

from meshpass import auto
from meshpass.plugin import Phase, Role, equivalent
from meshpass.testing import assert_equals_reference, simulate

SHAPE = Workload(width=16, depth=2, heads=2, vocab=11, seq=8, batch=8)
TOKENS = [make_batch(SHAPE, seed) for seed in range(3)]
sweep = pytest.mark.sweep


def decoder():
    """With a tied head and a frozen weight."""
    torch.manual_seed(0)
    model = Decoder(SHAPE)
    model.head.weight = nn.Parameter(model.embed.weight.detach() / 4)
    model.embed.weight = model.head.weight
    model.blocks[0].up.weight.requires_grad_(False)
    return model, token_loss, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(make, data, strategy):
    """The losses and gradient norms, and how far the weights moved."""
    engine = auto.Engine(*make(), strategy=strategy)
    start = torch.cat([tensor.flatten() for tensor in engine.state_dict().values()])
    logs = [torch.stack([engine.step(batch), engine.logs["grad_norm"]]) for batch in data]
    return torch.stack(logs), torch.cat([tensor.flatten() for tensor in engine.state_dict().values()]) - start


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_all_three_equal_the_reference_where_nothing_is_rounded(stage):
    """amp casts nothing in a float64 model, but still scales its loss."""

    def make():
        model, loss, optimizer = decoder()
        return model.double(), loss, optimizer

    strategy = {"amp": {"dtype": "float16"}, "recompute": {}, "sharding": {"stage": stage}}
    assert_equals_reference(make, TOKENS, strategy | {"accumulate_steps": 3, "max_grad_norm": 0.5}, ranks=2)


QUICK = [("o1", "bfloat16", 3, 2), ("o2", "float16", 2, 2), ("o2", "bfloat16", 3, 1), ("o3", "bfloat16", 1, 1)]
EVERY = [
    (level, dtype, stage, steps)
    for level in ("o1", "o2", "o3")
    for dtype, steps in (("bfloat16", 1), ("float16", 3))
    for stage in (1, 2, 3)
]


@pytest.mark.parametrize(
    ("level", "dtype", "stage", "steps"), QUICK + [pytest.param(*case, marks=sweep) for case in EVERY]
)
def test_sharding_and_recomputation_leave_mixed_precision_as_it_is(level, dtype, stage, steps):
    amp = {"level": level, "dtype": dtype, "init_loss_scaling": 1024}
    alone = {"amp": amp, "accumulate_steps": steps, "max_grad_norm": 0.5}
    expected = simulate(train, 2, (decoder, TOKENS, alone))[0]
    first, second = simulate(train, 2, (decoder, TOKENS, alone | {"recompute": {}, "sharding": {"stage": stage}}))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    # Stages 2 and 3 round each micro-batch's gradient for travel, where amp alone rounds their sum.
    rounding = torch.finfo(getattr(torch, dtype)).eps * (16 if level == "o3" else 2)
    for ours, theirs in zip(first, expected, strict=True):
        assert (ours - theirs).norm() < rounding * theirs.norm()


@pytest.mark.parametrize(("level", "stage"), [("o1", 3), ("o2", 3), ("o2", 1)])
def test_weights_travel_low_and_masters_are_sharded(level, stage):
    strategy = {"mesh": {"dp": 4}, "accumulate_steps": 2, "recompute": {}}
    strategy |= {"amp": {"level": level}, "sharding": {"stage": stage}}
    plan = auto.Engine(*decoder(), strategy=strategy).plan(TOKENS[0])
    program, shape = plan.program(0), (3 * SHAPE.width, SHAPE.width)
    for op in plan.global_program.ops:
        for value, needed in zip(op.operands, op.dist.operands, strict=True):
            assert equivalent(value.shape, value.dist, needed), op
    for kind in ("all_gather", "reduce_scatter"):
        assert {v.dtype for op in program.find(kind) for v in op.results if v.shape == shape} == {torch.bfloat16}
    (update,) = program.find("update")
    for parameter in update["parameters"]:
        assert parameter.dtype is torch.float32 and parameter.local_shape(0) != parameter.shape

    of_weights = [
        op for op in program.find("aten._to_copy") if op["self"].shape == shape and op["self"].producer is None
    ]
    assert len(of_weights) == (2 * SHAPE.depth if level == "o1" else 0)
    assert all(op.phase is Phase.BEFORE and op.result.local_shape(0) != shape for op in of_weights)
    if stage == 3:  # Recomputation and backward share their gather.
        gathers = [op.role for op in program.find("all_gather") for v in op.results if v.shape == shape]
        assert gathers.count(Role.FORWARD) == gathers.count(Role.BACKWARD) == 2 * SHAPE.depth


@pytest.mark.parametrize(("level", "stage"), [("o1", 2), ("o2", 1), ("o2", 3)])
def test_backward_is_handed_one_tensor_a_block(level, stage):
    def handed_over(depth):
        model = Decoder(replace(SHAPE, depth=depth))
        strategy = {"mesh": {"dp": 2}, "accumulate_steps": 2, "recompute": {}}
        strategy |= {"amp": {"level": level}, "sharding": {"stage": stage}}
        engine = auto.Engine(model, token_loss, torch.optim.SGD(model.parameters()), strategy=strategy)
        return len({line for line in engine.plan(TOKENS[0]).source().splitlines() if line.startswith("    frame[")})

    assert handed_over(3) - handed_over(2) == 1


@pytest.mark.parametrize("level", ["o1", "o2"])
def test_a_checkpoint_keeps_the_masters_and_the_loss_scale(level, tmp_path):
    amp = {"dtype": "float16", "level": level, "init_loss_scaling": 64, "incr_every_n_steps": 2}
    strategy = {"amp": amp, "recompute": {}, "sharding": {"stage": 3}}

    def unbroken_and_resumed():
        first, second = (auto.Engine(*decoder(), strategy=strategy) for _ in range(2))
        first.step(TOKENS[0])
        first.save(tmp_path / "saved")
        second.load(tmp_path / "saved")
        return [(engine.step(TOKENS[1]), engine.logs["loss_scale"], engine.state_dict()) for engine in (first, second)]

    unbroken, resumed = simulate(unbroken_and_resumed, 2)[0]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert resumed[1] == 128


def _overflow_at_step_two(sharding):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.1), nn.GELU()) for _ in range(2)))
    strategy = {"amp": {"dtype": "float16", "level": "o2", "init_loss_scaling": 1024}, "max_grad_norm": 0.5}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    engine = auto.Engine(model, F.mse_loss, optimizer, strategy=strategy | {"sharding": sharding, "recompute": {}})
    x, y = torch.randn(2, 8, 5, generator=torch.Generator().manual_seed(0))
    # Only the last rank has these samples.
    huge = y.clone()
    huge[-2:, 0] = 1e6

    def snapshot():
        with engine.gathered(optimizer=True):
            return deepcopy((engine.state_dict(), optimizer.state_dict()["state"]))

    engine.step((x, y))
    before = snapshot()
    engine.step((x, huge))
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)
    engine.step((x, y))
    weights, state = snapshot()
    assert engine.logs["skipped_steps"] == 1 and all(entry["step"] == 2 for entry in state.values())
    assert all(new.isfinite().all() and not torch.equal(new, before[0][name]) for name, new in weights.items())
    return weights


@pytest.mark.parametrize(
    ("sharding", "ranks", "run"),
    [({"stage": 1}, 4, simulate), ({"stage": 2, "degree": 2}, 4, simulate), ({"stage": 3}, 2, auto.launch)],
)
def test_an_overflow_on_one_rank_makes_every_shard_skip(sharding, ranks, run):
    first, *others = run(_overflow_at_step_two, ranks, (sharding,))
    for weights in others:
        torch.testing.assert_close(weights, first, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name if name == "gpt2" else pytest.param(name, marks=sweep) for name in MODELS])
def test_real_models_recomputed_at_stage_three_equal_the_reference(name):
    strategy = {"recompute": {}, "sharding": {"stage": 3}}
    assert_equals_reference(job(name), batches(name), strategy, ranks=2, tolerance=TOLERANCE[name])


def test_widened_kernels_hand_backward_no_more_than_native_ones(monkeypatch):
    def lines(emulated):
        monkeypatch.setattr("meshpass_cpu.half_kernels._emulated_dtypes", lambda: emulated)
        source = auto.Engine(*decoder(), strategy={"amp": {}, "accumulate_steps": 2}).plan(TOKENS[0]).source()
        return source.count(".float()"), sum(line.lstrip().startswith("frame[") for line in source.splitlines())

    native, widened = lines(set()), lines({torch.bfloat16})
    assert native[0] == 0 < widened[0] and native[1] == widened[1]
