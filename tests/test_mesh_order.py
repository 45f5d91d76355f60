"""The order of a mesh's keys decides which ranks are neighbours, and not how many bytes move."""

from dataclasses import replace
from itertools import permutations

import pytest
import torch
from decoder import Decoder, Workload, make_batch, token_loss

from meshpass import auto
from meshpass.testing import received_bytes, simulate

SHAPE = Workload(width=16, depth=2, heads=2, vocab=12, seq=8, batch=8)


@pytest.mark.parametrize(
    ("sizes", "settings"),
    [
        ({"dp": 2, "mp": 2}, {"mpu": {"sequence_parallel": True}, "sharding": {"stage": 3}}),
        ({"dp": 2, "mp": 2}, {"annotate": {"blocks.0:add#1": {"mp": "Shard(0)"}, "*.up.weight": ["mp", None]}}),
        ({"dp": 3, "mp": 2}, {"annotate": {"blocks.*:linear*": {"mp": "Shard(0)"}}, "plugins": ["reshard"]}),
        ({"dp": 2, "pp": 2}, {"pipeline": {}, "sharding": {"stage": 1}, "accumulate_steps": 2}),
        pytest.param({"dp": 2, "pp": 2, "mp": 2}, {"pipeline": {}, "mpu": {}, "sharding": {}}, marks=pytest.mark.sweep),
    ],
)
def test_every_order_moves_the_same_bytes(sizes, settings):
    def moved(mesh):
        model = Decoder(SHAPE)
        engine = auto.Engine(model, token_loss, torch.optim.SGD(model.parameters(), 0.1), strategy=settings | mesh)
        engine.step(batch)
        before = received_bytes().total()
        engine.step(batch)
        return received_bytes().total() - before

    batch, ranks = make_batch(replace(SHAPE, batch=12), 0), torch.Size(sizes.values()).numel()
    totals = [sorted(simulate(moved, ranks, [{"mesh": dict(order)}])) for order in permutations(sizes.items())]
    assert totals[0][0] > 0 and totals == [totals[0]] * len(totals)
