"""Context parallelism with the other plugins, and on transformers' models."""

import pytest
import torch
from tiny_models import MODELS, SIZES, VOCAB, hf

from meshpass import auto
from meshpass.testing import assert_equals_reference, simulate

sweep = pytest.mark.sweep
MODES = ("heads", "gather", "ring")
LENGTH = 13
COMMON = {"vocab_size": VOCAB, "num_key_value_heads": 2, "use_cache": False, **SIZES}
FAMILIES = MODELS | {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**COMMON)),
    "one layer": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**COMMON | {"num_hidden_layers": 1})),
    "mistral": lambda: hf.MistralForCausalLM(hf.MistralConfig(sliding_window=4, **COMMON)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(sliding_window=4, head_dim=4, **COMMON)),
    "bloom": lambda: hf.BloomForCausalLM(hf.BloomConfig(vocab_size=VOCAB, hidden_size=16, n_head=4)),
    "bart": lambda: hf.BartForConditionalGeneration(
        hf.BartConfig(
            vocab_size=VOCAB,
            d_model=16,
            dropout=0.0,
            **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in BART_SIZES.items()},
        )
    ),
}
BART_SIZES = {"layers": 1, "attention_heads": 4, "ffn_dim": 24}


def job(name, attention=None, dtype=torch.float64):
    """The grouped matmul has no float64 kernel, and eager attention's float32 softmax no room for its lowest number."""

    def make():
        model = FAMILIES[name]().to(torch.float32 if name == "mixtral" or attention == "eager" else dtype).train()
        if attention:
            model.set_attn_implementation(attention)
        return model, None, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    return make


