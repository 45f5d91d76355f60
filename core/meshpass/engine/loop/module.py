"""What takes the place of DDP's wrapper."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from meshpass.capture import CapturedModule, Capturer
from meshpass.capture.called_module import CalledModule
from meshpass.distributed.consistency import meet
from meshpass.engine.engine import Engine, tell_other_ranks
from meshpass.engine.loop.call import call_eagerly, call_model
from meshpass.engine.loop.state_dicts import StateDicts
from meshpass.engine.loop.stepper import CallStepper
from meshpass.engine.loop.updates import Updates
from meshpass.engine.stepper import Stepper
from meshpass.errors import MeshpassError
from meshpass.hooks import Strategy
from meshpass.state.weights import Weights

Optimizers = TypeVar("Optimizers", bound="torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None")


class LoopEngine(Engine):
    """The Engine behind a parallelized model. The script takes the steps."""

    _stepper: CallStepper
    _serves_a_loop, _is_released = True, False

    def __init__(self, model: nn.Module, optimizer: Any, strategy: Strategy, weights: Weights | None) -> None:
        super().__init__(model, None, optimizer, strategy=strategy, weights=weights)
        self._in_force.promise_shares()
        self.logs = self._stepper.logs
        self._updates = Updates(self._stepper, self._store, self._view, self._optimizer) if self._optimizer else None
        self._state_dicts = StateDicts(self._store, self._view, self._strategy.timeout)

    def _new_subject(self, model: nn.Module, loss: Any, objective: Any) -> CapturedModule:
        return CalledModule(model)

    def _new_stepper(self, capturer: Capturer, seed: int) -> Stepper:
        return CallStepper(self._store, self._view, self._in_force, capturer, seed)

    def call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The output of the module at `path`, for this rank's samples."""
        module, stepper = self.model.get_submodule(path), self._stepper
        if self._is_released:
            return module(*args, **kwargs)
        stepper.claim()
        differentiates = torch.is_grad_enabled() and stepper.has_gradients(module, (args, kwargs))
        try:
            self._state_dicts.require_unwritten()
        except MeshpassError as error:
            with stepper.compiled_code():
                stepper.fail_together(error, "train" if differentiates else "predict")
        if differentiates or self._view.is_spread or stepper.may_draw(module):
            return call_model(stepper, path, args, kwargs, differentiates)
        # No other rank is needed, so one rank may evaluate alone, or more batches than the others.
        return call_eagerly(stepper, path, args, kwargs)

    def take_direct_calls(self) -> None:
        """As `ParallelModule` has it."""
        self._stepper.routes.lay(self._subject.modules, self.call)

    def release(self) -> None:
        """As `ParallelModule` has it."""
        if not self._is_released:
            with self._reporting_faults():
                self._keeper.claim()
                self._meet("gathered")
                self._view.show()
                self._store.optimizer.release()
            self._stepper.routes.remove()
            self._stepper.gradients.release()
            self._keeper.retire()
            if self._updates is not None:
                self._updates.release()
            self._is_released = True

    def _meet(self, call: str) -> None:
        meet(self._world, call, self._strategy.timeout, "The weights are spread over the ranks", "Call it on all.")

    def state_dict(self, *, rank0_only: bool = False, trainable_only: bool = False) -> dict[str, torch.Tensor]:
        """As an Engine's. Scripts often save on rank 0 alone, which raises here rather than waits."""
        if self._view.is_spread:
            self._meet("state_dict")
        return super().state_dict(rank0_only=rank0_only, trainable_only=trainable_only)

    def _refuse(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise MeshpassError(
            "This Engine belongs to auto.parallelize, and knows no loss.\n"
            "  Call the model in your own loop, or make an auto.Engine for step, fit, evaluate, predict and profile."
        )

    step = fit = evaluate = predict = profile = _refuse


class ParallelModule(nn.Module):
    """A model whose forward and backward are compiled. Attributes that it lacks are looked up on `module`."""

    def __init__(self, module: nn.Module, engine: LoopEngine) -> None:
        super().__init__()
        self.module, self._engine = module, engine
        self.training = module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model on this rank's samples."""
        return self._engine.call("", args, kwargs)

    def take_direct_calls(self) -> None:
        """Also compile calls of `module` itself and of its submodules, for a trainer that does not call the wrapper.

        Each outermost call has programs of its own. Code between such calls runs eagerly.
        """
        self._engine.take_direct_calls()

    def release(self) -> nn.Module:
        """Give every rank the full weights and optimizer state for good, and return the plain model. Collective."""
        self._engine.release()
        return self.module

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients accumulate with or without this. Each backward reduces its own, so that they can be sharded."""
        yield

    def join(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        """DDP's way to let ranks take different numbers of steps, which a sharded model cannot offer."""
        raise MeshpassError(
            "Every rank has to take the same number of steps.\n  Use a DistributedSampler, or stop all."
        )

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def __getstate__(self) -> NoReturn:
        raise MeshpassError("A parallelized model cannot be copied or pickled.\n  Use its .module or its state_dict().")


def parallelize(
    model: nn.Module,
    optimizer: Optimizers,
    strategy: Strategy | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    weights: Weights | None = None,
) -> tuple[ParallelModule, Optimizers]:
    """Use it where a script wraps its model in DDP. Every rank calls it, and the loop stays as it is.

    Each rank passes its own samples and gets their outputs, and gradients are averaged over the data ranks.
    The optimizer, or list of them, that comes back is the one given, so its schedulers keep working.

    Example:
        >>> model, optimizer = auto.parallelize(model, optimizer, {"sharding": {"stage": 3}})

    Args:
        weights: as for an `Engine`.
    """
    try:
        chosen = Strategy(strategy)
        if isinstance(model, ParallelModule | nn.parallel.DistributedDataParallel):
            raise MeshpassError(f"The model is wrapped in {type(model).__name__} already.\n  Pass its .module.")
    except MeshpassError as error:
        tell_other_ranks(error)
    if chosen.device is None and isinstance(model, nn.Module):
        chosen.device = _device_of(model)
    return ParallelModule(model, LoopEngine(model, optimizer, chosen, weights)), optimizer


def _device_of(model: nn.Module) -> str | None:
    """The script's other tensors are where it has put the model, unless it leaves moving that to the wrapper."""
    device = next(model.parameters(), torch.empty(0, device="meta")).device
    stays_on_host = device.type == "cpu" and (not dist.is_initialized() or "nccl" not in dist.get_backend())
    return str(device) if device.type == "cuda" or stays_on_host else None


def engine_of(model: nn.Module) -> Engine:
    """The Engine behind a parallelized model, for `save`, `load`, `state_dict`, `gathered`, `plan` and `data_rank`.

    Example:
        >>> auto.engine_of(model).save("checkpoint")
    """
    if not isinstance(model, ParallelModule):
        raise MeshpassError(f"This is a {type(model).__name__}.\n  Pass the model that auto.parallelize returned.")
    return model._engine
