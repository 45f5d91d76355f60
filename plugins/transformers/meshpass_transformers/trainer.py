"""What a trainer does differently under Meshpass. Its loop, its loss and its logging stay its own."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import gather_object
from transformers.trainer import SCHEDULER_NAME

from meshpass import auto
from meshpass_transformers.accelerator import OverDataRanks

if TYPE_CHECKING:
    from transformers import Trainer as Base
else:
    Base = object

SHARDS = "meshpass"
"""In a trainer's checkpoint, the folder that stands for `optimizer.pt` when the optimizer's state is spread."""


class Parallelized(Base):  # type: ignore[misc]
    """Mixed in before the trainer's class. The model stays unwrapped, since trainers also call it directly."""

    meshpass_strategy: Any = None
    _parallel: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._strategy = auto.Strategy(self.meshpass_strategy)
        for is_set, what, remedy in (
            (self.is_fsdp_enabled, "fsdp", "Use the strategy's sharding section"),
            (self.is_deepspeed_enabled, "deepspeed", "Use the strategy's sharding section"),
            (self.args.torch_compile, "torch_compile", "Use the strategy's inductor section"),
            (self.accelerator.parallelism_config, "parallelism_config", "Use the strategy's mesh"),
            (self.args.n_gpu > 1, "One process with several GPUs", "Launch with torchrun"),
        ):
            if is_set:
                raise auto.StrategyError(f"{what} cannot be combined with Meshpass.\n  {remedy} instead.")

    @property
    def engine(self) -> auto.Engine:
        """The Engine behind the model, from the start of `train` on."""
        if self._parallel is None:
            raise auto.MeshpassError("The trainer has no Engine yet.\n  Call train first.")
        return auto.engine_of(self._parallel)

    @property
    def _is_parallel(self) -> bool:
        return self._parallel is not None and self._parallel.module is self.model

    def _gathered(self) -> AbstractContextManager[Any]:
        return self.engine.gathered() if self._is_parallel else nullcontext()

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self.create_optimizer()
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        if not self._is_parallel or self.engine.optimizer is not optimizer:
            self._parallelize(optimizer)
        return super()._inner_training_loop(*args, **kwargs)

    def _parallelize(self, optimizer: torch.optim.Optimizer) -> None:
        if self._is_parallel:
            self._parallel.release()
        self._parallel, _ = auto.parallelize(
            self.model, optimizer, self._strategy.merged({"device": str(self.args.device)})
        )
        self._parallel.take_direct_calls()
        if (ranks := self.engine.parts.store.shards.world.size) != self.args.world_size:
            raise auto.RankError(
                f"The job has {ranks} ranks, but the trainer's arguments see {self.args.world_size}.\n"
                "  On CPUs, give them use_cpu=True."
            )
        accelerator = cast(OverDataRanks, self.accelerator)
        accelerator.data_ranks, accelerator.own_model = gather_object([self.engine.data_rank]), self.model
        accelerator.__class__ = OverDataRanks
        self.gather_function = self._gather_for_metrics

    def _gather_for_metrics(self, data: Any) -> Any:
        return self.accelerator.gather_for_metrics(data, self.args.eval_use_gather_object)

    def get_total_train_batch_size(self, args: Any) -> int:
        """Over the data ranks."""
        return int(self._train_batch_size * args.gradient_accumulation_steps * self.accelerator.num_processes)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Generation needs the full weights. Any other evaluation runs on the shards."""
        with self._gathered() if getattr(self.args, "predict_with_generate", False) else nullcontext():
            return super().evaluation_loop(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if state_dict is None and self._is_parallel and self.engine.parts.view.is_spread:
            state_dict = self.engine.state_dict(rank0_only=not self.args.save_on_each_node)
        super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.engine.parts.store.has_more_than_the_model:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        self.engine.save(Path(output_dir, SHARDS), trainable_only=True)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and Path(checkpoint, SHARDS).is_dir():
            self.engine.load(Path(checkpoint, SHARDS))
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)
            self.engine.parts.stepper.runtime.steps = self.state.global_step  # It keys the dropout.

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._gathered():
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        with self._gathered():
            super()._load_best_model()
