"""Real steps that leave no trace: they run on copies of the model's tensors and of the optimizer."""

from __future__ import annotations

import statistics
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from meshpass.capture.captured_module import CapturedModule, ModelTensor
from meshpass.distributed import Communicator
from meshpass.layout import Box
from meshpass.state.optimizer import LocalOptimizer
from meshpass.state.optimizer_parts import copy_optimizer
from meshpass.state.optimizer_state import OptimizerStates
from meshpass.state.sources import InMemory, Source
from meshpass.state.store import Store

_WARM_UP_STEPS = 2


class _Copied(Source):
    """Reads that share no memory with what they read. The original is fetched when a program places the tensor."""

    def __init__(self, like: Source | torch.Tensor, fetch: Callable[[], Source]) -> None:
        self.shape, self.dtype, self._fetch = tuple(like.shape), like.dtype, fetch

    def read(self, box: Box) -> torch.Tensor:
        return self._fetch().read(box).clone()

    def opened(self) -> Source:
        original = self._fetch().opened()
        return _Copied(original, lambda: original)


class _Detached(CapturedModule):
    """The same model around hollow tensors, which follow no edits of the real ones."""

    def __init__(self, real: CapturedModule) -> None:
        vars(self).update(vars(real), modules={}, tensors={})
        self._adopt(real.modules, {name: _hollow(entry) for name, entry in real.tensors.items()})

    def refresh(self) -> tuple[list[str], list[str]]:
        return [], []


def scratch_store(store: Store) -> Store:
    """A store with the same values and a like optimizer, which holds nothing until a program is adopted."""
    subject = _Detached(store.subject)
    tensors = {name: entry.tensor for name, entry in subject.tensors.items()}

    def values(name: str) -> Source:
        if name in store.pending:
            return _Copied(store.pending[name], lambda: store.pending[name])
        return _Copied(tensors[name], lambda: InMemory(store.whole(name)))

    real = store.optimizer.local
    states = OptimizerStates(real and LocalOptimizer(_twin(real, tensors), tensors, real.serves_a_loop), store.shards)
    for name in real.names() if real else ():
        state = store.optimizer.of(name)
        copies = {key: _Copied(e, partial(InMemory, e)) for key, e in state.items() if isinstance(e, torch.Tensor)}
        states.assign(name, state | copies)
    return Store(subject, store.shards, states, {name: values(name) for name in tensors})


def _hollow(entry: ModelTensor) -> ModelTensor:
    tensor = torch.empty(entry.tensor.shape, dtype=entry.tensor.dtype, device="meta")
    held = nn.Parameter(tensor, entry.tensor.requires_grad) if entry.is_parameter else tensor
    return ModelTensor(entry.name, entry.is_parameter, [({entry.name: held}, entry.name)], entry.aliases)


def _twin(real: LocalOptimizer, tensors: dict[str, torch.Tensor]) -> torch.optim.Optimizer:
    """The same class and settings, without state, hooks or the `step` that a scheduler wraps."""
    held = [tensor for group in real.optimizer.param_groups for tensor in group["params"]]
    replaced: dict[int, Any] = {
        id(tensor): tensors[name] for tensor, name in zip(held, real.names(), strict=True) if name in tensors
    }
    replaced |= {id(state): defaultdict(dict) for state in real.states()}
    replaced |= {
        id(hooks): OrderedDict()
        for member in real.members
        for key, hooks in vars(member).items()
        if key.endswith("_hooks")
    }
    return copy_optimizer(real.optimizer, replaced)


def median_seconds(world: Communicator, step: Callable[[], object], steps: int) -> float:
    """The median over `steps` calls of the slowest rank's time. Collective."""
    taken = []
    for _ in range(_WARM_UP_STEPS + steps):
        start = time.perf_counter_ns()
        step()
        if world.device.type == "cuda":
            torch.cuda.synchronize(world.device)
        taken.append(max(row[0] for row in world.gather_numbers([time.perf_counter_ns() - start, 0, 0, 0, 0])))
    return statistics.median(taken[_WARM_UP_STEPS:]) / 1e9
