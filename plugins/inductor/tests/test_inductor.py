"""Inductor on a few tiny graphs. tests/test_code_backends_together.py has the wide matrix."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

from meshpass import auto
from meshpass.testing import assert_equals_reference, simulate
from meshpass_inductor import losses
from meshpass_inductor.backend import Inductor

BATCH = tuple(torch.randn(2, 4, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))


def job():
    model = nn.Sequential(nn.Linear(8, 8), nn.SiLU()).double()
    return model, F.mse_loss, torch.optim.SGD(model.parameters(), lr=0.1)


def test_equals_the_reference_and_a_second_engine_compiles_from_the_disk_cache():
    plan = assert_equals_reference(job, [BATCH] * 2, {"inductor": {}}, ranks=2)
    assert "silu" not in plan.source(0)
    before = counters["inductor"].copy()
    simulate(lambda: auto.Engine(*job(), strategy={"inductor": {}}).step(BATCH), 2)
    gained = counters["inductor"] - before
    assert gained["fxgraph_cache_hit"] == plan.source(0).count(".run(") and not gained["fxgraph_cache_miss"]


def test_a_missing_compiler_is_named_on_every_rank():
    def run():
        engine = auto.Engine(*job(), strategy={"inductor": {"options": {"cpp.cxx": "no-such-g++"}}})
        engine.plan(BATCH).source(0)  # This needs none.
        with pytest.raises(auto.StrategyError, match=r"no working C\+\+ compiler; tried no-such-g\+\+"):
            engine.step(BATCH)

    simulate(run, 2)


def test_a_damaged_file_in_the_cache_is_named(monkeypatch, tmp_path):
    (library := tmp_path / "kernel.so").touch()
    monkeypatch.setattr("meshpass_inductor._torch.compile_graph", lambda *_: ctypes.CDLL(str(library)))
    with pytest.raises(auto.StrategyError, match=r"kernel.so in Inductor's cache is damaged(.|\n)*Delete it"):
        auto.Engine(*job(), strategy={"inductor": {}}).step(BATCH)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_autotunes": True}, "Did you mean 'max_autotune'"),
        ({"max-autotune": "no"}, "Set max_autotune to true or false"),
        ({"triton.cudagraphs": True}, "Leave triton.cudagraphs off"),
        ({"max_autotune": True, "deterministic": True}, "by timing them, which deterministic forbids"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(auto.StrategyError, match=message):
        auto.Strategy({"inductor": {"options": options}})


@pytest.mark.parametrize("reduction", [0, 1, 2], ids=["none", "mean", "sum"])
@pytest.mark.parametrize("weight", [None, torch.tensor([0.5, 2.0, 0.0, 3.0])])
@pytest.mark.parametrize("labels", [torch.tensor([3, 1, 0, 2, 1]), torch.tensor(3), torch.tensor([1, 1])])
def test_the_gradient_of_a_cross_entropy_is_torchs(reduction, weight, labels):
    scores, aten = torch.zeros(*labels.shape, 4), torch.ops.aten
    loss, total = aten.nll_loss_forward(scores, labels, weight, reduction, 1)
    arguments = (torch.arange(2.0, 2 + loss.numel()).view(loss.shape), scores, labels, weight, reduction, 1, total)
    torch.testing.assert_close(losses._nll_loss_backward(*arguments), aten.nll_loss_backward(*arguments))


def test_strides_are_checked_in_the_first_call():
    graph, rows = torch.fx.symbolic_trace(lambda x: (torch.ops.aten.mm.default(x, x),)), BATCH[0][:, :4].contiguous()
    function = Inductor({}).compile(graph, [rows])
    with pytest.raises(AssertionError, match="stride"):
        function([rows.t()])
    for _ in range(2):
        torch.testing.assert_close(function([rows])[0], rows @ rows)


@pytest.mark.parametrize(
    ("options", "is_deterministic"),
    [
        ({}, True),
        ({"max_autotune": False}, True),
        ({"max-autotune": True}, False),
        ({"max_autotune_gemm": True}, False),
    ],
)
def test_tuning_lifts_the_ban_on_timing_kernels(monkeypatch, options, is_deterministic):
    given = []

    def compile_graph(graph, _examples, options):
        given.append(options["deterministic"])
        return lambda inputs: graph(*inputs)

    monkeypatch.setattr("meshpass_inductor._torch.compile_graph", compile_graph)
    auto.Engine(*job(), strategy={"inductor": {"options": options}}).step(BATCH)
    assert set(given) == {is_deterministic}


@pytest.mark.sweep
def test_max_autotune_times_the_kernels_of_a_product():
    graph = torch.fx.symbolic_trace(lambda x, y: (torch.ops.aten.bmm.default(x, y),))
    x, y = torch.randn(2, 4, 32, 32, generator=torch.Generator().manual_seed(0)).clone().unbind()
    before = counters["inductor"]["select_algorithm_autotune"]
    function = Inductor({"max_autotune": True, "force_disable_caches": True}).compile(graph, [x, y.clone()])
    assert counters["inductor"]["select_algorithm_autotune"] > before
    torch.testing.assert_close(function([x, y.clone()])[0], x @ y)
