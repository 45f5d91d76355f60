"""An exponential moving average of the weights, sharded over the ranks."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field

from meshpass.plugin import Section, Strategy, WeightFollower, hookimpl

__all__: list[str] = []


class EmaSection(Section):
    """A moving average of the trained weights, for `engine.using("ema")` and `meshpass export --weights ema`."""

    name = "ema"

    decay: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """After each update the average keeps this share of itself, and takes the rest from the weights."""
    evaluate: bool = False
    """`evaluate`, `predict` and the validation in `fit` use the average."""


@dataclass
class Average(WeightFollower):
    """It starts from the weights before the first update."""

    name = "ema"

    decay: float = 0.999
    evaluates: bool = False

    def update(self, copies: list[torch.Tensor], weights: list[torch.Tensor]) -> None:
        torch.optim.swa_utils.get_ema_multi_avg_fn(self.decay)(copies, weights, None)  # type: ignore[no-untyped-call]


@hookimpl
def meshpass_sections() -> list[type[Section]]:
    return [EmaSection]


@hookimpl
def meshpass_weight_followers(strategy: Strategy) -> list[WeightFollower]:
    return [Average(strategy.ema.decay, strategy.ema.evaluate)]
