"""Expert parallelism with the other plugins, and on transformers' models."""

import re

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
    "tensor": {"mesh": {"mp": 2}, "mpu": {}},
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
    if name == "tensor":  # Three rows split unevenly, which shifts a bucket, and MKL rounds by alignment.
        strategy["mpu"] = {"exclude": ["last"]}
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


def family(name, form, **settings):
    def make():
        config = getattr(hf, f"{name}Config")(**COMMON | FAMILIES[name] | settings, experts_implementation=form)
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


@sweep
def test_an_auxiliary_loss_without_a_mask_gathers_nothing():
    data = [{key: batch[key] for key in ("input_ids", "labels")} for batch in text("llama", 4, 2)]
    make = family("Qwen3Moe", "grouped_mm", router_aux_loss_coef=1.0, num_hidden_layers=1)
    assert not assert_equals_reference(make, data, spread({})[0], ranks=2, tolerance=1e-5).gathering


@sweep
@pytest.mark.parametrize("form", ["grouped_mm", "eager"])
def test_a_router_biased_to_one_expert_and_moved_by_the_load(form):
    def balance(router, _inputs, outputs):
        load = torch.nn.functional.one_hot(outputs[-1], 4).sum((0, 1)).float()
        router.e_score_correction_bias += 0.6 * (load.mean() - load).sign()

    def make():
        heads = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 2, "qk_nope_head_dim": 2, "v_head_dim": 4}
        experts = {"n_routed_experts": 4, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
        sizes = COMMON | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 8}
        model = hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**sizes, **heads, **experts, experts_implementation=form))
        router = model.model.layers[1].mlp.gate
        router.e_score_correction_bias[3] = 1.2
        router.register_forward_hook(balance)
        return model, None, torch.optim.SGD(model.parameters(), 0.05)

    assert not assert_equals_reference(make, text("llama", 4, 3), spread({})[0], ranks=2, tolerance=1e-5).gathering


@sweep
def test_a_transformers_checkpoint_moves_between_strategies(tmp_path):
    make, data = family("GptOss", "grouped_mm", num_hidden_layers=1), text("llama", 4, 3)
    strategies = [
        spread(STRATEGIES["stage 3, recomputed"])[0],
        {"mesh": {"dp": 2, "mp": 2}, "mpu": {}},
        {"mesh": {"ep": 4}, "expert": {}},
    ]

    def train(strategies):
        for step, (strategy, batch) in enumerate(zip(strategies, data, strict=True)):
            torch.manual_seed(0)
            engine = auto.Engine(*make(), strategy=strategy)
            if step:
                engine.load(tmp_path / str(step - 1))
            engine.step(batch)
            engine.save(tmp_path / str(step))
        return engine.state_dict()

    torch.manual_seed(0)
    model, _, optimizer = make()
    for batch in data:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    torch.testing.assert_close(simulate(train, 4, (strategies,))[0], model.state_dict(), rtol=1e-5, atol=1e-5)


def test_explain_shows_the_experts_and_their_traffic():
    engine = auto.Engine(*job(batched)(), strategy=spread({})[0])
    shown = engine.plan(batches((4, 3))[0], cluster="h100").explain()
    assert re.search(r"layers.0.up +4x8x6 +ep:Shard\(0\) +all +2x8x6", shown) and "4 experts" in shown
    assert re.findall(r"exchange ep +(\w+) .* 576 B", shown) == ["forward"] * 2 + ["backward"] * 2
