"""What needs no GPU. `make gpu-check` and its rehearsal in tests/test_gpu_rules.py replay real steps."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshpass_cuda
from meshpass import auto
from meshpass.testing import only_plugins

BATCH = torch.ones(4, 3), torch.zeros(4, 3)


@pytest.fixture(autouse=True)
def this_plugin_alone():
    with only_plugins(cuda=meshpass_cuda):
        yield


def engine_for(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return auto.Engine(model, F.mse_loss, optimizer, strategy={"cuda_graphs": True, "device": "cpu"})


def test_without_a_gpu_the_step_runs_as_usual_and_warns():
    expected = F.mse_loss((model := nn.Linear(3, 3))(BATCH[0]), BATCH[1])
    with pytest.warns(auto.MeshpassWarning, match="this rank has no GPU"):
        torch.testing.assert_close(engine_for(model).step(BATCH), expected)


def test_python_that_a_replay_would_skip_is_refused(monkeypatch):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, gradient: 2 * gradient)

    model = nn.Linear(3, 3)
    model.register_forward_hook(lambda _, __, output: Doubled.apply(output))
    monkeypatch.setattr(meshpass_cuda.recorder, "recorder_on", lambda _device: object())
    with pytest.raises(auto.StrategyError, match="runs code that a graph cannot repeat"):
        engine_for(model).step(BATCH)
