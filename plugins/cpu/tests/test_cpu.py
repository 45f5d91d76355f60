"""The kernels that this plugin puts in give torch's own results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshpass_cpu
from meshpass import auto
from meshpass.testing import assert_equals_reference, only_plugins
from meshpass_cpu import half_kernels, products


@pytest.fixture(autouse=True)
def this_plugin_alone():
    with only_plugins(cpu=meshpass_cpu):
        yield


def job(dtype):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).to(dtype)
    return model, F.mse_loss, torch.optim.SGD(model.parameters(), 0.1)


def batch(dtype):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(8, width, generator=generator).to(dtype) for width in (4, 3))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize(("ranks", "micro_batches"), [(1, 1), (2, 1), (2, 2)])
def test_products_through_onednn_equal_torchs_own(ranks, micro_batches, monkeypatch):
    for name, value in {"_SMALLEST": 1, "_NARROWEST": 1, "_FEWEST_ROWS": 4, "_BLOCK_ELEMENTS": 1}.items():
        monkeypatch.setattr(products, name, value)
    monkeypatch.setattr(products, "_blas_is_slow", lambda: True)
    data, strategy = [batch(torch.float32)] * 2, {"accumulate_steps": micro_batches}
    plan = assert_equals_reference(lambda: job(torch.float32), data, strategy, ranks=ranks, tolerance=1e-6)
    listing = str(plan.kernels())
    assert "meshpass.mm" in listing and "meshpass.addmm" in listing
    assert ("product=product" in listing) == (micro_batches > 1)
    assert "meshpass.mm" not in str(auto.Engine(*job(torch.float64)).plan(batch(torch.float64)).kernels())


def test_emulated_kernels_run_in_float32_and_keep_their_results_dtype(monkeypatch):
    def step(emulated):
        monkeypatch.setattr(half_kernels, "_emulated_dtypes", lambda: emulated)
        torch.manual_seed(0)
        engine, data = auto.Engine(*job(torch.bfloat16)), batch(torch.bfloat16)
        dtypes = {call.made[0].tensor.dtype for call in engine.plan(data).kernels().calls if call.name == "addmm"}
        return dtypes, engine.step(data), engine.state_dict()

    native, widened = step(set()), step({torch.bfloat16})
    assert (native[0], widened[0]) == ({torch.bfloat16}, {torch.float32})
    torch.testing.assert_close(widened[1:], native[1:])


def test_the_heap_is_set_up_by_running_a_step_and_not_by_planning_one():
    engine, data = auto.Engine(*job(torch.float32)), batch(torch.float32)
    meshpass_cpu.heap.keep_freed_memory.cache_clear()
    engine.plan(data).source()
    assert meshpass_cpu.heap.keep_freed_memory.cache_info().currsize == 0
    engine.step(data)
    assert meshpass_cpu.heap.keep_freed_memory.cache_info().currsize == 1
