"""The masks and repeated heads of transformers' decoders, beside the plugins."""

import pytest
import torch
import transformers as hf
from tiny_models import SIZES, VOCAB, batches, job
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshpass import auto
from meshpass.testing import assert_equals_reference, simulate

ATTENTION = "aten.scaled_dot_product_attention"
UNPADDED = [{"input_ids": one["input_ids"], "labels": one["labels"]} for one in batches("llama", 4, 2)]
EVERYTHING = {"mesh": {"pp": 2, "mp": 2}, "pipeline": {}, "mpu": {}, "recompute": {}, "accumulate_steps": 2}


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def decoder(family="Llama", heads=4, kv_heads=2, dtype=torch.float64, **options):
    def make():
        sizes = SIZES | {"num_hidden_layers": 1, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
        config = getattr(hf, f"{family}Config")(vocab_size=VOCAB, head_dim=4, pad_token_id=0, **sizes | options)
        model = hf.AutoModelForCausalLM.from_config(config).to(dtype).train()
        return model, None, torch.optim.SGD(model.parameters(), lr=0.05)

    return make


def forms(plan):
    """For each attention: whether it is causal without a mask, and how many key heads it takes."""
    return {(op["is_causal"] and not op["attn_mask"], op["key"].shape[1]) for op in plan.global_program.find(ATTENTION)}


def trained(make, strategy=None, ranks=2, data=UNPADDED, **options):
    return assert_equals_reference(make, data, strategy, ranks=ranks, tolerance=1e-5, **options)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (job("gpt2"), (True, 4)),
        (decoder("Mistral", sliding_window=7), (False, 2)),
        sweep(decoder("Mistral", sliding_window=8), (True, 2)),
        sweep(decoder("Qwen3"), (True, 2)),
        sweep(decoder("Gemma"), (True, 2)),
        sweep(decoder("Phi3"), (True, 2)),
        sweep(decoder("GPTNeoX", kv_heads=4), (True, 4)),
    ],
    ids=["gpt2", "window that bites", "wide window", "qwen3", "gemma", "phi3", "neox"],
)
def test_decoders_without_padding(make, expected):
    assert forms(trained(make)) == {expected}


def test_packed_sequences_keep_their_mask():
    packed = [one | {"position_ids": (torch.arange(8) % 5).repeat(4, 1)} for one in UNPADDED]
    assert forms(trained(decoder(use_cache=False), data=packed)) == {(False, 2)}


def test_llama_under_pipeline_tensor_parallelism_and_recomputation():
    plan = trained(decoder(num_hidden_layers=2, use_cache=False), EVERYTHING, 4)
    assert forms(plan) == {(True, 2)} and plan.without_rule == []


@pytest.mark.parametrize(("heads", "kv_heads", "ranks", "taken"), [(8, 2, 4, 2), sweep(4, 2, 4, 4), sweep(16, 4, 8, 8)])
def test_fewer_key_heads_than_ranks(heads, kv_heads, ranks, taken):
    plan = trained(decoder(heads=heads, kv_heads=kv_heads), {"mesh": {"mp": ranks}, "mpu": {}}, ranks)
    assert forms(plan) == {(True, taken)}
    assert plan.program(0).find(ATTENTION)[0]["query"].local_shape(0)[1] == heads // ranks


def run(make, strategy, ranks, data):
    def train():
        torch.manual_seed(0)
        engine = auto.Engine(*make(), strategy=strategy)
        return [engine.step(one) for one in data], engine.state_dict(), forms(engine.plan(data[0]))

    return simulate(train, ranks)[0]


@pytest.mark.parametrize(
    ("make", "strategy", "expected", "tolerance"),
    [
        (decoder(dtype=torch.float32), {"amp": {"level": "o1"}}, {(True, 2)}, 2e-3),
        (decoder(attention_dropout=0.3), {"rng": "exact"}, set(), 1e-6),
    ],
    ids=["amp", "exact dropout"],
)
def test_a_split_run_without_a_mask_equals_one_rank_with_a_mask_of_ones(make, strategy, expected, tolerance):
    *found, form = run(make, strategy | {"mesh": {"mp": 2}, "mpu": {}}, 2, UNPADDED)
    padded = [one | {"attention_mask": torch.ones_like(one["labels"])} for one in UNPADDED]
    *masked, masked_form = run(make, strategy, 1, padded)
    torch.testing.assert_close(found, masked, rtol=tolerance, atol=tolerance)
    assert (form, masked_form) == (expected, {(False, heads) for _, heads in expected})


@pytest.mark.sweep
def test_on_real_ranks():
    trained(job("llama"), {"mesh": {"mp": 2}, "mpu": {}}, real=True)


@pytest.mark.parametrize(
    ("strategy", "own_op"),
    [
        ({"mesh": {"cp": 2}, "context": {"mode": "ring"}}, "context.attend"),
        sweep({"unpad": {}}, "meshpass_unpad.attend"),
        sweep({"mesh": {"cp": 2}, "context": {"mode": "heads"}}, "context.attend"),
        sweep({"recompute": {}, "accumulate_steps": 2}, ATTENTION),
    ],
)
def test_no_plugin_runs_flash_attention_where_sdpa_kernel_forbids_it(strategy, own_op):
    data = batches("llama", 4, 1)
    with sdpa_kernel(SDPBackend.MATH):
        plan = trained(decoder(), strategy, data=data)
    assert "flash" not in plan.source(0) and "attend" not in plan.source(0)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        plan = auto.Engine(*decoder()(), strategy={"mesh": {"dp": 2}} | strategy).plan(data[0])
    assert plan.global_program.find(own_op)
