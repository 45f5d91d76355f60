"""Having the kernel that makes a gradient write it where it is reduced."""

from __future__ import annotations

from collections import Counter

import torch

from meshpass.codegen.accumulate_in_place import adds_rows
from meshpass.codegen.calls import RESHAPES, Call, Intrinsic, Var
from meshpass.ir import Op
from meshpass.ops import Meta

aten = torch.ops.aten

_TAKES_OUT = (aten.mm.default, aten.add.Tensor, aten.mul.Tensor, aten.sum.dim_IntList)


def write_into_buckets(calls: list[Call], device: torch.device) -> list[Call]:
    """The calls, without the copies into buckets that a kernel can spare. Some new ones belong to the set-up."""
    writer = _Writer(calls, device)
    for call in calls:
        if (
            call.function == Intrinsic.COPY_INTO
            and call.args[0].call.function == Intrinsic.BUCKET
            and writer.redirect(*call.args)
        ):
            writer.replaced[call] = []
    return [made for call in calls for made in writer.replaced.get(call, [call])] + writer.views


class _Writer:
    def __init__(self, calls: list[Call], device: torch.device) -> None:
        self._uses, self._device = Counter(var for call in calls for var in call.read), device
        self.replaced: dict[Call, list[Call]] = {}
        self.views: list[Call] = []

    def redirect(self, slot: Var, gradient: Var) -> bool:
        """Make `gradient` in `slot`, if its maker can."""
        maker = self._only_for_this(gradient)
        if maker is None:
            return False
        (made,) = maker.made
        if adds_rows(maker, self._device):
            self.replaced[maker] = [_adding_rows(self._shaped(slot, made), maker, maker.op, fresh=True)]
        elif maker.function is aten._to_copy.default:
            self.replaced[maker] = [
                Call(Intrinsic.COPY_INTO, [self._shaped(slot, made), maker.args[0]], {}, [], maker.op, True)
            ]
        elif maker.function in _TAKES_OUT:
            if not self._adds_rows_to_first_term(slot, maker):
                maker.kwargs, maker.outputs = {**maker.kwargs, "out": self._shaped(slot, made)}, []
                maker.effect = True
        else:
            return False
        return True

    def _adds_rows_to_first_term(self, slot: Var, total: Call) -> bool:
        """A head's gradient plus that of the embedding it is tied to needs no tensor of their size."""
        (made,) = total.made
        if total.function is not aten.add.Tensor or total.kwargs or [v.meta for v in total.read] != [made.meta] * 2:
            return False
        first, second = total.read
        lookup = self._only_for_this(second)
        if lookup is None or not adds_rows(lookup, self._device) or lookup.made != [second]:
            return False
        if not (lookup.op and total.op and lookup.op.job == total.op.job and self.redirect(slot, first)):
            return False
        self.replaced[lookup] = []
        self.replaced[total] = [_adding_rows(self._shaped(slot, made), lookup, total.op, fresh=False)]
        return True

    def _only_for_this(self, var: Var) -> Call | None:
        """The kernel behind any reshapes, if it runs in the step and nothing else reads or changes its result."""
        while self._uses[var] == 1 and var.call and var.call.function in RESHAPES:
            var = var.call.args[0]
        alone = self._uses[var] == 1 and var.tensor.is_contiguous and not var.memory.mutated
        return var.call if alone and var.call and var.call.op and var.call.outputs is var else None

    def _shaped(self, slot: Var, like: Var) -> Var:
        if slot.tensor.shape == like.tensor.shape:
            return slot
        shaped = Var(Meta.dense(like.tensor.shape, like.tensor.dtype), slot.memory, "slot")
        self.views.append(Call(Intrinsic.VIEW, [slot, like.tensor.shape], {}, shaped, None))
        return shaped


def _adding_rows(table: Var, lookup: Call, op: Op | None, fresh: bool) -> Call:
    rows, indices, _, padding, _ = lookup.args
    return Call(Intrinsic.ADD_ROWS, [table, rows, indices, padding, fresh], {}, [], op, True)
