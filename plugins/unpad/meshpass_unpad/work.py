"""Reading off the batch, on the host, about how many rows of each sample are live. Only the speed depends on it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from meshpass.plugin import Op, Program, Value, typical
from meshpass_unpad.choose import Packing
from meshpass_unpad.known import Known
from meshpass_unpad.live import Live, in_order

Sign = tuple[int, float]
"""The position of a tensor in the batch, and the number that marks a dead row in it."""


@dataclass(frozen=True)
class Work:
    """The arithmetic of a live row, for each sign of life."""

    flops: Mapping[Sign, int]

    @classmethod
    def of(cls, program: Program, known: Known, packings: Mapping[Op, Packing]) -> Work:
        """For the ops that are to be packed."""
        by_set: dict[Live, float] = defaultdict(float)
        for op, packing in packings.items():
            by_set[packing.own.live] += known.flops_of(op) / typical(packing.own.place.rows)
        flops: dict[Sign, int] = defaultdict(int)
        for live, count in by_set.items():
            terms = sorted(in_order(live), key=lambda term: not term.is_keys)
            signs = (_sign_of(program, *source) for term in terms for source in term.sources)
            if sign := next(filter(None, signs), None):
                flops[sign] += int(count)
        return cls(dict(flops))

    def __call__(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        """The work of each sample."""
        counts = [(batch[position] != dead).flatten(1).sum(1).cpu() * n for (position, dead), n in self.flops.items()]
        return sum(counts[1:], counts[0])

    def dead_share(self, batch: Sequence[torch.Tensor]) -> float:
        """The largest that any sign shows."""
        return max((float((batch[position] == dead).float().mean()) for position, dead in self.flops), default=0.0)


def _sign_of(program: Program, value: Value, dead: float) -> Sign | None:
    """An entry that is compared with a number or taken for a flag, or else the only one that `value` is made from."""
    inputs = {entry.value: entry.position for entry in program.inputs if entry.position is not None}
    ops = program.upstream([value])
    read = [one for one in dict.fromkeys([*(v for op in ops for v in op.operands), value]) if one in inputs]
    for op in ops:
        is_flag = len(op.operands) == 1 and (op.record.is_cast or op.kind in ("aten.eq", "aten.ne"))
        if is_flag and op.result.dtype is torch.bool and (source := _before_views(op.operands[0])) in inputs:
            read, dead = [source], op.args.get("other", 0)
            break
    fits = len(read) == 1 and len(read[0].shape) > 1 and isinstance(dead, int | float)
    return (inputs[read[0]], dead) if fits else None


def _before_views(value: Value) -> Value:
    while (op := value.producer) is not None and (op.record.is_view or op.record.is_cast):
        value = op.operands[0]
    return value
