"""Real steps that leave no trace: they run on copies of the model's tensors and of the optimizer."""

from __future__ import annotations

import gc
import math
import statistics
import time
import traceback
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from meshpass.capture.captured_module import CapturedModule, ModelTensor
from meshpass.capture.paths import CHECK
from meshpass.distributed import Communicator
from meshpass.distributed.consistency import all_or_none
from meshpass.engine.escort import Escort, PeerFailedError
from meshpass.engine.plan import Plan
from meshpass.errors import MeshpassError
from meshpass.ir import COMMUNICATION
from meshpass.layout import Box
from meshpass.layout.symbolic import is_ragged_size
from meshpass.state.optimizer import LocalOptimizer
from meshpass.state.optimizer_parts import copy_optimizer
from meshpass.state.optimizer_state import OptimizerStates
from meshpass.state.sources import InMemory, Source
from meshpass.state.store import Store

_WARM_UP_STEPS = 2
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "bad_alloc")
"""How CUDA, torch's allocator for the host, cuBLAS, cuDNN and C++ say it."""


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


def median_seconds(world: Communicator, start: Callable[[], Callable[[], Plan]], steps: int) -> float:
    """The median over `steps` steps of the slowest rank's time, or infinity if any rank runs out of memory. Collective.

    `start` makes the copies, and returns what takes a step on them.
    """
    trial, taken = _Trial(start), list[int]()
    escort, is_predictable = Escort(world), False
    try:
        for number in range(_WARM_UP_STEPS + steps):
            failure = None
            with escort.watching(in_lockstep=number < _WARM_UP_STEPS or not is_predictable):
                began = time.perf_counter_ns()
                try:
                    plan = trial.step()
                    if world.device.type == "cuda":
                        torch.cuda.synchronize(world.device)
                except Exception as error:
                    failure = _without_frames(error)
                elapsed = time.perf_counter_ns() - began
            if escort.any_failed(failure is not None, make_room=partial(trial.free, world.device)):
                if any(world.gather_objects(failure is not None and _is_out_of_memory(failure))):
                    return math.inf
                all_or_none(world, partial(_raise_own, failure))
            taken.append(max(row[0] for row in world.gather_numbers([elapsed, 0, 0, 0, 0])))
            if number == _WARM_UP_STEPS - 1:
                is_predictable = all(world.gather_objects(escort.was_steady and _communicates_alike(plan, world.rank)))
    finally:
        trial.free(world.device)
    return statistics.median(taken[_WARM_UP_STEPS:]) / 1e9


class _Trial:
    """The only holder of the copies."""

    def __init__(self, start: Callable[[], Callable[[], Plan]]) -> None:
        self._start = start
        self._step: Callable[[], Plan] | None = None

    def step(self) -> Plan:
        self._step = self._step or self._start()
        return self._step()

    def free(self, device: torch.device) -> None:
        """The next trial, or the job itself, needs the memory."""
        if device.type == "cuda":  # A graph may still be running.
            torch.cuda.synchronize(device)
        self._step = None
        gc.collect()
        torch.cuda.empty_cache()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _is_out_of_memory(error: Exception) -> bool:
    return any(
        isinstance(cause, torch.OutOfMemoryError | MemoryError)
        or (isinstance(cause, RuntimeError) and any(text in str(cause) for text in _OUT_OF_MEMORY))
        for cause in _causes(error)
    )


def _without_frames(error: Exception) -> Exception:
    """A failure that the ranks can recover from, without the step's tensors. Any other is raised."""
    if not isinstance(error, MeshpassError | PeerFailedError) and not _is_out_of_memory(error):
        raise error
    for cause in _causes(error):
        traceback.clear_frames(cause.__traceback__)
    return error


def _raise_own(failure: Exception | None) -> None:
    if failure is not None and not isinstance(failure, PeerFailedError):
        raise failure


def _communicates_alike(plan: Plan, rank: int) -> bool:
    """Whether each step sends the same sizes, whatever the values: not with a branch, or tokens sent to experts."""
    programs = [segment.rank_program(rank) for segment in plan.compiled.segments]
    moved = [value for one in programs for op in one.find(*COMMUNICATION) for value in (*op.operands, *op.results)]
    has_checks = any(name.startswith(CHECK) for name in plan.global_program.outputs)
    is_ragged = any(is_ragged_size(size) for value in moved for size in value.shape)
    return not (has_checks or is_ragged or any(one.find("exchange") for one in programs))
