"""A step that the user's own function describes: it calls the model, as often as it likes, and gives the loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch

from meshpass.capture.batch import Alone
from meshpass.capture.captured_module import CapturedModule, OutputForm, Task, as_loss
from meshpass.errors import CaptureError


class WithObjective(CapturedModule):
    """Its `loss` is the objective. Prediction calls the model itself."""

    @property
    def keywords(self) -> tuple[frozenset[str], bool]:
        """The objective gets the batch as it is."""
        return frozenset(), True

    def compute(
        self, batch: Any, task: Task, loss: Callable[..., Any] | None = None
    ) -> tuple[dict[str, torch.Tensor], OutputForm | None]:
        """The loss, and the objective's other entries."""
        if task == "predict":
            return super().compute(batch, task)
        if task == "measure":
            raise CaptureError(
                "An objective shows metrics no output.\n  Return what they would measure beside the loss."
            )
        objective = loss or self.loss
        assert objective is not None
        given = objective(self.model, batch.tensor if isinstance(batch, Alone) else batch)
        entries = dict(given) if isinstance(given, Mapping) else {"loss": given}
        if "loss" not in entries:
            raise CaptureError(f"The objective returns the keys {list(entries)}.\n  Put the loss under 'loss'.")
        results = {"loss": as_loss(entries.pop("loss"), "Reduce it with mean or sum")}
        return results | {name: _logged(name, entry) for name, entry in entries.items() if entry is not None}, None


def _logged(name: Any, entry: Any) -> torch.Tensor:
    if not isinstance(name, str) or name == "grad_norm" or name.startswith("("):
        raise CaptureError(f"The objective returns an entry named {name!r}, which logs cannot take.\n  Rename it.")
    if isinstance(entry, Real | torch.SymInt | torch.SymFloat):
        return torch.ones((), dtype=torch.float64) * entry  # type: ignore[no-any-return, operator]
    if not isinstance(entry, torch.Tensor):
        raise CaptureError(f"The objective's {name!r} is a {type(entry).__name__}.\n  Return tensors or numbers.")
    return entry.detach()
