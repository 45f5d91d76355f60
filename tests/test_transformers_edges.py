"""What transformers and peft do behind a model's back: hooks in the first forward, and other names in files."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from typer.testing import CliRunner

from meshpass import auto
from meshpass.cli import build_app
from meshpass.testing import assert_equals_reference, simulate

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = SMALL | {"vocab_size": 32}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)),
    "mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=12)
    ),
    "neox": lambda: transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**TEXT)),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL, image_size=8, patch_size=4)),
}
IDS = torch.randint(32, (4, 4, 6), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("name", "output"), [("llama", "hidden_states"), ("mixtral", "router_logits")])
def test_a_loss_on_outputs_that_hooks_collect(name, output):
    def loss(found, labels):
        return F.cross_entropy(found.logits.flatten(0, 1), labels.flatten()) + 50 * found[output][-2].square().mean()

    def make():
        model = MODELS[name]()
        return model, loss, torch.optim.SGD(model.parameters(), 0.1)

    data = [{"input_ids": ids, "labels": ids, f"output_{output}": True} for ids in IDS]
    assert_equals_reference(make, data, ranks=2, tolerance=1e-5)


@pytest.mark.parametrize("name", ["mixtral", "neox", "vit"])
@pytest.mark.filterwarnings("error::meshpass.errors.MeshpassWarning")
def test_weights_are_what_from_pretrained_gives(tmp_path, name):
    MODELS[name]().save_pretrained(tmp_path)
    with torch.device("meta"):
        model = MODELS[name]()
    expected = type(model).from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(auto.Engine(model, weights=tmp_path).state_dict(), dict(expected), rtol=0, atol=0)


def lora(model, targets):
    return get_peft_model(
        model, LoraConfig(r=2, target_modules=targets, modules_to_save=["norm"], init_lora_weights=False)
    )


def test_renamed_weights_reach_the_layers_under_an_adapter(tmp_path):
    (saved := MODELS["vit"]()).save_pretrained(tmp_path)
    model = get_peft_model(MODELS["vit"](), LoraConfig(r=2, target_modules="all-linear"))
    with pytest.warns(auto.MeshpassWarning, match="lora_A.*start untrained"):
        auto.Engine(model, weights=tmp_path)
    torch.testing.assert_close(dict(model.unload().state_dict()), dict(saved.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("trainable_only", [True, False])
def test_a_peft_run_is_exported_as_an_adapter(tmp_path, trainable_only):
    def run():
        torch.manual_seed(0)
        model = lora(MODELS["llama"](), ["q_proj", "v_proj"])
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)
        engine = auto.Engine(model, None, optimizer, strategy={"sharding": {"stage": 3}})
        engine.step({"input_ids": IDS[0], "labels": IDS[0]})
        engine.save(tmp_path / "run", trainable_only=trainable_only)
        with engine.gathered():
            return model(IDS[1]).logits.detach()

    expected = simulate(run, 2)[0]
    assert CliRunner().invoke(build_app(), ["export", str(tmp_path / "run"), str(tmp_path / "out")]).exit_code == 0
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    torch.manual_seed(0)
    torch.testing.assert_close(PeftModel.from_pretrained(MODELS["llama"](), tmp_path / "out")(IDS[1]).logits, expected)
