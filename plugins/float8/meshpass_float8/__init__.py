"""Linear layers in float8 with dynamic scaling. Sharded weights are gathered in float8 too."""

from typing import Literal

from meshpass.plugin import OpRecord, PrePass, Section, Strategy, hookimpl
from meshpass_float8.choose import ChooseLinears
from meshpass_float8.convert import ConvertLinears
from meshpass_float8.ops import RECORDS
from meshpass_float8.recipes import RECIPES

__all__: list[str] = []


class Float8Section(Section):
    """Linear layers multiply in float8, in forward and backward, with scales that follow each tensor's maximum."""

    name = "float8"
    approximates = True

    recipe: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] = "tensorwise"
    """One scale a tensor; one a row; or one a row, with the weight's gradient in high precision."""
    include: list[str] | None = None
    """Globs over the paths of the modules to convert. By default, every linear but heads and routers."""
    exclude: list[str] = []  # noqa: RUF012  pydantic copies it.
    """Globs over the paths of modules to leave as they are."""
    emulate: bool = False
    """On a GPU too, multiply the rounded numbers in float32. For GPUs without float8 kernels."""


@hookimpl
def meshpass_sections() -> list[type[Section]]:
    return [Float8Section]


@hookimpl
def meshpass_ops() -> dict[str, OpRecord]:
    return RECORDS


@hookimpl
def meshpass_pre_passes(strategy: Strategy) -> list[PrePass]:
    options = strategy.float8
    return [ChooseLinears(options.include, options.exclude), ConvertLinears(RECIPES[options.recipe], options.emulate)]
