"""`verify` on real model families, under the bundled plugins."""

import pytest
import tiny_models
import torch
import transformers as hf

from meshpass import auto
from meshpass.hooks.registry import available_plugins
from meshpass.plugin import Builder, PostPass, PrePass, RankBuilder, Role, hookimpl
from meshpass.testing import only_plugins

EVERYTHING = {
    "mesh": {"pp": 2, "dp": 2, "mp": 2},
    "accumulate_steps": 2,
    "max_grad_norm": 1.0,
    **{section: {} for section in ("pipeline", "mpu", "recompute")},
    "sharding": {"stage": 3},
}


def gpt2_with_dropout():
    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=23, n_embd=16, n_layer=2, n_head=4, n_positions=8, bos_token_id=0, eos_token_id=0)
    model = hf.GPT2LMHeadModel(config)
    return model, None, torch.optim.AdamW(model.parameters()), tiny_models.batches("gpt2", size=4)[0]


def with_fault(hook, fault):
    faulty = type("Faulty", (), {hook: hookimpl(lambda self: [fault])})()
    return only_plugins(**{info.name: info.load() for info in available_plugins()}, faulty=faulty)


def test_every_plugin_at_once_with_dropout():
    report = auto.verify(*gpt2_with_dropout(), EVERYTHING)
    assert report.ok and report.precision is torch.float32, report


def test_a_joined_weight_that_is_split_by_heads_is_read_whole():
    report = auto.verify(*gpt2_with_dropout(), {"mesh": {"mp": 2}, "mpu": {}})
    assert report.ok, report


def test_overflowing_steps_are_passed_over_and_a_skipped_unscale_is_found():
    class Forget(PrePass):
        name, when, after = "forget", "step", ("amp.scaling",)

        def apply(self, program, context):
            program.find("update")[0].set_args(scale=None)

    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 3))
    job = model, torch.nn.MSELoss(), torch.optim.AdamW(model.parameters()), (torch.randn(8, 4), 90 * torch.randn(8, 3))
    strategy = {"amp": {"dtype": "float16", "level": "o2"}, "sharding": {"stage": 1}}
    report = auto.verify(*job, strategy)
    assert report.ok and report.precision is torch.float16 and "updates were skipped" in str(report), report
    with with_fault("meshpass_pre_passes", Forget()):
        report = auto.verify(*job, strategy)
    assert (report.failed_pass, report.op) == ("forget", "update") and "times the reference's" in str(report)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_fault_on_packed_rows_is_traced_to_its_op(micro_batches):
    class Swap(PrePass):
        name, after = "swap", ("unpad",)

        def apply(self, program, context):
            (op,) = program.find("aten.tanh")
            op.result.replace_uses(Builder(program).before(op).call(torch.ops.aten.sigmoid.default, op["self"]))
            program.erase(op)

    def loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    labels = torch.randint(3, (4, 6)).masked_fill(torch.arange(6) > torch.arange(4)[:, None], -100)
    job = model, loss, torch.optim.AdamW(model.parameters()), (torch.randn(4, 6, 4), labels)
    with with_fault("meshpass_pre_passes", Swap()):
        report = auto.verify(*job, {"unpad": {}, "accumulate_steps": micro_batches})
    assert (report.failed_pass, report.op) == ("swap", "aten.sigmoid"), report


def test_the_planners_choice_is_what_is_verified():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 3))
    job = model, torch.nn.MSELoss(), torch.optim.AdamW(model.parameters()), (torch.randn(8, 4), torch.randn(8, 3))
    report = auto.verify(*job, {"planner": {"cluster": "h100", "compiles": 1}}, ranks=4)
    assert report.ok and report.ranks == 4 and "resolved to {'mesh'" in str(report), report


@pytest.mark.sweep
def test_a_fault_among_all_the_plugins_is_found():
    class Unsummed(PostPass):
        name, before = "unsummed", ("overlap",)

        def apply(self, program, context):
            for op in program.find("all_reduce"):
                if op.origin.module.startswith("transformer.h.1.mlp") and op.role is Role.FORWARD:
                    op.result.replace_uses(RankBuilder(program).before(op).alias(op.operands[0], op.result.layout))
                    program.erase(op)

    with with_fault("meshpass_post_passes", Unsummed()):
        report = auto.verify(*gpt2_with_dropout(), {**EVERYTHING, "rng": "exact"})
    assert report.failed_pass == "unsummed" and "in transformer.h.1.mlp.dropout at" in report.source, report


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::meshpass.auto.MeshpassWarning")
@pytest.mark.parametrize("amp", [None, ("bfloat16", "o1"), ("float16", "o2"), ("bfloat16", "o3")], ids=str)
@pytest.mark.parametrize("name", tiny_models.MODELS)
def test_no_false_alarm_on_any_family(name, amp):
    torch.manual_seed(0)
    model, batch = tiny_models.MODELS[name]().train(), tiny_models.batches(name)[0]
    batch = {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in batch.items()}
    strategy = {"sharding": {"stage": 2}} | ({"amp": {"dtype": amp[0], "level": amp[1]}} if amp else {})
    report = auto.verify(model, None, torch.optim.AdamW(model.parameters()), batch, strategy)
    assert report.ok, report
