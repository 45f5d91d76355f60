"""Several optimizers, or schedulers, where the rest of the Engine expects one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import optim

from meshpass.errors import CheckpointError, StrategyError


class Optimizers(optim.Optimizer):
    """Shows its members' groups as its own. Each member is stepped on its own."""

    def __init__(self, members: Sequence[optim.Optimizer]) -> None:
        self.members = list(members)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"members": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for member, state in zip(self.members, state_dict["members"], strict=True):
            member.load_state_dict(state)


class Schedulers:
    """Steps and stores all of them."""

    def __init__(self, members: Sequence[Any]) -> None:
        self.members = list(members)

    def step(self) -> None:
        for member in self.members:
            member.step()

    def state_dict(self) -> dict[str, Any]:
        return {"members": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(state_dict["members"]) != len(self.members):
            raise CheckpointError("The checkpoint has another number of schedulers.\n  Pass load_optimizer=False.")
        for member, state in zip(self.members, state_dict["members"], strict=True):
            member.load_state_dict(state)


def one_optimizer(given: Any) -> Any:
    """An optimizer or None as it is, and a list of them as one."""
    members = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
    for member in members:
        if not isinstance(member, optim.Optimizer):
            raise StrategyError(f"The optimizer is a {type(member).__name__}.\n  Pass a torch.optim.Optimizer.")
    return Optimizers(members) if len(members) > 1 else next(iter(members), None)


def one_scheduler(given: Any) -> Any:
    """Likewise for schedulers."""
    if not isinstance(given, list | tuple):
        return given
    return Schedulers(given) if len(given) > 1 else next(iter(given), None)


def members_of(one: Any) -> list[Any]:
    """The optimizers or schedulers that the user gave."""
    return one.members if isinstance(one, Optimizers | Schedulers) else [one]


def kind_of(one: Any) -> str:
    """Their classes, as a checkpoint records them."""
    return "+".join(type(member).__name__ for member in members_of(one))
