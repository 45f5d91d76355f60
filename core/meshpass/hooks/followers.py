"""What a plugin offers in order to keep a second version of the weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

import torch


class WeightFollower(ABC):
    """The core keeps a sharded float32 copy of each trained weight for it, which starts as the weight.

    The copies are in checkpoints. `engine.using(name)` and `meshpass export --weights NAME` take them for the weights.

    Example:
        >>> class Largest(WeightFollower):
        ...     name = "largest"
        ...     def update(self, copies, weights): torch._foreach_maximum_(copies, weights)

    Attributes:
        evaluates: `evaluate` and `predict` use the copies.
    """

    name: ClassVar[str]
    evaluates: bool = False

    @abstractmethod
    def update(self, copies: list[torch.Tensor], weights: list[torch.Tensor]) -> None:
        """After each update, change this rank's shards of the copies in place. Each has its weight's shard."""
