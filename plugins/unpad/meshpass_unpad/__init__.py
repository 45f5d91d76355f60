"""No work on rows that cannot reach the loss: padding, and positions whose label is ignored."""

from meshpass.plugin import Choice, OpRecord, PrePass, Section, Strategy, hookimpl
from meshpass_unpad.drop import DropDeadRows
from meshpass_unpad.ops import RECORDS

__all__: list[str] = []


class UnpadSection(Section):
    """Drops padding and unlabelled rows. With the section written out, it does so wherever it can."""

    name = "unpad"

    enable: bool = True
    """It is on once installed, for jobs that show signs of padding and are large enough to gain."""
    balance: bool = True
    """Deal the samples of a global batch to ranks and micro-batches by their live rows."""


@hookimpl
def meshpass_sections() -> list[type[Section]]:
    return [UnpadSection]


@hookimpl
def meshpass_ops() -> dict[str, OpRecord]:
    return RECORDS


@hookimpl
def meshpass_pre_passes(strategy: Strategy) -> list[PrePass]:
    return [DropDeadRows(strategy.unpad.balance, is_asked_for=bool(strategy.unpad.given()))]


@hookimpl
def meshpass_choices() -> list[Choice]:
    """None. Having the hook keeps the pass out of a planner's outline, where other plugins expect padded rows."""
    return []
