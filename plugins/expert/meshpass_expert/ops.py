"""The bookkeeping of a dispatch. Each op takes any number of rows, none included."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from meshpass.plugin import Op, OpRecord, Rule

Triple = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _sort(choices: torch.Tensor, experts: int, ranks: int) -> Triple:
    """The order that sorts rows by expert, its inverse, and the rows of each rank's experts.

    A choice past the last expert counts for none, and stays at home.
    """
    ordered, order = choices.sort(stable=True)
    slots = -(-experts // ranks)
    starts = torch.searchsorted(ordered, torch.arange(ranks * slots + 1, device=choices.device).clamp_(max=experts))
    places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=order.device))
    return order, places, starts.diff().view(1, ranks, slots)


def _sort_on_fakes(choices: torch.Tensor, experts: int, ranks: int) -> Triple:
    order, places = (choices.new_empty(choices.shape, dtype=torch.int64) for _ in range(2))
    return order, places, order.new_empty(1, ranks, -(-experts // ranks))


def _reorder(rows: torch.Tensor, order: torch.Tensor, _inverse: torch.Tensor) -> torch.Tensor:
    """Rows that stayed at home are missing from the end, and count as zeros."""
    if len(rows) < len(order):
        rows = torch.cat([rows, rows.new_zeros(len(order) - len(rows), *rows.shape[1:])])
    return rows.index_select(0, order)


def _arrivals(counts: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """For each row that has arrived, sender by sender, the number of its expert among this rank's."""
    numbers = torch.arange(counts.shape[-1], device=counts.device).repeat(len(counts))
    return numbers.repeat_interleave(counts.flatten(), output_size=len(rows))


_LIBRARY = torch.library.Library("expert", "DEF")
_LIBRARY.define("sort(Tensor choices, int experts, int ranks) -> (Tensor, Tensor, Tensor)")
_LIBRARY.define("reorder(Tensor rows, Tensor order, Tensor inverse) -> Tensor")
_LIBRARY.define("arrivals(Tensor counts, Tensor rows) -> Tensor")
for _name, _real, _fake in (
    ("sort", _sort, _sort_on_fakes),
    ("reorder", _reorder, lambda rows, order, _: rows.new_empty(order.shape[0], *rows.shape[1:])),
    ("arrivals", _arrivals, lambda counts, rows: counts.new_empty(rows.shape[0])),
):
    _LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    _LIBRARY.impl(_name, _fake, "Meta")

SORT, REORDER, ARRIVALS = (getattr(torch.ops.expert, name).default for name in ("sort", "reorder", "arrivals"))


def _reorder_rule(op: Op) -> Rule:
    return Rule.of(op, ["_...", "_", "_"], ["_..."], linear=[{0}])


def _reorder_back(args: Mapping[str, Any], _results: Any, gradients: list[torch.Tensor]) -> list[torch.Tensor | None]:
    return [REORDER(gradients[0], args["inverse"], args["order"]), None, None]


RECORDS = {
    "expert.sort": OpRecord(lambda op: Rule.of(op, ["_"], ["_", "_", "___"])),
    "expert.reorder": OpRecord(_reorder_rule, precision="follow", backward=_reorder_back),
    # The rows give only their number, so ranks that split their features each have the whole answer, and not a term.
    "expert.arrivals": OpRecord(lambda op: Rule.of(op, ["___", "_..."], ["_"], reduction="max")),
}
