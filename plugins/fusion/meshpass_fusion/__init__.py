"""A head and its cross-entropy in blocks of rows, so that the logits never exist whole."""

from pydantic import PositiveInt

from meshpass.plugin import Choice, OpRecord, PrePass, Section, Strategy, hookimpl
from meshpass_fusion.fuse import FuseHeads
from meshpass_fusion.ops import RECORDS

__all__: list[str] = []


class FusionSection(Section):
    """Computes a head and its cross-entropy in blocks. With the section written out, it does so for any size."""

    name = "fusion"

    enable: bool = True
    """It is on once installed, for heads that are large enough to gain."""
    block_rows: PositiveInt | None = None
    """The most rows whose logits exist at once. By default it follows from the head's shape and the device."""


@hookimpl
def meshpass_sections() -> list[type[Section]]:
    return [FusionSection]


@hookimpl
def meshpass_ops() -> dict[str, OpRecord]:
    return RECORDS


@hookimpl
def meshpass_pre_passes(strategy: Strategy) -> list[PrePass]:
    return [FuseHeads(strategy.fusion.block_rows, is_asked_for=bool(strategy.fusion.given()))]


@hookimpl
def meshpass_choices() -> list[Choice]:
    """None. Having the hook keeps the pass out of a planner's outline, where other plugins expect the head as it is."""
    return []
