"""Losses and batches that break data-parallel trainers, each against one plain process."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from small_jobs import Custom, batch, batches, job, kinds, regression, sgd
from torch import nn

from meshpass import auto
from meshpass.testing import assert_equals_reference, simulate

pytestmark = pytest.mark.filterwarnings("error::meshpass.errors.MeshpassWarning")
GATHERS = "needs the samples of all ranks"


def test_two_real_ranks_equal_one_process():
    assert_equals_reference(
        regression, batches(8, 5, 1), {"accumulate_steps": 3, "max_grad_norm": 0.1}, ranks=2, real=True
    )


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("micro_batches", [1, 3])
def test_short_batches_lose_and_repeat_no_sample(ranks, micro_batches):
    assert_equals_reference(regression, batches(8, 5, 1), {"accumulate_steps": micro_batches}, ranks=ranks)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda total: total + 10, 55),
        (lambda total: (total - 20).relu(), 25),
        (lambda total: (total - 50).abs(), 5),
        (lambda total: total.clamp(max=40), 40),
        (lambda total: 90 / total, 2),
        (lambda total: (total / 10).long(), 4),
    ],
    ids=["add", "relu", "abs", "clamp", "reciprocal", "round"],
)
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_nothing_non_linear_sees_a_partial_sum(function, expected, micro_batches):
    def forward(self, x):
        auto.fetch(function((x * self.one).sum()), "value")
        return (x * self.one).mean()

    def run():
        model = Custom(forward, one=nn.Parameter(torch.ones(())))
        engine = auto.Engine(*sgd(model), strategy={"accumulate_steps": micro_batches})
        engine.step(torch.arange(10.0).double())
        return engine.logs["value"].item()

    assert simulate(run, 2) == [expected] * 2


@pytest.mark.parametrize(("ranks", "micro_batches"), [(2, 1), (1, 2), (4, 1), (2, 4)])
def test_ignored_tokens_weigh_nothing_wherever_they_fall(ranks, micro_batches):
    losses = torch.tensor([4.0, 9, 9, 9, 1, 1, 1, 9]).double()
    labels = torch.tensor([0, -100, -100, -100, 0, 0, 0, -100])

    def run():
        model = Custom(lambda self, x: x * self.one, one=nn.Parameter(torch.ones(())))
        engine = auto.Engine(*sgd(model, F.nll_loss), strategy={"accumulate_steps": micro_batches})
        return engine.step((-losses[:, None].expand(8, 2), labels)).item()

    assert simulate(run, ranks) == [1.75] * ranks


LOSSES = {
    "sum": lambda m, x, y: F.mse_loss(m.b(x), y, reduction="sum"),
    "masked mean": lambda m, x, y: ((m.b(x) - y).square() * (y > 0)).sum() / (y > 0).sum(),
    "over the batch size": lambda m, x, y: (m.b(x) - y).square().sum() / x.shape[0],
    "plus a number": lambda m, x, y: 3 - (m.b(x) * y).mean() + 10,
    "weight penalty": lambda m, x, y: F.l1_loss(m.b(x), y) + 0.1 * m.b.weight.square().sum(),
    "learnt weighting": lambda m, x, y: F.mse_loss(m.b(x), y) * m.a.bias[0].exp() - m.a.bias[0],
    "weighted by position": lambda m, x, y: ((m.b(x) - y).square().sum(1) * torch.arange(len(x))).mean(),
    "inputs mixed first": lambda m, x, y: F.mse_loss(m.b(0.7 * x + 0.3 * x.flip(0) - x.mean(0)), y),
    "class weights": lambda m, x, y: F.cross_entropy(m.b(x), y.argmax(1), torch.tensor([1.0, 2, 5]).double()),
    "batch second": lambda m, x, y: (m.a(x.expand(2, -1, -1)).flatten(0, 1).tanh()).mean(),
    "a weight for each sample": lambda m, x, y: F.mse_loss(m.b(x + torch.cat([m.a.weight, m.b.weight])), y),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("micro_batches", [1, 3])
def test_losses_that_are_sums_are_exact(name, micro_batches):
    with pytest.warns(auto.MeshpassWarning, match=GATHERS) if name == "inputs mixed first" else nullcontext():
        assert_equals_reference(job(LOSSES[name]), batches(7, 7), {"accumulate_steps": micro_batches}, ranks=2)


def test_a_new_length_gets_a_program_and_an_old_one_reuses_its_own():
    def make():
        return sgd(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)), lambda s, t: F.cross_entropy(s.mT, t))

    tokens = [torch.randint(9, (4, length)) for length in (16, 17, 9, 16)]
    assert_equals_reference(make, [(t, t) for t in tokens], ranks=2)
    engine, plans = auto.Engine(*make()), []
    for t in tokens:
        engine.step((t, t))
        plans.append(engine.plan((t, t)))
    assert plans[3] is plans[0]
    assert len(set(plans)) == 3


def test_unused_and_frozen_layers_stay_bit_equal_and_get_no_optimizer_state():
    def run():
        model = Custom(lambda m, x: m.b(m.frozen(x)), b=nn.Linear(4, 3), frozen=nn.Linear(4, 4), unused=nn.Linear(2, 2))
        model.double().frozen.requires_grad_(False)
        model.unused.weight.grad = torch.ones(2, 2).double()
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
        engine = auto.Engine(model, F.mse_loss, optimizer)
        before = engine.state_dict()
        for one in batches():
            engine.step(one)
        changed = {name for name, tensor in engine.state_dict().items() if not torch.equal(tensor, before[name])}
        return changed, {name for name, p in model.named_parameters() if p in optimizer.state}

    assert simulate(run, 2) == [({"b.weight", "b.bias"},) * 2] * 2


def test_batch_norm_uses_the_whole_batch():
    def make():
        return sgd(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3), nn.BatchNorm1d(3)), F.mse_loss)

    def run():
        model, loss, optimizer = make()
        x = torch.tensor([-1.0, 1, 9, 11]).double()[:, None].expand(4, 4)
        auto.Engine(model, loss, optimizer).step((x, x[:, :3]))
        return model[0].running_mean.tolist()

    assert simulate(run, 2) == [[0.5] * 4] * 2
    assert_equals_reference(make, batches(5, 5, 5), ranks=4)


def contrastive(model, x, y):
    return F.cross_entropy(model.b(x) @ model.b(model.a(x)).T, torch.arange(len(x)))


def test_in_batch_negatives_come_from_the_whole_batch():
    with pytest.warns(auto.MeshpassWarning, match=GATHERS):
        assert_equals_reference(job(contrastive), batches(), ranks=2)


@pytest.mark.parametrize("size", [6, 8])
def test_micro_batches_that_mix_samples_equal_plain_accumulation_with_one_warning(size):
    make = job(lambda m, x, y: contrastive(m, m.norm(auto.fetch(m.a(x), "rows")), y), norm=lambda: nn.BatchNorm1d(4))
    torch.manual_seed(0)
    model, _, optimizer = make()
    for x, y in batches(size, size):
        optimizer.zero_grad()
        rows = model.a(x)
        for piece in x.chunk(3):
            (model(piece, y) * len(piece) / size).backward()
        optimizer.step()

    def run():
        torch.manual_seed(0)
        engine = auto.Engine(*make(), strategy={"accumulate_steps": 3})
        for one in batches(size, size):
            engine.step(one)
        return engine.state_dict(), engine.logs["rows"]

    with pytest.warns(auto.MeshpassWarning, match=r"batch_norm.* in norm at .*test_data_parallel.py") as caught:
        results = simulate(run, 2)
    assert len(caught) == 2  # One for each rank.
    torch.testing.assert_close(results, [(dict(model.state_dict()), rows.detach())] * 2, rtol=1e-9, atol=1e-9)


def test_buffers_and_fetched_values_are_the_whole_batchs_under_micro_batches():
    def forward(model, x, y):
        hidden = auto.fetch(model.a(x), "hidden")
        auto.fetch((hidden[:, 0] > 0).double().mean(), "share")
        model.average.mul_(0.9).add_(hidden.detach().mean(0).square(), alpha=0.1)
        model.calls += 1
        return F.mse_loss(model.b(hidden), y) * model.calls

    make = job(forward, average=lambda: torch.zeros(4), calls=lambda: torch.zeros(()))
    assert_equals_reference(make, batches(7, 7, 7), {"accumulate_steps": 3}, ranks=2)

    def run():
        engine = auto.Engine(*make(), strategy={"accumulate_steps": 3})
        hidden = engine.model.a(batch(7)[0]).detach()
        engine.step(batch(7))
        torch.testing.assert_close(engine.logs["hidden"], hidden)
        assert engine.logs["share"].item() == pytest.approx((hidden[:, 0] > 0).double().mean().item())

    simulate(run, 2)


def test_an_op_with_no_rule_runs_whole_and_is_listed():
    with pytest.warns(auto.MeshpassWarning, match=f"aten.diagonal at .*{GATHERS}.* about \\d+% of a step's time"):
        plan = assert_equals_reference(job(lambda m, x, y: m.a(x).diagonal().square().sum()), batches(), ranks=2)
    assert [op.kind for op in plan.without_rule] == ["aten.diagonal"]
    assert "no rule        aten.diagonal at" in str(plan)
    assert kinds(plan.program(0), "all_gather") == ["all_gather"]


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("sizes", [(4, 4), (4, 3), (1, 6), (5, 0)], ids=str)
def test_local_shares_of_any_size_equal_their_concatenation(sizes, micro_batches):
    make = job(LOSSES["weighted by position"])

    def run(local):
        torch.manual_seed(0)
        engine = auto.Engine(*make(), strategy={"accumulate_steps": micro_batches})
        for whole in batches(*[sum(sizes)] * 2):
            engine.step([t.split(sizes)[engine.data_rank] for t in whole] if local else whole, local=local)
        return engine.state_dict()

    torch.testing.assert_close(simulate(run, 2, [True]), simulate(run, 1, [False]) * 2, rtol=1e-9, atol=1e-9)


def test_per_rank_data_passed_as_global_is_an_error_on_every_rank():
    def run():
        engine = auto.Engine(*regression())
        with pytest.raises(auto.BatchError, match="local=True"):
            engine.step(batch(seed=engine.data_rank))
        return engine.step(batch()).item()

    assert len(set(simulate(run, 2))) == 1


def test_ranks_start_from_rank_0s_weights():
    def run():
        torch.manual_seed(torch.distributed.get_rank())
        return auto.Engine(*regression()).state_dict()

    torch.manual_seed(0)
    torch.testing.assert_close(auto.launch(run, 2), [dict(regression()[0].state_dict())] * 2, rtol=0, atol=0)
