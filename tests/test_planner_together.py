"""The planner with the choices of the bundled plugins."""

import re

import pytest
import tiny_models
import torch
from decoder import Decoder, Workload, make_batch, token_loss

from meshpass.errors import StrategyError
from meshpass.plugin import Cluster, Strategy, TrainingJob, workbench
from meshpass.testing import assert_equals_reference
from meshpass_planner.search import Search
from meshpass_planner.space import Space

TINY = Workload(width=16, depth=2, heads=2, vocab=32, seq=4, batch=4)
LARGE = Workload(width=2048, depth=4, heads=16, vocab=4096, seq=1024, batch=16)
SCALE_FREE = {"preset": "h100", "call_overhead": 0, "node_latency": 0, "network_latency": 0}


def tiny():
    model = Decoder(TINY).double()
    return model, token_loss, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def large(optimizer=torch.optim.AdamW):
    with torch.device("meta"):
        model = Decoder(LARGE)
    return TrainingJob(model, token_loss, optimizer(model.parameters()), make_batch(LARGE))


def space_of(job, ranks, strategy, cluster="h100"):
    bench = workbench(job, Strategy(strategy), ranks)
    return bench, Space(bench, bench.strategy, Cluster.load(cluster), ranks)


def candidates(*arguments):
    _, space = space_of(*arguments)
    return [one.strategy(space.strategy).given() for one in space.candidates(False)]


def test_every_plugin_offers_choices_and_heavy_traffic_stays_in_a_node():
    found = candidates(large(), 4, {}, {"preset": "h100", "devices_per_node": 2})
    assert {key for one in found for key in one} == {
        *("mesh", "accumulate_steps", "annotate", "sharding", "pipeline", "recompute", "mpu")
    }
    assert {tuple(one["mesh"].items()) for one in found if "mp" in one["mesh"]} == {
        (("dp", 2), ("mp", 2)),
        (("pp", 2), ("mp", 2)),
    }
    assert {one["sharding"].get("degree") for one in found if "sharding" in one} == {None, 2}
    assert any("modules" in one.get("recompute", ()) for one in found)
    assert all("split_points" in one["pipeline"] for one in found if "pipeline" in one)


def test_what_the_user_set_is_in_every_candidate():
    fixed = {"sharding": {"stage": 1}, "pipeline": {"schedule_mode": "1F1B"}, "recompute": False, "mpu": False}
    found = candidates(large(), 4, fixed)
    assert {(one["sharding"]["stage"], one["pipeline"]["schedule_mode"]) for one in found} == {(1, "1F1B")}
    assert not any(one["recompute"]["enable"] or one["mpu"]["enable"] for one in found)


def test_an_optimizer_that_may_need_all_tensors_is_not_sharded():
    class Joint(torch.optim.Adafactor):
        per_parameter = False

    assert not any("sharding" in one for one in candidates(large(Joint), 2, {}))


def test_a_tuned_plan_trains_right_on_real_ranks():
    options = {"cluster": SCALE_FREE, "tune": True, "tune_candidates": 2, "tune_steps": 1, "compiles": 2}
    batches = [make_batch(TINY, seed) for seed in range(2)]
    assert_equals_reference(tiny, batches, {"planner": options}, ranks=2, real=True)


@pytest.mark.sweep
def test_the_limit_that_is_said_to_fit_does():
    def planned(limit):
        strategy = Strategy({"amp": {}, "planner": {"cluster": "h100", "memory_limit": limit}})
        return workbench(large(), strategy, 4).resolve()

    with pytest.raises(StrategyError, match="Nothing fits") as caught:
        planned("1GiB")
    assert planned(re.search(r"A memory_limit of (\S+) would fit", str(caught.value))[1]).strategy.amp.enable


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "resnet"])
def test_the_best_candidates_of_real_models_equal_the_reference(name):
    make, batches = tiny_models.job(name), tiny_models.batches(name, 4, 1) + tiny_models.batches(name, 3, 1)
    bench, space = space_of(TrainingJob(*make(), batches[0]), 4, {}, SCALE_FREE)
    search = Search(bench, space, Cluster.load(SCALE_FREE), 2**30, 4)
    search.run(4)
    assert not search.failed
    strategies = [one.strategy for one in search.fitting[:2]]
    annotated = {one.frame: one for one in space.candidates(False) if one.frame.own_axes and not one.taken}
    for strategy in [*strategies, *(one.strategy(space.strategy) for one in list(annotated.values())[-2:])]:
        assert_equals_reference(make, batches, strategy.given(), ranks=4, tolerance=tiny_models.TOLERANCE[name])
