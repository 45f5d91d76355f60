"""What the plugin offers to a planner."""

import pytest
import torch
from mixtures import batched, batches, by_positions, job

from meshpass.plugin import Cluster, Sketch, Strategy, TrainingJob, workbench

(BATCH,) = batches((8, 3))
CLUSTER = Cluster.load("h100")


def offered(parts, ranks, **strategy):
    bench = workbench(TrainingJob(*parts, BATCH), Strategy(strategy), ranks)
    outline = bench.outline(bench.strategy, CLUSTER)
    return outline, {one.settings.get("mesh", {}).get("ep"): one for one in bench.choices(outline).get("expert", [])}


@pytest.mark.parametrize(
    ("form", "ranks", "strategy", "widths"),
    [
        (batched, 12, {}, [None, 2, 3, 4]),
        (by_positions, 8, {"expert": {}}, [2, 4]),
        (batched, 8, {"expert": {}, "mesh": {"ep": 8}}, [2, 4, 8]),
        (batched, 8, {"expert": False}, []),
    ],
)
def test_it_offers_the_divisors_that_leave_no_rank_without_an_expert(form, ranks, strategy, widths):
    assert list(offered(job(form, experts=5)(), ranks, **strategy)[1]) == widths


def test_it_offers_nothing_for_a_dense_model():
    model = torch.nn.Linear(4, 3).double()
    assert not offered((model, torch.nn.MSELoss(), torch.optim.SGD(model.parameters())), 4)[1]


@pytest.mark.parametrize("form", [batched, by_positions])
def test_the_sketch_has_the_bytes_that_a_rank_holds_and_the_exchanges(form):
    parts = job(form, layers=3)()
    outline, choices = offered(parts, 4)
    sizes = {name: weight.nbytes for name, weight in parts[0].named_parameters()}
    total = sum(sizes.values())
    experts = sum(size for name, size in sizes.items() if any(word in name for word in (".up", ".down", ".experts.")))
    sketch = Sketch(outline.program.mesh, 1, 1 / 4, lambda *_: 1.0, 0, 0, 0, 1, 1, total, total, total, 0, 0)
    choices[4].effect(sketch)
    assert [sketch.parameters, sketch.gradients, sketch.optimizer] == pytest.approx([total - experts * 3 / 4] * 3)
    assert (sketch.forward, sketch.backward, sketch.reduction) == pytest.approx((6, 6, 1 - experts / total))
