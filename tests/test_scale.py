"""Counts that must not grow with the number of ranks. benchmarks/scale.py has those of a planned 70B model."""

import pytest
import torch
import torch.nn.functional as F
from scale import metadata_bytes
from torch import nn

from meshpass import auto
from meshpass.distributed import current_world
from meshpass.layout import DistAttr, ProcessMesh, Shard
from meshpass.state import in_turn
from meshpass.testing import simulate

STAGE_3 = {"sharding": {"stage": 3}}
BLOCKS, WIDTH = 4, 64
SIMULATED = [8, pytest.param(64, marks=pytest.mark.sweep)]


class Counted(nn.Linear):
    made = 0

    def reset_parameters(self):
        Counted.made += sum(not tensor.is_meta for tensor in self.parameters())
        super().reset_parameters()


def make(device="cpu", blocks=BLOCKS, width=WIDTH, **strategy):
    with torch.device(device):
        model = nn.Sequential(*(nn.Sequential(*(Counted(width, width) for _ in range(4))) for _ in range(blocks)))
    return auto.Engine(model, F.mse_loss, torch.optim.SGD(model.parameters(), 0.1), strategy={"seed": 1, **strategy})


def batch(samples=64, width=WIDTH):
    return torch.ones(samples, width), torch.zeros(samples, width)


@pytest.mark.parametrize("ranks", SIMULATED)
def test_a_meta_tensor_is_made_once_and_a_state_dict_goes_to_rank_0_alone(ranks, monkeypatch):
    monkeypatch.setattr(in_turn, "_SLAB_BYTES", 5000)

    def run():
        engine, world = make("meta", 1, **STAGE_3), current_world()
        engine.step(batch())
        before = world.received.total()
        return engine.state_dict(rank0_only=True), world.received.total() - before

    ((alone, _),), Counted.made = simulate(run, 1), 0
    (state, received), *others = simulate(run, ranks)
    assert Counted.made == len(alone)
    torch.testing.assert_close(state, alone)
    assert 0 < received < sum(tensor.nbytes for tensor in alone.values())
    assert others == [({}, 0)] * (ranks - 1)


def test_a_bucket_of_stage_3_is_one_call():
    def run():
        engine, world = make(**STAGE_3), current_world()
        engine.step(batch())
        before = world.started.copy()
        engine.step(batch())
        program = engine.plan(batch()).program(world.rank)
        for kind in ("all_gather", "reduce_scatter"):
            assert any(len(op.results) > 2 for op in program.find(kind))
            assert (world.started - before)[kind] == len(program.find(kind))

    simulate(run, 2)


@pytest.mark.parametrize("ranks", [8, 64, 1024])
def test_stage_3_has_a_collective_for_each_block(ranks):
    plan = make("meta", width=4096, mesh={"dp": ranks}, **STAGE_3).plan(batch(ranks, 4096), cluster="h100")
    assert len(plan.program(0).find("all_gather")) <= 2 * BLOCKS
    assert len(plan.program(0).find("reduce_scatter")) == BLOCKS


@pytest.mark.parametrize("ranks", [8, 64, 1024])
def test_a_checkpoints_metadata_grows_with_tensors_plus_ranks(ranks):
    dist = DistAttr(ProcessMesh.of(dp=ranks), {"dp": Shard(0)})
    few, many = (metadata_bytes({f"w{i}": ((2048, 8), dist) for i in range(count)}, ranks) for count in (2, 22))
    assert (many - few) / 20 < 4000
    assert few < 5000 + 300 * ranks
