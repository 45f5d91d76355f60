"""Expert parallelism with the other plugins, and on transformers' models."""

import pytest
import torch
from mixtures import batched, batches, by_positions, job
from tiny_models import SIZES, VOCAB, hf
from tiny_models import batches as text

from meshpass import auto
from meshpass.testing import assert_equals_reference, simulate

sweep = pytest.mark.sweep
STRATEGIES = {
    "stage 1": {"mesh": {"dp": 2}, "sharding": {"stage": 1}, "accumulate_steps": 2},
    "stage 2": {"sharding": {"stage": 2}, "max_grad_norm": 0.5},
    "stage 3, recomputed": {"mesh": {"dp": 2}, "sharding": {"stage": 3}, "recompute": {}},
    "tensor": {"mesh": {"mp": 2}, "mpu": {"exclude": ["last"]}},
    "pipeline": {"mesh": {"pp": 2}, "pipeline": {}, "accumulate_steps": 2},
    "zero bubble": {"mesh": {"pp": 2}, "pipeline": {"schedule_mode": "ZBH1"}, "accumulate_steps": 3},
    "inductor": {"inductor": {}},
}
QUICK = {(batched, "tensor"), (batched, "pipeline"), (by_positions, "stage 3, recomputed")}


def spread(strategy):
    mesh = {**strategy.get("mesh", {}), "ep": 2}
    return {**strategy, "mesh": mesh, "expert": {}}, torch.Size(mesh.values()).numel()


@pytest.mark.parametrize(
    ("form", "name"),
    [
        pytest.param(form, name, marks=() if (form, name) in QUICK else sweep)
        for form in (batched, by_positions)
        for name in STRATEGIES
    ],
)
def test_with_other_plugins(form, name):
    strategy, ranks = spread(STRATEGIES[name])
    make = job(form, layers=2, shared=True)
    plan = assert_equals_reference(make, batches((8, 3), (8, 3)), strategy, ranks=ranks)
    assert plan.global_program.find("exchange") and not plan.gathering
    if name == "tensor":
        assert plan.global_program.find("meshpass.routed_product")[0].result.layout.order == ("mp",)


@pytest.mark.parametrize("level", ["o1", pytest.param("o2", marks=sweep)])
def test_experts_run_in_low_precision(level):
    def train(strategy):
        torch.manual_seed(0)
        engine = auto.Engine(*job(batched, torch.float32, favour=[9, 0, 9, 0])(), strategy=strategy)
        data = batches((4, 3), (4, 3), dtype=torch.float32)
        return [engine.step(batch) for batch in data], engine.plan(data[0]).global_program

    losses, program = simulate(train, 2, (spread({"amp": {"level": level}})[0],))[0]
    assert {op.result.dtype for op in program.find("meshpass.routed_product", "exchange")} == {torch.bfloat16}
    torch.testing.assert_close(losses, train({})[0], rtol=2e-2, atol=0, check_dtype=False)


COMMON = {"vocab_size": VOCAB, "num_key_value_heads": 2, **SIZES}
FAMILIES = {
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "output_router_logits": True},
    "Qwen2Moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    | {"shared_expert_intermediate_size": 8},
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 4},
    "Mixtral": {"num_local_experts": 4},
}


def family(name, form):
    def make():
        config = getattr(hf, f"{name}Config")(**COMMON, **FAMILIES[name], experts_implementation=form)
        model = getattr(hf, f"{name}ForCausalLM")(config)
        return model, None, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    return make


@pytest.mark.parametrize(
    ("name", "form"),
    [
        pytest.param(name, form, marks=() if (name, form) == ("Qwen3Moe", "grouped_mm") else sweep)
        for name in FAMILIES
        for form in ("grouped_mm", "batched_mm", "eager")
    ],
)
def test_transformers_forms(name, form):
    plan = assert_equals_reference(family(name, form), text("llama", 4, 2), spread({})[0], ranks=2, tolerance=1e-5)
    assert len(plan.global_program.find("exchange")) == 8 and not plan.gathering


@sweep
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_transformers_model_with_other_plugins(name):
    strategy, ranks = spread(STRATEGIES[name])
    make = family("Qwen2Moe", "grouped_mm")
    assert not assert_equals_reference(make, text("llama", 8, 2), strategy, ranks=ranks, tolerance=1e-5).gathering
