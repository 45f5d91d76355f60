"""One rank runs out of memory, at any point of a timed candidate. All pass over it, and the job goes on unharmed."""

import gc
import itertools
import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from gpu_check.models import Mixture
from gpu_check.stand_ins.graphs import graphs_on_cpu
from gpu_check.stand_ins.worlds import strict_nccl_on_cpu
from torch import nn

import meshpass_cuda
import meshpass_expert
import meshpass_pipeline
import meshpass_sharding
from meshpass import auto
from meshpass._torch import FakeTensor, TorchDispatchMode, real_tensors, tree_leaves
from meshpass.distributed import current_world, simulator
from meshpass.engine import stepper, timing
from meshpass.plugin import Resolution, Resolver, Section, hookimpl
from meshpass.testing import only_plugins, simulate

BATCH = tuple(torch.randn(2, 8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))
CANDIDATES = {
    "sharded": {"mesh": {"dp": -1}, "sharding": {"stage": 3}},
    "pipeline": {"mesh": {"pp": 2, "dp": -1}, "pipeline": {}, "accumulate_steps": 2},
    "experts": {"mesh": {"ep": -1}, "expert": {}},
    "graphs": {"mesh": {"dp": -1}, "sharding": {"stage": 1}, "cuda_graphs": True},
}
STEPS = 4


class Exhausting(TorchDispatchMode):
    """Counts the kernels that allocate, and has one of them ask for more than any machine has."""

    def __init__(self, fails_at=None):
        super().__init__()
        self.count, self.fails_at = 0, fails_at

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        is_real = tensors and not any(
            isinstance(t, FakeTensor) or t.is_meta or t.dtype != torch.float64 for t in tensors
        )
        if is_real and func.namespace == "aten" and not func.is_view:
            self.count += 1
            if self.count == self.fails_at:
                torch.empty(2**60, dtype=torch.uint8)
        return func(*args, **(kwargs or {}))


def job():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Mixture(4), nn.Linear(4, 4)).double()
    return model, F.mse_loss, torch.optim.AdamW(model.parameters(), 0.1)


def dense_job():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in "ab")).double()
    return model, F.mse_loss, torch.optim.AdamW(model.parameters(), 0.1)


def on_a_rank(name, victim, points):
    """Each trial's steps are counted once, and then the victim fails at that share of the step of that number."""
    is_victim, counts, seconds, trials = current_world().rank == victim, {}, [], iter([None, *points, None])
    real_step = stepper.Stepper._step_on_copies

    def step_on_copies(*arguments):
        point, step, numbers = next(trials), real_step(engine._stepper, *arguments), itertools.count()

        def exhausting():
            number = next(numbers)
            fails = point is not None and point[0] == number
            mode = Exhausting(max(1, round(point[1] * counts[number])) if fails else None)
            with mode if number or name == "sharded" else nullcontext():
                plan = step()
            counts[number] = counts.get(number, mode.count)
            return plan

        return exhausting

    class Timing(Resolver):
        def resolve(self, bench):
            candidate = bench.strategy.merged(CANDIDATES[name])
            seconds.extend(bench.time(candidate, STEPS - timing._WARM_UP_STEPS) for _ in range(len(points) + 2))
            return Resolution(bench.strategy)

    own = SimpleNamespace(
        meshpass_sections=hookimpl(lambda: [TimingSection]), meshpass_resolvers=hookimpl(lambda: [Timing()])
    )
    others = {"sharding": meshpass_sharding, "pipeline": meshpass_pipeline, "expert": meshpass_expert}
    make = job if name == "experts" else dense_job
    with only_plugins(timing=own, cuda=meshpass_cuda, **others):
        engine, plain = auto.Engine(*make(), strategy={"timing": {}}), auto.Engine(*make())
    if is_victim:
        engine._stepper._step_on_copies = step_on_copies
    found, expected = (([one.step(BATCH) for _ in range(2)], one.state_dict()) for one in (engine, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return [math.isfinite(one) for one in seconds]


class TimingSection(Section):
    name = "timing"


def check(run, name, ranks, victim, points):
    assert run(on_a_rank, ranks, (name, victim, points))[0] == [True, *[False] * len(points), True]


def as_on_nccl(function, ranks, arguments):
    return auto.launch(_strictly, ranks, (function, arguments))


def _strictly(function, arguments):
    with strict_nccl_on_cpu():
        return function(*arguments)


@pytest.fixture(autouse=True)
def quick_collections_and_a_network_that_needs_no_memory(monkeypatch):
    def move(parts, move=simulator._Cluster._move):
        with real_tensors():
            move(parts)

    monkeypatch.setattr(simulator._Cluster, "_move", staticmethod(move))
    monkeypatch.setattr(timing, "gc", SimpleNamespace(collect=lambda: gc.collect(0)))


@pytest.mark.parametrize(
    ("name", "ranks", "victim", "points"),
    [
        ("sharded", 2, 1, [(0, 0.0), (1, 0.5), (3, 0.2)]),
        ("pipeline", 2, 0, [(1, 0.3), (2, 0.3)]),
        pytest.param("experts", 2, 1, [(1, 0.3), (3, 0.1), (3, 0.6)], marks=pytest.mark.sweep),
    ],
)
def test_on_simulated_ranks(name, ranks, victim, points):
    check(simulate, name, ranks, victim, points)


@pytest.mark.sweep
def test_while_a_graph_is_replayed():
    with graphs_on_cpu():
        check(simulate, "graphs", 2, 1, [(1, 0.9), (3, 0.5)])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("run", "name", "ranks", "victim"), [(auto.launch, "sharded", 2, 0), (as_on_nccl, "pipeline", 4, 3)]
)
def test_on_real_ranks(run, name, ranks, victim):
    check(run, name, ranks, victim, [(0, 0.5)] * (name == "sharded") + [(1, 0.35), (1, 1.0), (2, 0.0), (3, 0.7)])
