"""The logged numbers of a trainer under Meshpass are those of the same script in one process."""

import os

import pytest
import torch
import torch.distributed as dist
import transformers
from datasets import Dataset
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from tiny_models import save_tiny_llama
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from meshpass import auto
from meshpass_transformers import parallelize

STAGE_3 = {"sharding": {"stage": 3}}
TEXTS = [" ".join("abcdefg"[(row * place) % 7] for place in range(3 + row * 5 % 7)) for row in range(16)]
COMPARED = ("loss", "grad_norm", "eval_loss", "eval_right", "mean_token_accuracy", "num_tokens", "rewards/margins")


def settings(output, shares, **changes):
    common = {"max_steps": 4, "logging_steps": 1, "use_cpu": True, "learning_rate": 3e-3, "adam_epsilon": 1e-4}
    sizes = {"per_device_train_batch_size": 4 // shares, "per_device_eval_batch_size": 4 // shares}
    quiet = {"disable_tqdm": True, "save_strategy": "no", "report_to": []}
    return {"output_dir": str(output), **common, **sizes, **quiet, **changes}


def language_modelling(wrap, folder, output, shares, resume=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    data = [tokenizer(text) for text in TEXTS]
    saving = {
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 1,
        "save_total_limit": 3,
    }
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = wrap(transformers.Trainer)(
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        transformers.TrainingArguments(**settings(output, shares, gradient_accumulation_steps=2, **saving, **best)),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        data,
        data[:8],
        compute_metrics=lambda found: {
            "right": (found.predictions.argmax(-1) == found.label_ids)[found.label_ids >= 0].mean()
        },
    )
    trainer.train(resume)
    return trainer


def translation(wrap, folder, output, shares):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": len(tokenizer)}
    config = transformers.T5Config(
        **sizes, dropout_rate=0.0, pad_token_id=tokenizer.pad_token_id, decoder_start_token_id=0
    )
    data = [{**tokenizer(text), "labels": tokenizer(text[3:])["input_ids"]} for text in TEXTS]
    generating = {
        "predict_with_generate": True,
        "generation_max_length": 4,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "eval_on_start": True,
    }
    trainer = wrap(transformers.Seq2SeqTrainer)(
        transformers.T5ForConditionalGeneration(config),
        transformers.Seq2SeqTrainingArguments(**settings(output, shares, **generating)),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        data,
        data[:4],
        compute_metrics=lambda found: {"right": found.predictions.sum()},
    )
    trainer.train()
    return trainer


def lora_sft(wrap, folder, output, shares, bf16=False):
    transformers.set_seed(0)
    args = SFTConfig(**settings(output, shares, bf16=bf16, gradient_checkpointing=True))
    data = Dataset.from_dict({"text": TEXTS})
    trainer = wrap(SFTTrainer)(str(folder), args, train_dataset=data, peft_config=LoraConfig(r=2))
    trainer.train()
    return trainer


def lora_dpo(wrap, folder, output, shares):
    transformers.set_seed(0)
    pairs = Dataset.from_list(
        [{"prompt": "a b", "chosen": f" {text}", "rejected": f" {text[::-1]} c"} for text in TEXTS]
    )
    args = DPOConfig(**settings(output, shares, bf16=False))
    trainer = wrap(DPOTrainer)(str(folder), args=args, train_dataset=pairs, peft_config=LoraConfig(r=2))
    trainer.train()
    return trainer


class Subclass(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch=num_items_in_batch)


def tagging_in_a_subclass(wrap, folder, output, shares):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), **sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    model = transformers.BertForTokenClassification(config)
    data = [{**row, "labels": [token % 2 for token in row["input_ids"]]} for row in map(tokenizer, TEXTS)]
    args = transformers.TrainingArguments(**settings(output, shares))
    trainer = wrap(Subclass)(model, args, transformers.DataCollatorForTokenClassification(tokenizer), data)
    trainer.train()
    return trainer


def adapted(config, wrap, folder, output, shares):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    model = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    args = transformers.TrainingArguments(**settings(output, shares))
    trainer = wrap(transformers.Trainer)(model, args, collator, list(map(tokenizer, TEXTS)))
    trainer.train()
    return trainer


def lora_with_whole_modules(*args):
    return adapted(LoraConfig(task_type="CAUSAL_LM", r=2, modules_to_save=["norm"]), *args)


def prompt_tuning(*args):
    return adapted(PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), *args)