def text(*lengths, packed=False):
    """Rows that are padded on either side, or that each hold several documents."""
    generator, made = torch.Generator().manual_seed(1), []
    for length in lengths:
        ids, positions = torch.randint(3, VOCAB, (4, length), generator=generator), torch.arange(length)
        mask = torch.stack([positions >= 0, positions < 3, positions >= 2, positions < length - 2])
        more = {"position_ids": positions % torch.tensor([[3], [5], [7], [99]])} if packed else {}
        more = more or {"attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        made.append({"input_ids": ids, "labels": ids, **more})
    return made


def spread(mode, strategy=None, ranks=2):
    mesh = {**(strategy or {}).get("mesh", {}), "cp": ranks}
    return {**(strategy or {}), "mesh": mesh, "context": {"mode": mode}}, torch.Size(mesh.values()).numel()


def notes(make, data, strategy, ranks):
    """These models compute their norms and losses in float32."""
    plan = assert_equals_reference(make, data, strategy, ranks=ranks, tolerance=1e-5)
    return [note for note in plan.compiled.notes if note.startswith("context")]


def cases(*columns, quick=()):
    rows = [()]
    for column in columns:
        rows = [(*row, entry) for row in rows for entry in column]
    return [pytest.param(*row, marks=() if row in quick else sweep) for row in rows]


@pytest.mark.parametrize(
    ("name", "attention", "mode"),
    cases(["llama", "mistral", "gpt2", "bert", "bart"], ["sdpa", "eager"], MODES, quick={("mistral", "eager", "ring")}),
)
def test_transformers_models_take_each_mode_and_gather_nothing_else(name, attention, mode):
    (note,) = notes(job(name, attention), text(LENGTH, LENGTH), *spread(mode))
    assert note.endswith(f"by {mode}")


@sweep
@pytest.mark.parametrize(("name", "attention"), [("t5", "sdpa"), ("t5", "eager"), ("gemma2", "eager")])
def test_trained_biases_and_capped_scores_are_split_by_rows(name, attention):
    found = notes(job(name, attention), text(LENGTH, LENGTH), *spread("ring"))
    assert any("a rank's rows" in note for note in found) and all("attention op" in note for note in found)


@sweep
def test_a_model_with_an_autograd_function():
    assert notes(job("bloom", "eager"), text(LENGTH, LENGTH), *spread("ring")) == [
        "context: 2 attention ops over 2 ranks by ring"
    ]


@sweep
@pytest.mark.parametrize("mode", MODES)
def test_packed_documents_of_changing_length(mode):
    assert len(notes(job("one layer"), text(LENGTH, 10, 16, 11, packed=True), *spread(mode, ranks=3))) == 1


STRATEGIES = {
    "stage 1": {"mesh": {"dp": 2}, "sharding": {"stage": 1}, "accumulate_steps": 2},
    "stage 2": {"sharding": {"stage": 2}, "max_grad_norm": 0.5},
    "stage 3, recomputed": {"sharding": {"stage": 3}, "recompute": {}},
    "selective": {"recompute": {"mode": "selective"}},
    "tensor": {"mesh": {"mp": 2}, "mpu": {}},
    "sequence": {"mesh": {"mp": 2}, "mpu": {"sequence_parallel": True}},
    "pipeline": {"mesh": {"pp": 2}, "pipeline": {}, "accumulate_steps": 2},
    "zero bubble": {"mesh": {"pp": 2}, "pipeline": {"schedule_mode": "ZBH1"}, "accumulate_steps": 3, "recompute": {}},
    "experts": {"mesh": {"ep": 2}, "expert": {}},
}


@pytest.mark.parametrize(("name", "mode"), cases(STRATEGIES, MODES))
def test_with_other_plugins(name, mode):
    make = job("mixtral" if name == "experts" else "llama" if "pipeline" in STRATEGIES[name] else "one layer")
    (note,) = notes(make, text(LENGTH, LENGTH), *spread(mode, STRATEGIES[name]))
    assert note.endswith(f"by {mode}")


@sweep
@pytest.mark.parametrize("mode", ["heads", "ring"])
def test_with_inductor(mode):
    assert len(notes(job("one layer"), text(LENGTH, LENGTH), *spread(mode, {"inductor": {}}))) == 1


@sweep
def test_with_most_of_them_on_eight_ranks():
    strategy = {"mesh": {"pp": 2, "mp": 2}, "pipeline": {}, "mpu": {}, "recompute": {}, "sharding": {"stage": 2}}
    assert (
        len(notes(job("llama", "eager"), text(LENGTH, 10, 9), *spread("ring", strategy | {"accumulate_steps": 2}))) == 1
    )


@pytest.mark.parametrize(("level", "mode"), cases(["o1", "o2"], MODES))
def test_attention_runs_and_travels_in_low_precision(level, mode):
    def train(strategy):
        torch.manual_seed(0)
        engine, data = auto.Engine(*job("one layer", dtype=torch.float32)(), strategy=strategy), text(LENGTH, LENGTH)
        logs = [(engine.step(batch), engine.logs["grad_norm"].clone()) for batch in data]
        return logs, engine.plan(data[0]).global_program

    logs, program = simulate(train, 2, (spread(mode, {"amp": {"level": level}})[0],))[0]
    assert {op[name].dtype for op in program.find("context.attend") for name in ("query", "key")} == {torch.bfloat16}
    torch.testing.assert_close(logs, train({})[0], rtol=2e-2, atol=0, check_dtype=False)


@sweep
def test_a_checkpoint_loads_under_another_strategy(tmp_path):
    data, sharded = text(LENGTH, LENGTH), spread("ring", {"sharding": {"stage": 3}})[0]

    def train(folder, first, second):
        torch.manual_seed(0)
        engine = auto.Engine(*job("one layer")(), strategy=first)
        engine.step(data[0])
        engine.save(tmp_path / folder)
        resumed = auto.Engine(*job("one layer")(), strategy=second)
        resumed.load(tmp_path / folder)
        return [(one.step(data[1]), one.state_dict()) for one in (engine, resumed)]

    for args in (("from", sharded, {"mesh": {"mp": 2}, "mpu": {}}), ("to", {}, sharded)):
        for unbroken, resumed in simulate(train, 2, args):
            torch.testing.assert_close(resumed, unbroken, rtol=1e-5, atol=1e-5)


@sweep
def test_verify_agrees_and_explain_shows_the_ring():
    (batch,), strategy = text(LENGTH), spread("ring")[0]
    explained = auto.Engine(*job("one layer")(), strategy=strategy).plan(batch).explain()
    assert "shift cp" in explained and "over 2 ranks by ring" in explained
    assert auto.verify(*job("one layer")(), batch, strategy).ok
