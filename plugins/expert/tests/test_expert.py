"""Experts on their own ranks compute what one process does."""

import json

import pytest
import torch
from mixtures import (
    LISTS,
    STACKS,
    WIDTH,
    batched,
    batches,
    by_positions,
    flat_batches,
    job,
    skipping_idle_experts,
    sorted_and_split,
)

from meshpass import auto
from meshpass.plugin import Role, StrategyError
from meshpass.testing import assert_equals_reference, simulate

DATA = batches((4, 3), (4, 3))
BOTH = pytest.mark.parametrize("form", [batched, by_positions])


def strategy(ranks=2, **more):
    return {"expert": {}, **more, "mesh": {"ep": ranks, **more.get("mesh", {})}}


def held(plan, rank):
    states = plan.program(rank).states.items()
    return sum(torch.Size(s.value.local_shape(rank)).numel() for n, s in states if ".up" in n or ".experts." in n)


@pytest.mark.parametrize("form", LISTS + STACKS)
def test_each_rank_holds_its_share_of_every_form(form):
    plan = assert_equals_reference(job(form), DATA, strategy(), ranks=2)
    whole = sum(p.numel() for n, p in job(form)()[0].named_parameters() if ".up" in n or ".experts." in n)
    assert [held(plan, rank) for rank in range(2)] == [whole // 2] * 2
    assert not plan.gathering and len(plan.global_program.find("exchange")) == 4


@BOTH
@pytest.mark.parametrize(("experts", "ranks"), [(3, 2), (5, 4), (2, 3)])
def test_counts_that_the_ranks_do_not_divide(form, experts, ranks):
    assert_equals_reference(job(form, experts=experts), batches((5, 3), (5, 3)), strategy(ranks), ranks=ranks)


@BOTH
@pytest.mark.parametrize(("k", "favour"), [(1, [0, 0, 0, 9]), (2, [9, 9, 0, 0]), (2, [0, -9, 0, 0])])
def test_idle_experts_and_idle_ranks(form, k, favour):
    assert_equals_reference(job(form, k=k, favour=favour), DATA, strategy(), ranks=2)


def test_with_one_choice_for_each_token_a_layer_ends_at_its_experts():
    plan = assert_equals_reference(job(sorted_and_split, k=1, layers=2, shared=True), DATA[:1], strategy(), ranks=2)
    assert len(plan.global_program.find("exchange")) == 8


def test_an_expert_that_the_loop_skips_is_not_updated():
    make = job(skipping_idle_experts, favour=[0, -9, 0, 0])
    assert_equals_reference(make, DATA, strategy(), ranks=2)


@pytest.mark.parametrize("shapes", [[(1, 5)] * 2, [(2, 3), (2, 5), (3, 4), (5, 2), (1, 1)]])
def test_few_samples_and_changing_shapes(shapes):
    assert_equals_reference(job(flat_batches), batches(*shapes), strategy(mesh={"dp": 2}), ranks=4)


@BOTH
def test_an_auxiliary_loss_shared_experts_and_a_balancing_bias_on_real_ranks(form):
    make = job(form, layers=2, auxiliary=0.5, shared=True, balances=True)
    assert_equals_reference(make, [*DATA, *DATA], strategy(), ranks=2, real=form is batched)


@pytest.mark.parametrize(
    ("annotation", "width"),
    [({"first.weight": {"mp": "Shard(0)"}}, 2), ({"layers.0.up": {"mp": "Shard(1, inner=4)"}}, 3)],
    ids=["the tokens' features", "hidden features, of which one rank has none"],
)
def test_another_axis_may_split(annotation, width):
    settings = strategy(mesh={"mp": width}, annotate=annotation)
    assert_equals_reference(job(batched), DATA[:1], settings, ranks=2 * width)


@pytest.mark.sweep
def test_a_layer_on_a_mesh_without_the_axis_stays_whole():
    def elsewhere(self, x, chosen, weights):
        x = auto.reshard(x, auto.ProcessMesh([1, 0], ["w"]), [None, None])
        return batched(self, x, auto.reshard(chosen, auto.ProcessMesh([1, 0], ["w"]), [None, None]), weights)

    def make():
        parts = job(batched)()
        parts[0].layers[0].form = elsewhere
        return parts

    assert "not spread" in str(assert_equals_reference(make, DATA[:1], strategy(), ranks=2))


def test_shares_of_their_own_length():
    shares = [batches((2, 3 + step), (1 + step, 2)) for step in range(3)]

    def train():
        torch.manual_seed(0)
        engine = auto.Engine(*job(batched)(), strategy=strategy())
        return [engine.step(pair[engine.data_rank], local=True) for pair in shares], engine.state_dict()

    torch.manual_seed(0)
    (model, _, optimizer), losses = job(batched)(), []
    for pair in shares:
        optimizer.zero_grad()
        losses.append(model(*(torch.cat([t.flatten(0, 1) for t in column]) for column in zip(*pair, strict=True))))
        losses[-1].backward()
        optimizer.step()
    torch.testing.assert_close(simulate(train, 2), [(losses, model.state_dict())] * 2, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("steps", [1, 2])
def test_the_logs_have_the_load(steps):
    def train():
        make = job(batched, layers=2, favour=[9, 0, -9, -9], k=2)
        engine = auto.Engine(*make(), strategy=strategy(accumulate_steps=steps))
        engine.step(DATA[0])
        return engine.logs["expert_load"].item(), engine.logs["expert_rank_load"].item()

    assert simulate(train, 2) == [(2, 2)] * 2


@pytest.mark.parametrize("role", [Role.FORWARD, Role.BACKWARD])
def test_shared_experts_run_while_the_rows_travel(role):
    plan = auto.Engine(*job(batched, shared=True)(), strategy=strategy()).plan(DATA[0])
    ops = [op for op in plan.program(0).ops if op.role is role]
    exchange = [op for op in ops if op.kind == "exchange"][role is Role.BACKWARD]
    wait = min(ops.index(user) for user in exchange.result.users if user in ops)
    between = [op for op in ops[ops.index(exchange) : wait] if "shared" in op.origin.module]
    assert sum(op.args.get("of", op.kind) == "aten.linear" for op in between) >= 2


def test_weight_gradients_are_computed_while_the_gradients_of_the_rows_return():
    source = auto.Engine(*job(batched)(), strategy=strategy()).plan(DATA[0]).source(0)
    assert source.rindex(".exchange(") < source.index("routed_outer(")


def test_estimates_are_plain_numbers_though_the_rows_are_ragged():
    plan = auto.Engine(*job(batched)(), strategy=strategy()).plan(DATA[0])
    facts = json.loads(json.dumps(plan.to_dict()))["ranks"][0]
    assert type(plan.estimate.step_seconds) is float and type(plan.estimate.peak_bytes) is int
    # A rank has 2 samples of 3 tokens, with 2 choices each.
    assert {row["bytes"] for row in facts["collectives"] if row["kind"] == "exchange"} == {12 * WIDTH * 8}


def test_a_checkpoint_loads_under_another_strategy(tmp_path):
    def train(form, first, second):
        torch.manual_seed(0)
        engine = auto.Engine(*job(form)(), strategy=first)
        engine.step(DATA[0])
        engine.save(tmp_path / form.__name__)
        resumed = auto.Engine(*job(form)(), strategy=second)
        resumed.load(tmp_path / form.__name__)
        return [(one.step(DATA[1]), one.state_dict()) for one in (engine, resumed)]

    for args in ((batched, strategy(), {}), (by_positions, {}, strategy())):
        for unbroken, resumed in simulate(train, 2, args):
            torch.testing.assert_close(resumed, unbroken, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("settings", "message"), [({"expert": {}, "mesh": {"dp": 2}}, "has no axis 'ep'"), (strategy(), "finds no experts")]
)
def test_a_mistake_is_named(settings, message):
    model = torch.nn.Linear(4, 3).double()
    engine = auto.Engine(model, torch.nn.MSELoss(), torch.optim.SGD(model.parameters()), strategy=settings)
    with pytest.raises(StrategyError, match=message):
        engine.plan(DATA[0])
