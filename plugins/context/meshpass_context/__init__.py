"""Context parallelism: each rank keeps some of every sample's positions, and attention brings them together."""

from typing import Literal

from meshpass.plugin import Choice, OpRecord, Outline, PrePass, Section, Strategy, hookimpl
from meshpass_context.choices import choices
from meshpass_context.ops import RECORDS
from meshpass_context.report import ReportGathers
from meshpass_context.split import SplitPositions
from meshpass_context.travel import ScheduleKeys

__all__: list[str] = []


class ContextSection(Section):
    """Context parallelism: each sample's positions are spread over the mesh axis `cp`."""

    name = "context"

    mode: Literal["auto", "heads", "gather", "ring"] = "auto"
    """Around attention: swap positions for `heads`, `gather` keys and values, or pass them round a `ring`."""


@hookimpl
def meshpass_sections() -> list[type[Section]]:
    return [ContextSection]


@hookimpl
def meshpass_ops() -> dict[str, OpRecord]:
    return RECORDS


@hookimpl
def meshpass_pre_passes(strategy: Strategy) -> list[PrePass]:
    return [SplitPositions(strategy.context.mode), ReportGathers(), ScheduleKeys()]


@hookimpl
def meshpass_choices(outline: Outline) -> list[Choice]:
    return list(choices(outline))
