"""Having the kernel that makes a weight's gradient add it to the sum over micro-batches itself.

That saves writing and reading a tensor of the weight's size in each micro-batch.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from meshpass.codegen.calls import Call, Intrinsic

aten = torch.ops.aten


def add_in_place(calls: list[Call], device: torch.device) -> list[Call]:
    """The calls, with each such kernel and its `rt.accumulate` as one, where the kernel stood."""
    uses = Counter(var for call in calls for var in call.read)
    fused: dict[Call, Call | None] = {}
    for call in calls:
        if call.function == Intrinsic.ACCUMULATE:
            key, term, slot, _ = call.args
            maker = term.call
            if uses[term] != 1 or not (maker and maker.op and call.op) or maker.op.phase is not call.op.phase:
                continue
            if maker.op.job == call.op.job and (form := _adding_form(maker, device)):
                fused[maker], fused[call] = Call(form[0], [key, *form[1], slot], {}, [], maker.op, True), None
    return [kept for call in calls if (kept := fused.get(call, call))]


def _adding_form(kernel: Call, device: torch.device) -> tuple[Intrinsic, list[Any]] | None:
    if kernel.kwargs:
        return None
    if kernel.function is aten.mm.default:
        return Intrinsic.ACCUMULATE_PRODUCT, kernel.args
    if adds_rows(kernel, device):
        rows, indices, count, padding, _ = kernel.args
        return Intrinsic.ACCUMULATE_ROWS, [rows, indices, count, padding]
    return None


def adds_rows(kernel: Call, device: torch.device) -> bool:
    """Whether this is an embedding's gradient whose rows may be added straight to another tensor."""
    # On a GPU, index_add_ sums in no fixed order, and replicas would drift apart.
    if kernel.function is not aten.embedding_dense_backward.default or device.type != "cpu":
        return False
    # In half precision, single rows would be lost against a sum that has grown.
    rows, *_, scaled = kernel.args
    return not scaled and rows.tensor.dtype.itemsize >= 4
