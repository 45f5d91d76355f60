"""Buckets: what goes into them, when they start, and that they change no number."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshpass_overlap
from meshpass import auto
from meshpass.distributed import current_world
from meshpass.plugin import Builder, DistAttr, Partial, ProcessMesh, Program, ReshardFunction, Shard, hookimpl
from meshpass.testing import assert_equals_reference, compile_program, local_shard, only_plugins, run_program, simulate
from meshpass_overlap.sizes import Sizes

LAYER_BYTES = (4 * 4 + 4) * 8
BATCHES = [tuple(torch.randn(2, 6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))] * 3


@pytest.fixture(autouse=True)
def overlap_alone():
    with only_plugins(overlap=meshpass_overlap):
        yield


def make():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))).double()
    return model, F.mse_loss, torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_gradient_buckets_respect_their_size_and_start_inside_backward(micro_batches):
    limit = 2 * LAYER_BYTES + 8
    strategy = {"overlap": {"bucket_size": limit}, "accumulate_steps": micro_batches}
    program = assert_equals_reference(make, BATCHES, strategy, ranks=2).program(0)
    ops, buckets = program.ops, program.find("all_reduce")
    assert len(buckets) == 3
    for bucket in buckets:
        assert sum(value.nbytes for value in bucket.operands) <= limit
        assert bucket.job == "backward"
        assert ops.index(bucket) == max(ops.index(value.producer) for value in bucket.operands) + 1
        assert {user.job for value in bucket.results for user in value.users} == {"after"}
    assert ops.index(buckets[0]) < ops.index(program.find("backward")[-1])


def test_by_default_a_small_model_is_one_bucket_and_when_off_none():
    counts = []
    for section in ({}, {"enable": False}):
        engine = auto.Engine(*make(), strategy={"mesh": {"dp": 2}, "overlap": section})
        counts.append(len(engine.plan(BATCHES[0]).program(0).find("all_reduce")))
    assert counts == [1, 13]


def test_default_buckets_follow_the_model_and_the_back_end():
    def mebibytes(device, total, chosen=None):
        return Sizes.on(torch.device(device), chosen, None).of_reductions(total * 2**20) / 2**20

    assert [mebibytes("cpu", total) for total in (1, 80, 8000)] == [4, 10, 25]
    assert [mebibytes("cuda", total) for total in (80, 400, 8000)] == [25, 50, 128]
    assert mebibytes("cpu", 80, chosen=2**30) == 1024


def test_weight_gradients_run_while_an_activations_gradient_is_reduced():
    split = {"[024].weight": ["mp", None], "[135].weight": [None, "mp"]}
    program = assert_equals_reference(make, BATCHES, {"mesh": {"mp": 2}, "annotate": split}, ranks=2).program(0)
    ops, hidden = program.ops, []
    for reduction in (op for op in program.find("all_reduce") if op.job == "backward"):
        between = ops[ops.index(reduction) : min(ops.index(user) for user in reduction.result.users)]
        hidden.append({op.origin.module for op in between if op.tags.get("gradient.of_weights")})
    assert hidden == [{"4", "5"}, {"2", "3"}]


@pytest.mark.parametrize("limit", [None, 0.01])
def test_the_update_waits_for_the_norm_only_to_clip(limit):
    strategy = {"mesh": {"mp": 2}, "annotate": {"1.weight": ["mp", None]}, "max_grad_norm": limit}
    program = assert_equals_reference(make, BATCHES, strategy, ranks=2).program(0)
    (update,), (norm,) = program.find("update"), program.find("all_reduce")[-1].results[-1:]
    assert all(user in program.ops_after(update) for user in norm.users) == (limit is None)


def test_buckets_on_real_ranks():
    strategy = {"overlap": {"bucket_size": "200B"}, "accumulate_steps": 2}
    assert_equals_reference(make, BATCHES, strategy, ranks=2, real=True)


class Scatter(ReshardFunction):
    """The core alone never makes a reduce-scatter."""

    name = "scatter"

    def is_suitable(self, src, dst):
        return bool(src.partial_axes and dst.order)

    def cost(self, src, dst, value):
        return 0

    def reshard(self, builder, src, dst, value):
        return builder.change_axis(value, "x", dst)

    @hookimpl
    def meshpass_reshard_functions(self):
        return [self]


def test_only_like_collectives_share_a_bucket_and_uneven_pieces_survive():
    mesh = ProcessMesh([2, 0, 3, 1], ["x"])
    whole, rows, columns, summed, highest = (
        DistAttr(mesh, placements) for placements in (None, [Shard(0)], [Shard(1)], [Partial()], [Partial("max")])
    )
    moves = [(rows, whole), (columns, whole), (summed, rows), (summed, columns), (summed, whole), (highest, whole)]
    cases = [
        (*move, torch.arange(15).reshape(5, 3).to(dtype)) for dtype in (torch.float64, torch.int32) for move in moves
    ]
    program = Program(mesh)
    builder = Builder(program)
    copies = [
        builder.call(torch.ops.aten.clone.default, program.add_state(f"src{i}", src, initial=tensor).value, dist=src)
        for i, (src, _, tensor) in enumerate(cases)
    ]
    moved = [builder.reshard(value, dst) for value, (_, dst, _) in zip(copies, cases, strict=True)]
    for i, (value, (_, dst, tensor)) in enumerate(zip(moved, cases, strict=True)):
        builder.write_state(program.add_state(f"dst{i}", dst, initial=tensor), value)
    with only_plugins(overlap=meshpass_overlap, scatter=Scatter()):
        programs = compile_program(program)
    found = sorted((op.kind, len(op.operands)) for op in programs[0].find("all_gather", "all_reduce", "reduce_scatter"))
    assert found == [("all_gather", 2)] * 2 + [("all_reduce", 1)] * 4 + [("reduce_scatter", 2)] * 2

    def run():
        states = {f"src{i}": local_shard(tensor, src) for i, (src, _, tensor) in enumerate(cases)}
        states |= {f"dst{i}": local_shard(-tensor, dst) for i, (_, dst, tensor) in enumerate(cases)}
        run_program(programs, states)
        for i, (src, dst, tensor) in enumerate(cases):
            assert torch.equal(states[f"dst{i}"], local_shard(tensor, dst) * (4 if src == summed else 1))

    simulate(run, 4)


def test_the_buffers_that_a_forward_has_written_travel_together():
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(5))).double()
        expected, world = copy.deepcopy(model), current_world()
        model, _ = auto.parallelize(model, torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(2):
            before = world.started["all_reduce"]
            loss = model(BATCHES[0][world.rank]).sum()
            started = world.started["all_reduce"] - before
            loss.backward()
            expected(BATCHES[0][0])
        torch.testing.assert_close(model.module.state_dict(), expected.state_dict())
        return started

    assert simulate(run, 2) == [1, 1]
