"""transformers' and TRL's trainers, with Meshpass in the place of DDP."""

from __future__ import annotations

from typing import Any, TypeVar

from transformers import Trainer

from meshpass.auto import MeshpassError
from meshpass_transformers.losses import WeighedLosses
from meshpass_transformers.trainer import Parallelized

__all__ = ["parallelize"]

T = TypeVar("T", bound=type)


def parallelize(trainer_class: T, strategy: Any = None) -> T:
    """A subclass of the trainer that takes the same arguments, and trains under the strategy.

    Example:
        >>> trainer = parallelize(SFTTrainer, "strategy.yaml")(model=model, args=args, train_dataset=data)
    """
    if not isinstance(trainer_class, type) or not issubclass(trainer_class, Trainer):
        raise MeshpassError(f"{trainer_class!r} is no subclass of Trainer.\n  Pass the class, not a trainer.")
    bases = (Parallelized, WeighedLosses) if trainer_class is Trainer else (Parallelized, trainer_class, WeighedLosses)
    return type(trainer_class.__name__, bases, {"meshpass_strategy": strategy})  # type: ignore[return-value]
