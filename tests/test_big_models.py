"""Models built on the meta device, weights from files, adapters and export."""

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tiny_models import MODELS, batches
from torch import nn

from meshpass import auto
from meshpass.builtin.export.weights import export_weights
from meshpass.testing import simulate

STAGE_3 = {"sharding": {"stage": 3}}


def on_meta(make):
    with torch.device("meta"):
        return make()


def engine_for(model, strategy=None, **options):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, momentum=0.9)
    return auto.Engine(model.train(), None, optimizer, strategy={"seed": 3, **(strategy or {})}, **options)


def trained(engine, name):
    return [engine.step(batch).item() for batch in batches(name, 4, 2)], engine.state_dict()


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "encoder"])
def test_initialisers_give_the_models_own_values_whatever_the_mesh(name):
    first = engine_for(on_meta(MODELS[name])).state_dict()
    real = MODELS[name]()
    for key, tensor in real.state_dict().items():
        if tensor.unique().numel() == 1:
            assert torch.equal(first[key], tensor), key
        elif tensor.numel() >= 256:
            assert first[key].std() == pytest.approx(tensor.std().item(), rel=0.25), key
    # A real model has the right non-persistent buffers, such as rotary frequencies.
    real.load_state_dict(first)
    found = simulate(lambda: trained(engine_for(on_meta(MODELS[name]), STAGE_3), name), 2)
    torch.testing.assert_close(found[1], trained(engine_for(real), name), rtol=1e-5, atol=1e-5)


def test_tied_weights_stay_one_parameter_with_one_optimizer_state():
    model = on_meta(MODELS["gpt2"])
    engine = engine_for(model)
    with pytest.raises(auto.MeshpassError, match="not yet materialised"):
        model.lm_head.weight.sum()
    trained(engine, "gpt2")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert list(engine.optimizer.state[model.lm_head.weight]) == ["momentum_buffer"]
    assert len(engine.optimizer.state) == len(list(model.parameters()))


def test_a_tensor_that_nothing_initialises_is_refused():
    model = on_meta(lambda: nn.Sequential(nn.Linear(2, 2)))
    model.scale = nn.Parameter(torch.ones(2, device="meta"))
    with pytest.raises(auto.MeshpassError, match="scale is on the meta device, and no initialiser"):
        engine_for(model).state_dict()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_from_a_hugging_face_folder_to_a_checkpoint_to_from_pretrained(tmp_path, name):
    real = MODELS[name]()
    real.save_pretrained(tmp_path / "published", max_shard_size="4KB")

    def run():
        engine = engine_for(on_meta(MODELS[name]), STAGE_3, weights=tmp_path / "published")
        result = trained(engine, name)
        engine.save(tmp_path / "checkpoint")
        return result

    losses, weights = simulate(run, 2)[0]
    torch.testing.assert_close((losses, weights), trained(engine_for(real), name), rtol=1e-5, atol=1e-5)
    export_weights(tmp_path / "checkpoint", tmp_path / "tuned")
    tuned = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    torch.testing.assert_close(dict(tuned.state_dict()), weights, rtol=0, atol=0)


def test_weights_that_do_not_fit_are_refused_and_a_new_head_is_announced(tmp_path):
    def make():
        return on_meta(lambda: nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)))

    file = tmp_path / "weights.safetensors"
    save_file({"0.weight": torch.ones(2, 2)}, file)
    with pytest.warns(auto.MeshpassWarning, match="no tensor for 1.weight; they start untrained"):
        assert engine_for(make(), weights=file).state_dict()["0.weight"].sum() == 4
    with pytest.raises(auto.CheckpointError, match="no tensor for 1.weight"):
        auto.Engine(make().requires_grad_(False), weights=file)
    save_file({"0.weight": torch.ones(3, 2)}, file)
    with pytest.raises(auto.CheckpointError, match=r"shape \[3, 2\], but 0.weight has \[2, 2\]"):
        engine_for(make(), weights=file)
    with pytest.raises(auto.CheckpointError, match="cannot be read as safetensors"):
        engine_for(make(), weights=tmp_path / "absent")


@pytest.mark.filterwarnings("ignore:weights has no tensor")
def test_a_lora_fine_tune_of_a_meta_model_saves_just_its_adapters(tmp_path):
    def with_adapters(model):
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))

    def make():
        return engine_for(with_adapters(on_meta(MODELS["llama"])), STAGE_3, weights=tmp_path / "published")

    (base := MODELS["llama"]()).save_pretrained(tmp_path / "published")
    untuned = base(**batches("llama", 4)[0]).loss.item()

    def run():
        engine = make()
        first, result = engine.state_dict(), trained(engine, "llama")
        engine.save(tmp_path / "adapters", trainable_only=True)
        resumed = make()
        resumed.load(tmp_path / "adapters")
        torch.testing.assert_close(resumed.state_dict(), result[1], rtol=0, atol=0)
        return first, result, engine.state_dict(trainable_only=True)

    first, (losses, weights), adapters = simulate(run, 2)[0]
    assert losses[0] == pytest.approx(untuned, abs=1e-6)
    (plain := with_adapters(base)).load_state_dict(first)
    torch.testing.assert_close((losses, weights), trained(engine_for(plain), "llama"), rtol=1e-5, atol=1e-5)
    stored = load_file(export_weights(tmp_path / "adapters", tmp_path / "adapters.safetensors"))
    assert len(stored) == 8 and all("lora_" in key for key in stored)
    torch.testing.assert_close(stored, adapters, rtol=0, atol=0)


def test_a_stored_tensor_is_not_taken_for_another_whose_name_ends_alike(tmp_path):
    model = nn.ModuleDict({"norm": nn.RMSNorm(2), "new": nn.ModuleDict({"norm": nn.RMSNorm(2)})})
    save_file({"norm.weight": torch.zeros(2)}, tmp_path / "weights.safetensors")
    with pytest.warns(auto.MeshpassWarning, match="no tensor for new.norm.weight"):
        state = auto.Engine(model, weights=tmp_path).state_dict()
    assert [tensor.sum() for tensor in state.values()] == [0, 2]
