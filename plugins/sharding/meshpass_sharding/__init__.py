"""ZeRO: optimizer state, gradients and parameters in even shards over the ranks that replicate them."""

from typing import Literal

from pydantic import Field

from meshpass.plugin import Choice, Outline, PrePass, ReshardFunction, Section, Strategy, hookimpl
from meshpass_sharding.choices import choices
from meshpass_sharding.reshards import AlongShardAxis, TotalOfGroups
from meshpass_sharding.zero import Zero

__all__: list[str] = []


class ShardingSection(Section):
    """ZeRO: each data-parallel rank keeps and updates one shard of every parameter."""

    name = "sharding"

    stage: Literal[1, 2, 3] = 1
    """1 shards the optimizer's state, 2 also the gradients, 3 also the parameters."""
    degree: int | None = Field(default=None, ge=1, strict=True)
    """How many consecutive ranks share one copy: a divisor of the ranks along `axes`, by default all of them."""
    axes: list[str] | None = Field(default=None, min_length=1)
    """The mesh axes to shard over, by default the data axes and `cp`. A weight uses those it is replicated on."""


@hookimpl
def meshpass_sections() -> list[type[Section]]:
    return [ShardingSection]


@hookimpl
def meshpass_choices(outline: Outline) -> list[Choice]:
    return list(choices(outline))


@hookimpl
def meshpass_pre_passes(strategy: Strategy) -> list[PrePass]:
    return [Zero(strategy.sharding.stage, strategy.sharding.degree, strategy.sharding.axes)]


@hookimpl
def meshpass_reshard_functions() -> list[ReshardFunction]:
    return [AlongShardAxis(), TotalOfGroups()]
