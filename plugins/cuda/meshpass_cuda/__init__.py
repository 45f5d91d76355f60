"""CUDA graphs, for the strategy key `cuda_graphs`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from meshpass.plugin import Strategy, hookimpl
from meshpass.plugin.kernels import Runtime
from meshpass_cuda import recorder
from meshpass_cuda.replay import RecordingRuntime


@hookimpl
def meshpass_runtimes(strategy: Strategy, device: torch.device) -> list[Callable[..., Runtime]]:
    found = recorder.recorder_on(device) if strategy.cuda_graphs else None
    return [] if found is None else [partial(RecordingRuntime, recorder=found)]
