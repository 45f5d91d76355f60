"""The keys that each query of a mask sees, as one range, without computing a row of it.

Comparing every element takes minutes at a hundred thousand positions. Most masks only compare the positions of
queries with those of keys, which are sorted, so a binary search finds where each row changes.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from meshpass.ir import Op, Value

Band = tuple[torch.Tensor, torch.Tensor]
"""For each query, the first key that it sees and the one after the last."""

_MIRRORED = {
    "aten.le": "aten.ge",
    "aten.lt": "aten.gt",
    "aten.ge": "aten.le",
    "aten.gt": "aten.lt",
    "aten.eq": "aten.eq",
}
_BOTH = ("aten.__and__", "aten.bitwise_and", "aten.logical_and")


def band_of(mask: Value, queries: int, keys: int, whole: Callable[[Value], torch.Tensor]) -> Band | None:
    """None if the mask is of another form. `whole` computes a small value, with size 1 where it does not change."""
    op, rows = mask.producer, torch.arange(queries, device="cpu")
    everything = torch.zeros_like(rows), torch.full_like(rows, keys)
    if op is None or mask.dtype is not torch.bool:
        return None
    if op.kind == "aten.full":
        return everything if op["fill_value"] else None
    if mask.shape[-2:] != (queries, keys) or 1 in (queries, keys):
        return everything if whole(mask).all() else None
    if op.kind in _MIRRORED:
        return _compared(op, everything, whole)
    is_view = op.kind == "aten.expand" or (op.kind == "aten.reshape" and op["self"].shape[-2:] == (queries, keys))
    if not (is_view or op.kind == "aten.tril" or (op.kind in _BOTH and len(op.operands) == 2)):
        return None
    first, last = everything
    for operand in op.operands:
        if (band := band_of(operand, queries, keys, whole)) is None:
            return None
        first, last = first.maximum(band[0]), last.minimum(band[1])
    return first, last.minimum(rows + op["diagonal"] + 1) if op.kind == "aten.tril" else last


def _compared(op: Op, everything: Band, whole: Callable[[Value], torch.Tensor]) -> Band | None:
    """A comparison of one integer for each key with one for each query."""
    if len(op.operands) != 2 or any(value.dtype is not torch.int64 or not value.shape for value in op.operands):
        return None
    (of_keys, of_queries), kind = op.operands, op.kind
    if of_keys.shape[-1] == 1:
        of_keys, of_queries, kind = of_queries, of_keys, _MIRRORED[kind]
    if of_queries.shape[-1] != 1 or of_keys.shape[-2:-1] not in ((), (1,)):
        return None
    columns, rows = whole(of_keys), whole(of_queries)
    if columns.numel() != columns.shape[-1] or rows.numel() != rows.shape[-2] or (columns.diff() < 0).any():
        return None
    first, last = everything
    columns, rows = (
        columns.flatten().expand(of_keys.shape[-1]).contiguous(),
        rows.flatten().expand_as(first).contiguous(),
    )
    below, up_to = (torch.searchsorted(columns, rows, right=right) for right in (False, True))
    bands = {"aten.le": (first, up_to), "aten.lt": (first, below), "aten.ge": (below, last), "aten.gt": (up_to, last)}
    return bands.get(kind, (below, up_to))
