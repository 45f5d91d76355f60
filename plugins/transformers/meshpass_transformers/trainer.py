"""What a trainer does differently under Meshpass. Its loop, its loss and its logging stay its own."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import gather_object
from transformers.trainer import SCHEDULER_NAME, Trainer

from meshpass import auto
from meshpass_transformers.accelerator import OverDataRanks

SHARDS = "meshpass"
"""In a trainer's checkpoint, the folder that stands for `optimizer.pt` when the optimizer's state is spread."""


class Parallelized(Trainer):  # type: ignore[misc]
    """Mixed in before the trainer's class. The model stays unwrapped, since trainers also call it directly."""

    meshpass_strategy: Any = None
    _parallel: Any = None
    _loss_kind: str | None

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
        self._loss_kind = None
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

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Each time that checkpointing is turned on, as TRL does in every step, transformers adds this hook again.

        Every new one would need a new program, and all but the first do nothing.
        """
        for hooks in (module._forward_hooks for module in self.model.modules() if len(module._forward_hooks) > 1):
            repeated = [
                key for key, hook in hooks.items() if getattr(hook, "__name__", "") == "make_inputs_require_grads"
            ]
            for key in repeated[1:]:
                del hooks[key]
        return super()._prepare_inputs(inputs)

    def floating_point_ops(self, inputs: Any) -> int:
        """They are added up over all processes, of which several may have these samples."""
        return int(super().floating_point_ops(inputs) * self.accelerator.num_processes // self.args.world_size)

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        """When it generates, Seq2SeqTrainer takes the model's mean without `compute_loss`."""
        labels = inputs.get("labels")
        loss, *rest = super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        if generates and loss is not None and labels is not None and self._loss_kind != "own":
            loss = self._weighted(loss, labels.ne(-100).sum().to(loss.device))
        return loss, *rest

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Generation needs the full weights. Any other evaluation runs on the shards."""
        with self._gathered() if getattr(self.args, "predict_with_generate", False) else nullcontext():
            return super().evaluation_loop(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        with ExitStack() as stack:
            if self._is_parallel:
                stack.enter_context(self.engine.parts.stepper.routes.lifted())  # type: ignore[attr-defined]
                if _is_saved_from_its_modules(self.model):
                    stack.enter_context(self.engine.gathered())
                elif state_dict is None and self.engine.parts.view.is_spread:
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

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._gathered():
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        with self._gathered():
            super()._load_best_model()


def _is_saved_from_its_modules(model: torch.nn.Module) -> bool:
    """For these adapters, peft reads or calls the model on the rank that saves, whatever state dict it is given."""
    settings = ("modules_to_save", "trainable_token_indices", "is_prompt_learning")
    return any(getattr(one, name, None) for one in getattr(model, "peft_config", {}).values() for name in settings)
