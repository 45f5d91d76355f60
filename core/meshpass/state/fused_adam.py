"""A fused Adam step as one kernel call a group, without `Optimizer.step`'s Python for each parameter.

The kernel, its arguments and the optimizer's state are those of `step`, so the result has the same bits.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import is_, itemgetter
from typing import Any

import torch
from torch import optim

from meshpass._torch import fused_adam, note_stepped, steps_unobserved

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


@dataclass
class _Share:
    """A parameter group's part in an update.

    Attributes:
        gradient_positions: where its weights stand among all that are updated.
        state_positions: where they stand in the optimizer's state. The state is not held, since it may be replaced.
        counts: its step counts, as views of `flat_counts`.
    """

    group: dict[str, Any]
    weights: list[torch.Tensor]
    gradient_positions: list[int]
    state_positions: list[int]
    flat_counts: torch.Tensor | None = None
    counts: tuple[torch.Tensor, ...] = ()

    def step(self, gradients: Sequence[torch.Tensor], states: list[dict[str, Any]]) -> bool:
        """Returns whether it has put new counts in the states."""
        keys = _MOMENTS[: 2 + self.group["amsgrad"]]
        moments = [list(map(itemgetter(key), states)) if key in keys else [] for key in _MOMENTS]
        counts = list(map(itemgetter("step"), states))
        is_new = not all(map(is_, counts, self.counts)) or not self.counts
        if is_new or self.flat_counts is None:
            self.flat_counts = torch.stack(counts)
            self.counts = self.flat_counts.unbind()
            for state, view in zip(states, self.counts, strict=True):
                state["step"] = view
        self.flat_counts.add_(1)
        fused_adam(self.weights, [gradients[i] for i in self.gradient_positions], moments, self.counts, self.group)
        return is_new


class FusedAdam:
    """Steps a stock `Adam` or `AdamW`. `has_new_counts` says whether the last step replaced entries of the state."""

    def __init__(self, optimizer: optim.Optimizer, original_of: Mapping[int, torch.Tensor]) -> None:
        self._optimizer, self._original_of = optimizer, original_of
        self.has_new_counts = False
        self._seen: list[object] = []
        self._shares: list[_Share] | None = None

    def step(self, weights: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]) -> bool:
        """Update these parameters. False, with nothing changed, if the optimizer's own `step` has to."""
        optimizer = self._optimizer
        if type(optimizer) not in (optim.Adam, optim.AdamW) or not steps_unobserved(optimizer):
            return False
        # Hashing a tensor runs Python, so the shares are worked out again only when one of these has been replaced.
        members = chain.from_iterable((group, *group["params"]) for group in optimizer.param_groups)
        seen = [weights, *members, None, *optimizer.state]  # None marks where the last group ends.
        if len(seen) != len(self._seen) or not all(map(is_, seen, self._seen)):
            self._seen, self._shares = seen, self._shares_of(weights)
        every_state = list(optimizer.state.values())
        work = [(share, [every_state[i] for i in share.state_positions]) for share in self._shares or ()]
        if self._shares is None or not all(_is_plain(share.group) and all(states) for share, states in work):
            return False
        # The label that `step` has in a profile.
        with torch.profiler.record_function(f"Optimizer.step#{type(optimizer).__name__}.step"):
            self.has_new_counts = sum(share.step(gradients, states) for share, states in work) > 0
        note_stepped(optimizer)
        return True

    def _shares_of(self, weights: Sequence[torch.Tensor]) -> list[_Share] | None:
        """None if a weight has no state yet, or a group has several dtypes."""

        def key(tensor: torch.Tensor) -> int:
            return id(self._original_of.get(id(tensor), tensor))

        updated, in_state = ({key(t): i for i, t in enumerate(tensors)} for tensors in (weights, self._optimizer.state))
        shares = []
        for group in self._optimizer.param_groups:
            if own := [key(member) for member in group["params"] if key(member) in updated]:
                positions = [updated[one] for one in own]
                if len({weights[i].dtype for i in positions}) > 1 or not all(one in in_state for one in own):
                    return None
                shares.append(_Share(group, [weights[i] for i in positions], positions, [in_state[one] for one in own]))
        return shares


def _is_plain(group: dict[str, Any]) -> bool:
    numbers = all(isinstance(setting, float | int) for setting in (group["lr"], *group["betas"]))
    return bool(group["fused"] and numbers and not group["differentiable"])