def logged(trainer):
    trainer.save_model(os.path.join(trainer.args.output_dir, "final"))
    return [{key: float(entry[key]) for key in COMPARED if key in entry} for entry in trainer.state.log_history]


def on_ranks(jobs, folder, output):
    found = []
    for number, (job, strategy, shares) in enumerate(jobs):
        wrap = lambda kind, strategy=strategy: parallelize(kind, strategy)  # noqa: E731
        found.append(logged(job(wrap, folder, output / str(number), shares)))
        if job is language_modelling:
            dist.barrier()
            earlier = str(output / str(number) / "checkpoint-3")
            resumed = logged(job(wrap, folder, output / f"resumed-{number}", shares, earlier))
            assert resumed[-3:-1] == found[-1][-3:-1]
    return found


def saved_weights(folder, base):
    if (folder / "adapter_config.json").exists():
        return PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), folder).state_dict()
    kind = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(transformers, kind).from_pretrained(folder).state_dict()


def assert_as_in_one_process(jobs, tmp_path):
    folder = save_tiny_llama(tmp_path / "model")
    found = auto.launch(on_ranks, 2, (jobs, folder, tmp_path))[0]
    for number, (job, _, _) in enumerate(jobs):
        plain = tmp_path / f"plain-{number}"
        expected = logged(job(lambda kind: kind, folder, plain, 1))
        for ours, theirs in zip(found[number], expected, strict=True):
            assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6), job.__name__
        assert sorted(os.listdir(tmp_path / str(number))) == sorted(os.listdir(plain))
        torch.testing.assert_close(*(saved_weights(one / "final", folder) for one in (tmp_path / str(number), plain)))


def test_sft_a_subclass_and_peft_under_stage_3(tmp_path):
    jobs = lora_sft, tagging_in_a_subclass, lora_with_whole_modules
    assert_as_in_one_process([(job, STAGE_3, 2) for job in jobs], tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("job", "strategy", "shares"),
    [
        (language_modelling, STAGE_3, 2),
        (language_modelling, None, 2),
        (language_modelling, {"mesh": {"pp": 2}, "pipeline": {}, "accumulate_steps": 2}, 1),
        (language_modelling, {"mesh": {"mp": 2}, "mpu": {}}, 1),
        (translation, STAGE_3, 2),
        (lora_sft, {"mesh": {"mp": 2}, "mpu": {}}, 1),
        (lora_dpo, STAGE_3, 2),
        (prompt_tuning, STAGE_3, 2),
    ],
)
def test_other_trainers_and_strategies(job, strategy, shares, tmp_path):
    assert_as_in_one_process([(job, strategy, shares)], tmp_path)


@pytest.mark.sweep
def test_dpo_with_checkpointing_stops_compiling(tmp_path):
    trainer = lora_dpo(parallelize, save_tiny_llama(tmp_path / "model"), tmp_path, 1)
    exports = trainer.engine.parts.stepper.capturer.exports
    trainer.train()
    assert trainer.engine.parts.stepper.capturer.exports == exports


@pytest.mark.sweep
def test_bf16_is_the_trainers_own_autocast(tmp_path):
    folder = save_tiny_llama(tmp_path / "model")
    ours, theirs = (lora_sft(wrap, folder, tmp_path, 1, bf16=True) for wrap in (parallelize, lambda kind: kind))
    products = ours.engine.parts.stepper.last_plan.global_program.find("aten.linear")
    assert {op.result.dtype for op in products} == {torch.bfloat16}
    assert logged(ours)[0] == pytest.approx(logged(theirs)[0], rel=torch.finfo(torch.bfloat16).eps)


def test_torch_compile_is_refused_with_the_way_that_works(tmp_path):
    args = transformers.TrainingArguments(**settings(tmp_path, 1))
    args.torch_compile = True
    with pytest.raises(auto.StrategyError, match="inductor section"):
        parallelize(transformers.Trainer)(torch.nn.Linear(2, 2), args)
