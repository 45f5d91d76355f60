"""Sharding with the other plugins on."""

from itertools import pairwise

import pytest
import tiny_models
import torch
from decoder import Decoder, Workload, make_batch, token_loss

from meshpass import auto
from meshpass.plugin import Phase, Role
from meshpass.testing import assert_equals_reference, simulate

TINY = Workload(width=8, depth=3, heads=2, vocab=13, seq=4, batch=8)
BATCHES = [make_batch(TINY, seed) for seed in range(3)]


def decoder(dtype=torch.float64):
    model = Decoder(TINY).to(dtype)
    model.head.weight = model.embed.weight
    return model, token_loss, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def rank_program(ranks=4, dtype=torch.float64, **strategy):
    return auto.Engine(*decoder(dtype), strategy={"mesh": {"dp": ranks}, **strategy}).plan(BATCHES[0]).program(0)


@pytest.mark.parametrize(("stage", "degree", "micro_batches"), [(1, 2, 3), (2, 4, 1), (3, 2, 3), (3, 4, 1)])
def test_buckets_and_recomputation_change_no_number(stage, degree, micro_batches):
    strategy = {
        "sharding": {"stage": stage, "degree": degree},
        "recompute": {},
        "accumulate_steps": micro_batches,
        "max_grad_norm": 0.5,
    }
    assert_equals_reference(decoder, BATCHES, strategy, ranks=4, real=stage == 3 and degree == 2)


def test_hybrid_ranks_share_one_program():
    plan = auto.Engine(*decoder(), strategy={"mesh": {"dp": 8}, "sharding": {"stage": 3, "degree": 2}}).plan(BATCHES[0])
    assert plan.program(0) is plan.program(7)


def first_use(ops, bucket):
    return min(ops.index(user) for value in bucket.results for user in value.users)


@pytest.mark.parametrize("job", ["forward", "backward"])
def test_weights_are_gathered_one_bucket_ahead(job):
    program = rank_program(sharding={"stage": 3})
    ops, buckets = program.ops, [op for op in program.find("all_gather") if op.job == job]
    assert len(buckets) > TINY.depth and any(len(bucket.operands) > 1 for bucket in buckets)
    for bucket, following in pairwise(buckets):
        assert ops.index(following) == first_use(ops, bucket) - 1


def gathered_bytes(program, job):
    return sum(value.nbytes for op in program.find("all_gather") if op.job == job for value in op.results)


def test_backward_begins_with_the_weights_that_forward_ended_with():
    program, without = (rank_program(sharding={"stage": 3}, overlap={"prefetch_limit": limit}) for limit in (None, 0))
    last = [op for op in program.find("all_gather") if op.job == "forward"][-1]
    assert "backward" in {user.job for value in last.results for user in value.users}
    assert gathered_bytes(program, "backward") < gathered_bytes(without, "backward")


@pytest.mark.parametrize("limit", [0, 2000, 6000])
def test_what_is_gathered_ahead_fills_the_limit_and_no_more(limit):
    strategy = {"sharding": {"stage": 3}, "overlap": {"prefetch_limit": limit}, "accumulate_steps": 2}
    program = assert_equals_reference(decoder, BATCHES[:1], strategy, ranks=2).program(0)
    ahead, most = set(), 0
    for op in program.ops:
        if op.kind == "all_gather":
            ahead.add(op)
        else:
            ahead -= {value.producer for value in op.operands}
            most = max(most, sum(value.nbytes for bucket in ahead for value in bucket.results))
    assert limit / 2 <= most <= limit


def test_gradients_are_reduced_one_bucket_behind():
    program = rank_program(sharding={"stage": 2}, accumulate_steps=2, overlap={"bucket_size": "2KiB"})
    ops, buckets = program.ops, program.find("reduce_scatter")
    assert len(buckets) > 4
    for bucket, following in pairwise(buckets):
        last_gradient = max(ops.index(value.producer) for value in following.operands)
        assert last_gradient < first_use(ops, bucket) < ops.index(following)


@pytest.mark.parametrize("sharding", [{"enable": False}, {"stage": 1}, {"stage": 1, "degree": 2}])
def test_a_cast_before_the_reduction_does_not_keep_it_out_of_backward(sharding):
    program = rank_program(dtype=torch.float32, sharding=sharding, amp={}, accumulate_steps=2)
    reductions = program.find("reduce_scatter" if "stage" in sharding else "all_reduce")
    assert {op.job for op in reductions if op.operands[0].dtype is torch.bfloat16} == {"backward"}


def train(strategy):
    torch.manual_seed(0)
    engine = auto.Engine(*decoder(torch.float32), strategy=strategy)
    losses = torch.stack([engine.step(batch) for batch in BATCHES])
    return losses, engine.state_dict(), engine.plan(BATCHES[0])


@pytest.mark.parametrize(("level", "stage", "degree"), [("o1", 1, 4), ("o1", 3, 2), ("o2", 2, 2), ("o2", 3, 4)])
def test_with_amp_masters_are_sharded_and_matrices_travel_in_low_precision(level, stage, degree):
    common = {"amp": {"level": level}, "accumulate_steps": 2}
    losses, weights, plan = simulate(train, 4, ({**common, "sharding": {"stage": stage, "degree": degree}},))[0]
    expected_losses, expected_weights, _ = simulate(train, 4, (common,))[0]
    # Only the order of the bfloat16 sums differs.
    torch.testing.assert_close(losses, expected_losses, rtol=2**-7, atol=0)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=2**-7)
    program = plan.program(0)
    (update,) = program.find("update")
    for master in update["parameters"]:
        assert master.dtype is torch.float32 and torch.Size(master.local_shape(0)).numel() == master.numel // degree
    moved = [value for op in program.find("all_gather", "reduce_scatter") for value in op.results]
    assert {value.dtype for value in moved if value.shape == (24, 8)} == {torch.bfloat16}
    sums = [op.result for op in program.find("accumulate") if op["key"].startswith("gradient")]
    assert {value.dtype for value in sums} == {torch.float32}
    casts = [op for op in program.find("aten._to_copy") if op.role is Role.FORWARD and op.result.shape == (24, 8)]
    assert {op.phase for op in casts} <= {Phase.BEFORE}


@pytest.mark.sweep
@pytest.mark.parametrize(("stage", "degree"), [(1, 4), (3, 2)])
@pytest.mark.parametrize("name", tiny_models.MODELS)
def test_model_families(name, stage, degree):
    strategy = {"sharding": {"stage": stage, "degree": degree}, "max_grad_norm": 1.0}
    tolerance = tiny_models.TOLERANCE[name]
    assert_equals_reference(tiny_models.job(name), tiny_models.batches(name), strategy, ranks=4, tolerance=tolerance)
