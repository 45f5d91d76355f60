"""Expert parallelism: each rank keeps some of the experts, and tokens travel to them."""

from meshpass.plugin import Choice, OpRecord, Outline, PrePass, Section, hookimpl
from meshpass_expert.choices import choices
from meshpass_expert.layers import AXIS
from meshpass_expert.ops import RECORDS
from meshpass_expert.overlap import ReturnGradientsEarly
from meshpass_expert.spread import SpreadExperts

__all__: list[str] = []


class ExpertSection(Section):
    """Expert parallelism: the experts are spread over the mesh axis `ep`, which is a data axis for all other layers."""

    name = "expert"


@hookimpl
def meshpass_sections() -> list[type[Section]]:
    return [ExpertSection]


@hookimpl
def meshpass_data_axes() -> list[str]:
    return [AXIS]


@hookimpl
def meshpass_ops() -> dict[str, OpRecord]:
    return RECORDS


@hookimpl
def meshpass_pre_passes() -> list[PrePass]:
    return [SpreadExperts(), ReturnGradientsEarly()]


@hookimpl
def meshpass_choices(outline: Outline) -> list[Choice]:
    return list(choices(outline))
