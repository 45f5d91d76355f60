"""Batch norm as fused kernels, and the channels-last form."""

import copy

import pytest
import torch
from torch import nn

from meshpass import auto
from meshpass.testing import assert_equals_reference, only_plugins, simulate


def make(form=torch.contiguous_format):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4, affine=False)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2)).double().to(memory_format=form)
    return model, nn.functional.mse_loss, torch.optim.SGD(model.parameters(), 0.1)


def batch(form=torch.contiguous_format):
    return torch.randn(5, 3, 6, 6).double().to(memory_format=form), torch.randn(5, 2).double()


def test_a_layer_has_one_small_collective_each_way():
    with only_plugins():
        plan = assert_equals_reference(make, [batch(), batch()], ranks=2)
    reduced = [op.role.name for op in plan.program(0).find("all_reduce") if op.operands[0].shape == (2, 4)]
    assert reduced == ["FORWARD"] * 2 + ["BACKWARD"] * 2


@pytest.mark.filterwarnings("ignore:.*mixes the samples")
@pytest.mark.parametrize("strategy", [{}, {"accumulate_steps": 2}])
def test_backward_is_one_kernel_where_a_ranks_statistics_are_its_own(strategy):
    class WithLoss(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().mean()

    def run():
        torch.manual_seed(0)
        plain, x = WithLoss(*make()[0]), torch.randn(4, 3, 6, 6).double()
        model, _ = auto.parallelize(copy.deepcopy(plain), None, strategy)
        model(x).backward()
        parts = x.chunk(strategy.get("accumulate_steps", 1))
        (sum(map(plain, parts)) / len(parts)).backward()
        torch.testing.assert_close(*([one.grad for one in side.parameters()] for side in (model, plain)))
        return [call.name for call in auto.engine_of(model).parts.stepper.last_plan.kernels(0).calls]

    kernels = simulate(run, 2)[0]
    assert kernels.count("native_batch_norm") == kernels.count("native_batch_norm_backward") == 2


def test_a_large_mean_cancels_nothing():
    x = torch.randn(64, 3) + 1e4

    def run():
        model = nn.BatchNorm1d(3, momentum=1.0)
        auto.Engine(model, lambda y, _: y.sum(), torch.optim.SGD(model.parameters(), 0.1)).step((x, x))
        return model.running_var

    torch.testing.assert_close(simulate(run, 2)[0], x.double().var(0).float(), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("of_model", "of_batch"), [(True, False), (False, True), (False, False)])
def test_channels_last_is_kept(of_model, of_batch):
    forms = [torch.channels_last if on else torch.contiguous_format for on in (of_model, of_batch)]
    plan = assert_equals_reference(lambda: make(forms[0]), [batch(forms[1])], ranks=2)
    kernels = [call for call in plan.kernels(0).calls if call.name in ("convolution", "native_batch_norm")]
    assert {call.read[0].tensor.stride[1] == 1 for call in kernels} == {of_model or of_batch}
