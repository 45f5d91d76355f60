"""What the plugin offers to a planner."""

import pytest
import torch
from context_models import batches, job, spelled_out

from meshpass.plugin import Cluster, Strategy, TrainingJob, workbench


def offered(parts, batch, **strategy):
    bench = workbench(TrainingJob(*parts, batch), Strategy(strategy), 12)
    choices = bench.choices(bench.outline(bench.strategy, Cluster.load("h100"))).get("context", [])
    return {(one.settings["mesh"]["cp"], one.settings["context"]["mode"]) for one in choices if "mesh" in one.settings}


@pytest.mark.parametrize(
    ("options", "length", "strategy", "widths", "modes"),
    [
        ({}, 4096, {}, [2, 3, 4], ["heads", "gather", "ring"]),
        ({"attend": spelled_out}, 2048, {"context": {"mode": "ring"}}, [2], ["ring"]),
        ({}, 16, {"context": {"mode": "auto"}, "mesh": {"cp": 12}}, [2, 12], ["auto"]),
        ({}, 2047, {}, [], []),
    ],
)
def test_it_offers_the_divisors_that_leave_each_rank_many_positions(options, length, strategy, widths, modes):
    found = offered(job(positions=length, **options)(), batches(length)[0], **strategy)
    assert found == {(width, mode) for width in widths for mode in modes}


def test_it_offers_nothing_without_attention():
    model = torch.nn.Linear(4, 4)
    assert not offered((model, torch.nn.MSELoss(), torch.optim.SGD(model.parameters())), (torch.zeros(2, 4096, 4),) * 2)
