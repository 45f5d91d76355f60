"""`unpad` and `fusion` with the other plugins, on transformers' models, and in the user's own loop."""

import pytest
import torch
from padded_models import job, padded_batch
from tiny_models import SIZES, TOLERANCE, hf
from tiny_models import batches as text
from tiny_models import job as family

from meshpass import auto
from meshpass.testing import assert_equals_reference, simulate, this_rank

LESS = {"unpad": {}, "fusion": {"block_rows": 8}}
sweep = pytest.mark.sweep


def kinds(plan):
    return {op.kind.partition(".")[2] for op in plan.global_program.ops if op.kind.startswith("meshpass_")}


@pytest.mark.parametrize("name", ["llama", *(pytest.param(n, marks=sweep) for n in ("gpt2", "bert", "t5", "encoder"))])
def test_model_families(name):
    plan = assert_equals_reference(family(name), text(name, count=2), LESS, ranks=2, tolerance=TOLERANCE[name])
    assert {"select", "summed_loss"} <= kinds(plan) and "skips padding" in str(plan)
    assert "keeps all rows" not in str(plan)


@sweep
def test_on_real_ranks():
    batches = [padded_batch(seed, 5, length) for seed, length in enumerate((7, 9, 6))]
    assert_equals_reference(job(), batches, LESS | {"sharding": {"stage": 3}}, ranks=2, real=True)


def test_experts_get_only_live_rows():
    strategy = LESS | {"mesh": {"ep": 2}, "expert": {}}
    plan = assert_equals_reference(family("mixtral"), text("mixtral", count=2), strategy, ranks=2, tolerance=1e-5)
    before_each_dispatch = plan.global_program.find("expert.sort")[::2]
    assert ["live" in str(op.operands[0].shape) for op in before_each_dispatch] == [True, True]


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=sweep)])
def test_under_amp_they_differ_by_rounding(dtype):
    def train(strategy):
        torch.manual_seed(0)
        engine = auto.Engine(*job(loss="weighted", layers=1, dtype=torch.float32)(), strategy=strategy)
        made = [(engine.step(padded_batch(seed)), engine.logs["grad_norm"]) for seed in range(2)]
        return made, engine.plan(padded_batch(0))

    found, plan = simulate(train, 2, (LESS | {"amp": {"dtype": dtype, "level": "o2"}},))[0]
    (loss,) = plan.global_program.find("meshpass_fusion.summed_loss")
    assert (loss["weight"].dtype, loss["classes"].dtype) == (getattr(torch, dtype), torch.float32)
    torch.testing.assert_close(found, train({})[0], rtol=2e-2, atol=0, check_dtype=False)


@sweep
def test_inductor_takes_the_packed_rows():
    batches = [padded_batch(seed) for seed in range(3)]
    batches[2]["targets"][:] = -100
    batches[2]["targets"][0, 1] = 3
    plan = assert_equals_reference(job(layers=1), batches, LESS | {"inductor": {}}, ranks=1)
    assert any("live" in repr(graph._symbols) for graph in plan._code_of(plan.program(0)).graphs)


def test_in_the_users_own_loop_with_shares_of_their_own_length():
    def batch(step, rank):
        return {key: entry[:, : 8 - rank] for key, entry in text("llama", 3, 4)[2 * step + rank].items()}

    def make():
        torch.manual_seed(0)
        return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=4096, **SIZES)).double()

    def loop():
        model = make()
        model, optimizer = auto.parallelize(model, torch.optim.SGD(model.parameters(), 0.1), {"unpad": {}})
        for step in (0, 1, 0, 1, 0):
            model(**batch(step, this_rank()), use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.module.state_dict(), kinds(auto.engine_of(model)._stepper.last_plan)

    plain = make()
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for step in (0, 1, 0, 1, 0):
        (sum(plain(**batch(step, rank)).loss for rank in range(2)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    state, used = simulate(loop, 2)[0]
    assert {"attend", "summed_loss"} <= used
    torch.testing.assert_close(state, plain.state_dict(), rtol=1e-5, atol=1e-5)


@sweep
def test_shares_of_their_own_length_in_the_engine():
    def train(strategy, local):
        torch.manual_seed(0)
        engine, whole = auto.Engine(*job("no mask", layers=1)(), strategy=strategy), padded_batch(5, 6)
        whole["targets"][3:, 5:] = -100
        own = (
            {key: entry[3 * this_rank() :][:3, : 7 - 2 * this_rank()] for key, entry in whole.items()}
            if local
            else whole
        )
        return [engine.step(own, local=local) for _ in range(2)]

    torch.testing.assert_close(simulate(train, 2, (LESS, True))[0], train({}, False))


def test_verify_and_explain_follow_them():
    report = auto.verify(*job(layers=1)(), padded_batch(0), LESS)
    assert report.ok, report
    plan = auto.Engine(*job(layers=1)(), strategy=LESS | {"mesh": {"dp": 2}}).plan(padded_batch(0), cluster="h100")
    assert plan.estimate.peak_bytes > 0 and "skips padding" in plan.explain() + str(plan)


@sweep
def test_trls_fused_head_gets_only_the_labelled_rows():
    from trl.trainer.utils import add_fused_lm_head

    def make():
        model, loss, optimizer = family("llama")()
        add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
        return model, loss, optimizer

    batches = [batch | {"fused_lm_head": True} for batch in text("llama", count=2)]
    plan = assert_equals_reference(make, batches, LESS, ranks=2, tolerance=1e-5)
    assert "keeps all rows" not in str(plan) and "live" in str(plan.global_program.find("function")[0].results[0].shape)


def test_a_weight_of_zero_that_the_script_trains_gets_its_gradient():
    class Weighed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)

        def forward(self, ids, weights):
            each = torch.nn.functional.cross_entropy(self.head(self.embed(ids)).mT, ids, reduction="none")
            return (each * weights).sum()

    model, ids, weights = Weighed(), torch.randint(9, (2, 5)), (torch.rand(2, 5) < 0.5).float().requires_grad_()
    (expected,) = torch.autograd.grad(model(ids, weights), weights)
    auto.parallelize(model, torch.optim.SGD(model.parameters(), 0.1), LESS)[0](ids, weights).backward()
    torch.testing.assert_close(weights.grad, expected)


def test_a_planner_chooses_around_them():
    strategy = LESS | {"planner": {"cluster": "h100", "compiles": 1}}
    plan = assert_equals_reference(job(layers=1), [padded_batch(0, 8)], strategy, ranks=2)
    assert "select" in kinds(plan)
