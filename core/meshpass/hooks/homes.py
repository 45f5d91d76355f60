"""What a plugin offers in order to keep the optimizer's state, and master weights, outside the device's memory."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from meshpass.errors import PluginError, StrategyError
from meshpass.hooks.strategy import Strategy
from meshpass.ir import Program


class StateHome(ABC):
    """Memory for one rank's optimizer state and master weights. The core moves them there, and keeps them there.

    It is also made for estimates, for a device that may be absent, so it takes nothing before `reserve`.

    Example:
        >>> @hookimpl
        ... def meshpass_state_homes(strategy, device): return [MyHome(device)]

    Attributes:
        is_apart: its memory is not the device's, so estimates leave out what lies there.
    """

    is_apart: bool = True

    @abstractmethod
    def reserve(self, entries: Sequence[int], masters: Sequence[int]) -> None:
        """Have room for tensors of these numbers of bytes, those that it holds included. An error reaches all ranks."""

    @abstractmethod
    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor lies here."""

    @abstractmethod
    def take(self, tensor: torch.Tensor, is_master: bool) -> torch.Tensor:
        """A copy that lies here, or the tensor itself if there is no room. Programs read a master on their device."""

    @abstractmethod
    def part_bytes(self, total: int) -> int:
        """How many bytes of a rank's `total` of parameters to update at a time, where the optimizer allows that."""

    def fetched(self, entries: Sequence[torch.Tensor]) -> AbstractContextManager[object]:
        """Inside, the `.data` of these tensors of the state is on the device. What is written to it there is kept."""
        return nullcontext()

    def run_first(self, update: Callable[[], None]) -> None:
        """Run to its end an update in which the optimizer makes its state, in ordinary memory that `take` frees."""
        update()

    def start(self, update: Callable[[], None]) -> None:
        """Run an early update, now or beside the rest of the step, after those that were started before it."""
        update()

    def wait(self) -> None:  # noqa: B027
        """Return when the updates that were started are over, or raise what one of them did."""


def home_for(strategy: Strategy, device: torch.device) -> StateHome | None:
    """The home that a plugin offers, if one does."""
    offered = strategy.collect("meshpass_state_homes", device=device)
    for plugin, one in offered:
        if not isinstance(one, StateHome):
            raise PluginError(f"The plugin {plugin!r} returns {one!r} from meshpass_state_homes, not a StateHome.")
    if len(offered) > 1:
        raise StrategyError(
            f"The plugins {offered[0][0]!r} and {offered[1][0]!r} both offer to keep the optimizer's state.\n"
            "  Turn one off."
        )
    return offered[0][1] if offered else None


def masters_of(program: Program) -> set[str]:
    """The states that only the update takes, and that share memory with no other copy of their weight."""
    copies = Counter((state.source, state.value.dtype) for state in program.states.values())
    return {
        name
        for name, state in program.states.items()
        if {op.kind for op in state.value.users} == {"update"} and copies[state.source, state.value.dtype] == 1
    }


def steps_in_parts(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a `step` for each part of the gradients equals one for all. Another class may count its calls."""
    return str(inspect.unwrap(type(optimizer).step).__module__).startswith("torch.optim.")
