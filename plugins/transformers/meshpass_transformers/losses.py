"""Weighing the ranks' losses, so that they make the loss of one process."""

from __future__ import annotations

from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import Trainer


class WeighedLosses(Trainer):  # type: ignore[misc]
    """Mixed in just before `Trainer`, so that a subclass that calls `super().compute_loss` comes through here."""

    _loss_kind: str | None = None

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any) -> Any:
        """Where DDP would average the ranks' means, weigh them so that they make the mean of one process."""
        result = super().compute_loss(model, inputs, return_outputs, *args, **kwargs)
        if self.label_smoother or self.compute_loss_func or model is not self.model:
            return result
        labels = inputs.get("labels")
        count = labels[..., int(self._loss_shifts_labels) :].ne(-100).sum() if getattr(labels, "ndim", 0) else None
        loss, total = result[0] if return_outputs else result, args[0] if args else kwargs.get("num_items_in_batch")
        if (shares := self.accelerator.num_processes) == 1:
            return result
        if self._loss_kind in (None, "ignores the total") and torch.is_grad_enabled() and self._is_parallel:
            self._loss_kind = self._kind_of_loss(count)
        elif self._loss_kind is None and not model.training and total is not None:
            other = super().compute_loss(model, inputs, False, num_items_in_batch=total * 2)
            self._loss_kind = "ignores the total" if all(gather_object([bool(other == loss)])) else "global"
        if self._loss_kind in (None, "global"):
            return result
        if self.args.average_tokens_across_devices and self.model_accepts_loss_kwargs and total is not None:
            loss = loss / shares  # The trainer took it for this rank's part of a global mean.
        if self._loss_kind != "own" and count is not None:
            loss = self._weighted(loss, count)
        return (loss, result[1]) if return_outputs else loss

    def _weighted(self, loss: torch.Tensor, count: torch.Tensor) -> Any:
        return loss.where(count > 0, 0) * (
            count * self.accelerator.num_processes / self.accelerator.gather(count).sum()
        )

    def _kind_of_loss(self, labels: torch.Tensor | None) -> str:
        """Some models, such as T5, take `num_items_in_batch` and ignore it. The compiled step shows what they do."""
        plan, count = self.engine.parts.stepper.last_plan, self.engine.logs.get("loss_count")
        if plan is None or any(entry.value.name == "num_items_in_batch" for entry in plan.global_program.inputs):
            return "global"
        return "mean of labels" if all(gather_object([labels is not None and bool(count == labels)])) else "own"
