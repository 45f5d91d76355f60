"""Hook specs, plugin discovery, pass order and the strategy."""

from meshpass.hooks.backend import CodeBackend, chosen_backend
from meshpass.hooks.followers import WeightFollower
from meshpass.hooks.homes import StateHome, home_for, masters_of, steps_in_parts
from meshpass.hooks.passes import Context, Pass, PostPass, PrePass, order_passes
from meshpass.hooks.points import POINTS
from meshpass.hooks.registry import PluginInfo, Registry, only_plugins
from meshpass.hooks.reshard import RankBuilder, ReshardFunction
from meshpass.hooks.section import ByteSize, Section
from meshpass.hooks.specs import hookimpl, hookspec
from meshpass.hooks.strategy import Strategy, data_axes_of, records_of
from meshpass.layout import BATCH_AXIS

__all__ = [
    "BATCH_AXIS",
    "POINTS",
    "ByteSize",
    "CodeBackend",
    "Context",
    "Pass",
    "PluginInfo",
    "PostPass",
    "PrePass",
    "RankBuilder",
    "Registry",
    "ReshardFunction",
    "Section",
    "StateHome",
    "Strategy",
    "WeightFollower",
    "chosen_backend",
    "data_axes_of",
    "home_for",
    "hookimpl",
    "hookspec",
    "masters_of",
    "only_plugins",
    "order_passes",
    "records_of",
    "steps_in_parts",
]
