"""Accelerate has no extension point, so the trainer's Accelerator is given this subclass."""

from __future__ import annotations

from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply


class OverDataRanks(Accelerator):  # type: ignore[misc]
    """Counts as one process the ranks that get the same samples, as those of a pipeline do. It wraps nothing in DDP.

    Attributes:
        data_ranks: for each process, which share of the samples is its.
        own_model: the one that Meshpass trains.
    """

    data_ranks: list[int]
    own_model: torch.nn.Module

    @property
    def num_processes(self) -> int:
        return max(self.data_ranks) + 1

    @property
    def process_index(self) -> int:
        return self.data_ranks[self.state.process_index]  # type: ignore[no-any-return]

    @property
    def dispatch_batches(self) -> bool | None:
        """Dispatching would give every process other samples."""
        return super().dispatch_batches if self.num_processes == len(self.data_ranks) else False

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        """Meshpass's model gets only the autocast."""
        if model is self.own_model:
            return super().prepare_model(model, False, True)
        return super().prepare_model(model, device_placement, evaluation_mode)

    def gather(self, tensor: Any) -> Any:
        """From one process for each share."""
        firsts = [self.data_ranks.index(share) for share in range(self.num_processes)]

        def of_firsts(rows: torch.Tensor) -> torch.Tensor:
            return rows.unflatten(0, (len(self.data_ranks), len(rows) // len(self.data_ranks)))[firsts].flatten(0, 1)

        gathered = super().gather(tensor)
        return gathered if firsts == list(range(len(self.data_ranks))) else recursively_apply(of_firsts, gathered)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Lists of objects likewise."""
        are_objects = isinstance(input_data, list) and (use_gather_object or not all(map(torch.is_tensor, input_data)))
        if are_objects and self.num_processes < len(self.data_ranks):
            is_first = self.data_ranks.index(self.process_index) == self.state.process_index
            return super().gather_for_metrics(input_data if is_first else [], True)
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """A sum counts each share once."""
        if reduction != "sum" or self.num_processes == len(self.data_ranks):
            return super().reduce(tensor, reduction, scale)
        stacked = self.gather(recursively_apply(lambda one: one[None], tensor))
        return recursively_apply(lambda rows: rows.sum(0), stacked)
