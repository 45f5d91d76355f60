"""Optimizer state and master weights on the host or in a folder, and updates during backward."""

import torch

from meshpass.plugin import PostPass, PrePass, Section, StateHome, Strategy, hookimpl
from meshpass_offload.early import UpdateEarly
from meshpass_offload.homes import CpuHome, GpuHome
from meshpass_offload.obstacles import FindObstacles
from meshpass_offload.section import OffloadSection

__all__: list[str] = []


@hookimpl
def meshpass_sections() -> list[type[Section]]:
    return [OffloadSection]


@hookimpl
def meshpass_pre_passes(strategy: Strategy) -> list[PrePass]:
    return [FindObstacles(strategy.offload)]


@hookimpl
def meshpass_post_passes(strategy: Strategy) -> list[PostPass]:
    return [UpdateEarly(strategy.offload)]


@hookimpl
def meshpass_state_homes(strategy: Strategy, device: torch.device) -> list[StateHome]:
    return [CpuHome(strategy.offload) if device.type == "cpu" else GpuHome(strategy.offload, device)]
