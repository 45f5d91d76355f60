"""The script's own loop under the plugins, the examples of real loops, and models on their way in and out."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from tiny_models import save_tiny_llama
from torch import nn

from meshpass import auto
from meshpass.cli import build_app
from meshpass.testing import simulate

sys.path.append(str(Path(__file__).parents[1] / "core" / "tests"))
from loops import adam, assert_same_loop, mlp, weights

EXAMPLES = Path(__file__).parents[1] / "examples" / "real_loops"
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
EXPERTS = {"num_local_experts": 4, "num_key_value_heads": 2}
sweep = pytest.mark.sweep


def language_model_loop(make, autocast=False):
    def script(wrap, rank):
        torch.manual_seed(0)
        model = make().train()
        model, optimizer = wrap(model, adam(model))
        seen = []
        for step in range(5):
            generator = torch.Generator().manual_seed(10 * step + rank())
            ids = torch.randint(32, (4, 8 + 2 * step + 4 * rank()), generator=generator)
            loss = model(input_ids=ids, labels=ids).loss
            (loss / 2).backward()
            seen += [loss.detach(), nn.utils.clip_grad_norm_(model.parameters(), 0.3)]
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            seen.append(model.eval()(ids).logits)
        return seen, weights(model), optimizer.state_dict()["state"]

    return script


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True))


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **EXPERTS))


@pytest.mark.parametrize(
    ("make", "strategy", "ranks", "shares"),
    [
        (llama, {"mesh": {"pp": 2}, "pipeline": {}, "accumulate_steps": 2}, 2, 1),
        pytest.param(llama, {"mesh": {"dp": 2, "pp": 2}, "pipeline": {}, "sharding": {"stage": 1}}, 4, 2, marks=sweep),
        pytest.param(llama, {"mesh": {"dp": 2, "mp": 2}, "mpu": {}, "sharding": {"stage": 3}}, 4, 2, marks=sweep),
        pytest.param(llama, {"recompute": {}, "sharding": {"stage": 2}}, 2, 2, marks=sweep),
        pytest.param(llama, {"inductor": {}, "sharding": {"stage": 3}}, 2, 2, marks=sweep),
        pytest.param(llama, {"planner": {}}, 2, 2, marks=sweep),
        pytest.param(llama, {"mesh": {"cp": 2}, "context": {}}, 2, 1, marks=sweep),
        pytest.param(mixtral, {"mesh": {"ep": 2}, "expert": {}}, 2, 2, marks=sweep),
    ],
)
def test_a_language_models_loop_under_the_plugins(make, strategy, ranks, shares):
    assert_same_loop(language_model_loop(make), strategy, ranks, shares)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_amp_in_a_loop_equals_amp_in_an_engine(dtype):
    strategy = {
        "amp": {"level": "o2", "dtype": dtype, "init_loss_scaling": 2.0**18, "decr_ratio": 2**-6},
        "sharding": {"stage": 1},
    }
    batches = [(torch.randn(4, 8), torch.randint(4, (4,))) for _ in range(5)]

    def script():
        model, twin = mlp(), mlp()
        engine = auto.Engine(twin, nn.functional.cross_entropy, adam(twin), strategy=strategy | {"max_grad_norm": 0.5})
        model, optimizer = auto.parallelize(model, adam(model), strategy | {"max_grad_norm": 0.5})
        for batch in batches:
            x, y = (entry.chunk(2)[engine.data_rank] for entry in batch)
            (nn.functional.cross_entropy(model(x), y)).backward()
            optimizer.step()
            optimizer.zero_grad()
            engine.step(batch)
        return model.module.state_dict(), engine.state_dict(), auto.engine_of(model).logs.get("skipped_steps", 1)

    ours, expected, skipped = simulate(script, 2)[0]
    assert 0 < skipped < 5
    torch.testing.assert_close(ours, expected)


def test_a_checkpoint_is_exported_with_the_hubs_keys_and_dtype_in_several_files(tmp_path):
    mixtral().bfloat16().save_pretrained(tmp_path / "hub")
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path / "hub")
        model = transformers.AutoModelForCausalLM.from_config(config)
    auto.Engine(model, weights=tmp_path / "hub").save(tmp_path / "run")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "model.safetensors").write_text("from an earlier export")
    build_app()(
        ["export", str(tmp_path / "run"), str(tmp_path / "out"), "--max-shard-size", "10KB"], standalone_mode=False
    )
    files = list((tmp_path / "out").glob("*.safetensors"))
    exported = {key: tensor for file in files for key, tensor in load_file(file).items()}
    assert (
        len(files) > 1 and transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype is torch.bfloat16
    )
    torch.testing.assert_close(exported, load_file(tmp_path / "hub" / "model.safetensors"), rtol=0, atol=0)


@sweep
def test_weights_come_from_a_hub_name():
    name = "distilbert/distilgpt2"
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
    expected = transformers.AutoModelForCausalLM.from_pretrained(name).state_dict()
    torch.testing.assert_close(auto.Engine(model, weights=name).state_dict(), dict(expected))


@pytest.mark.filterwarnings("ignore")
def test_an_fsdp2_checkpoint_is_imported(tmp_path):
    def fsdp2_job():
        from torch.distributed.checkpoint.state_dict import get_state_dict
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(mlp(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        dcp.save(
            {"app": dict(zip(("model", "optim"), get_state_dict(model, adam(model)), strict=True))},
            checkpoint_id=tmp_path / "dcp",
        )

    auto.launch(fsdp2_job, 2)
    build_app()(["import", str(tmp_path / "dcp"), str(tmp_path / "weights")], standalone_mode=False)
    with torch.device("meta"):
        model = mlp()
    torch.testing.assert_close(auto.Engine(model, weights=tmp_path / "weights").state_dict(), weights(mlp()))
    with pytest.raises(auto.CheckpointError, match="meshpass import"):
        auto.Engine(mlp()).load(tmp_path / "dcp")


def save_tiny_resnet(folder):
    transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    ).save_pretrained(folder)


def save_tiny_unet(folder):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, layers_per_block=1, **blocks).save_pretrained(folder)


def run_examples(folder):
    save_tiny_llama(folder / "llama"), save_tiny_resnet(folder / "resnet"), save_tiny_unet(folder / "unet")
    sys.path.insert(0, str(EXAMPLES))
    printed = io.StringIO()
    for name, model, *options in (
        ("ported_from_ddp", "llama"),
        ("ported_from_ddp", "llama", "--ddp"),
        *((name, "llama", "--output", folder / name) for name in ("lora_sft", "dpo", "pretrain_stream")),
        ("diffusion", "unet", "--output", folder / "diffusion"),
        ("lightning_classifier", "resnet", "--output", folder / "lightning"),
    ):
        sys.argv = [name, "--model", str(folder / model), "--steps", "2", *map(str, options)]
        with contextlib.redirect_stdout(printed):
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return printed.getvalue()


def test_the_examples_run_small(tmp_path):
    (printed,) = auto.launch(run_examples, 1, (tmp_path,))
    losses = re.findall(r"step \d: loss (\S+)", printed)
    assert len(losses) == 4 and losses[:2] == losses[2:]
    for written in (
        "lora_sft/adapter_model.*",
        "dpo/model.*",
        "pretrain_stream/log.csv",
        "diffusion/*.safetensors",
        "lightning/**/*.ckpt",
    ):
        assert list(tmp_path.glob(written))


@sweep
def test_a_policy_that_generates_between_steps_is_captured_once():
    def script():
        model = llama()
        engine = auto.Engine(model, None, adam(model), strategy={"sharding": {"stage": 3}})
        for _ in range(3):
            with engine.gathered():
                ids = model.eval().generate(torch.ones(2, 3, dtype=torch.long), max_new_tokens=3, min_new_tokens=3)
            model.train()
            engine.step({"input_ids": ids, "labels": ids})
        return engine.parts.stepper.capturer.exports

    assert max(simulate(script, 2)) == 1


@pytest.mark.parametrize(
    "strategy",
    [
        {"mesh": {"dp": 2, "mp": 2}, "mpu": {}, "sharding": {"stage": 1}},
        pytest.param({"mesh": {"dp": 2, "pp": 2}, "pipeline": {}, "sharding": {"stage": 3}}, marks=sweep),
        pytest.param({"sharding": {"stage": 3, "degree": 2}}, marks=sweep),
    ],
)
def test_matrices_have_owners_on_any_mesh(strategy):
    x, y = torch.randn(8, 8), torch.randint(4, (8,))

    def job():
        torch.manual_seed(1)
        model = mlp(nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
        return model, torch.optim.Adafactor(model.parameters(), 0.02)

    def script():
        model, optimizer = job()
        engine = auto.Engine(model, nn.functional.cross_entropy, optimizer, strategy=strategy)
        engine.fit([(x, y)], max_steps=2, log_freq=None)
        return engine.state_dict()

    model, optimizer = job()
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(simulate(script, 4)[3], weights(model))
