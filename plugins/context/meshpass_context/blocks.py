"""Attention of some positions to some others, block by block, skipping the blocks that are hidden.

`query_positions` and `key_positions` say where in the sequence each row stands, with -1 for padding. A mask is a list:
each query's reach, and then the terms of a recipe.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import NamedTuple

import torch

from meshpass_context.kernels import Block, is_fused, wide
from meshpass_context.recipe import block_of

TILE = (512, 8192)
"""The most queries and keys of a block whose mask or scores have to be held."""

OUTWEIGHED = 1e8
"""No score makes up for a mask that is this much below its row's largest."""

FILL = -1e30
"""Stands for a finite number that a model puts in the place of masked scores. Added to a score, it rounds that away."""


class Run(NamedTuple):
    """The consecutive positions from `start` to `stop`, of which the first is in row `row`."""

    start: int
    stop: int
    row: int

    def within(self, start: int, stop: int) -> Run:
        """Its part between two positions, which may be empty."""
        start = max(start, self.start)
        return Run(start, min(stop, self.stop), self.row + start - self.start)

    @property
    def length(self) -> int:
        return max(self.stop - self.start, 0)

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.length)

    @property
    def positions(self) -> slice:
        return slice(self.start, self.stop)


def runs(positions: torch.Tensor, longest: int | None = None) -> list[Run]:
    """The stretches of consecutive positions, cut so that none is longer than `longest`."""
    positions = positions.cpu()
    breaks = ((positions.diff() != 1) | (positions[:-1] < 0)).nonzero().flatten() + 1
    found = []
    for row, end in pairwise([0, *breaks.tolist(), len(positions)]):
        if row < end and (start := int(positions[row])) >= 0:
            run, step = Run(start, start + end - row, row), longest or end - row
            found += [run.within(first, first + step) for first in range(run.start, run.stop, step)]
    return found


def reach(positions: torch.Tensor, terms: Sequence[torch.Tensor], recipe: str, keys: int) -> torch.Tensor:
    """For each query, the first key that counts and the one after the last, as `[batch, heads, queries, 2]`."""
    leading = torch.broadcast_shapes((1, 1), *(term.shape[:2] for term in terms))
    found = positions.new_zeros(*leading, len(positions), 2)
    for run in runs(positions, max(TILE[0] * TILE[1] // keys, 1)):
        counts = block_of(recipe, terms, run.positions, slice(0, keys))
        if counts.is_floating_point():
            mask = counts.to(wide(counts.dtype))
            counts = ~((mask == -torch.inf) | (mask.amax(-1, keepdim=True) - mask > OUTWEIGHED))
        flags = counts.to(torch.uint8)
        has_any = flags.amax(-1).bool()
        found[:, :, run.rows, 0] = flags.argmax(-1).where(has_any, keys)
        found[:, :, run.rows, 1] = (keys - flags.flip(-1).argmax(-1)).where(has_any, 0)
    return found


@dataclass(frozen=True)
class Attention:
    """The operands of one call.

    Attributes:
        masking: what gradients a row has whose keys are all masked by a huge finite number. `fused`: those of torch's
            fused op. `exact`: those of a softmax. `filled`: the same for the values, and none for the scores.
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    query_positions: torch.Tensor
    key_positions: torch.Tensor
    mask: Sequence[torch.Tensor]
    recipe: str
    is_causal: bool
    scale: float
    masking: str

    def blocks(self) -> Iterator[tuple[slice, slice, Block]]:
        """Each block in which a query sees a key, with its rows of the queries and of the keys."""
        query, key, value = (t if t.stride(-1) == 1 else t.contiguous() for t in (self.query, self.key, self.value))
        for queries, keys, is_causal in self._visible():
            mask = self._added(queries, keys) if self.mask else None
            operands = query[:, :, queries.rows], key[:, :, keys.rows], value[:, :, keys.rows]
            yield queries.rows, keys.rows, Block(*operands, mask, is_causal, self.scale)

    @property
    def _is_fused(self) -> bool:
        widths = self.key.shape[-1], self.value.shape[-1]
        return is_fused(self.query.device, self.query.dtype, widths, bool(self.mask))

    def _visible(self) -> Iterator[tuple[Run, Run, bool]]:
        rows, columns = (None, None) if not self.mask and self._is_fused else TILE
        reaches = self.mask[0].cpu() if self.mask else None
        for queries, keys in product(runs(self.query_positions, rows), runs(self.key_positions, columns)):
            parts = [(queries, keys, False)]
            if reaches is not None:
                first, last = reaches[:, :, queries.positions].unbind(-1)
                parts = [(queries, keys.within(int(first.min()), int(last.max())), False)]
            elif self.is_causal:
                common = keys.within(queries.start, queries.stop)
                parts = [(queries, keys.within(0, queries.start), False)]
                parts += [(queries.within(common.start, common.stop), common, True)]
                parts += [(queries.within(common.stop, queries.stop), common, False)]
            yield from (part for part in parts if part[0].length and part[1].length)

    def _added(self, queries: Run, keys: Run) -> torch.Tensor:
        mask, dtype = block_of(self.recipe, self.mask[1:], queries.positions, keys.positions), wide(self.query.dtype)
        if mask.dtype is torch.bool:
            mask = mask.new_zeros((), dtype=dtype).where(mask, -torch.inf)
        return mask.to(dtype).expand(-1, -1, -1, keys.length).contiguous()

    def forward(self, earlier: torch.Tensor | None, sums: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """The result over these keys and any earlier ones, and each row's sum as a log and a factor, in a last dim."""
        leading, dtype = self.query.shape[:3], wide(self.query.dtype)
        if earlier is None or sums is None:
            result = self.query.new_zeros(*leading, self.value.shape[-1], dtype=dtype)
            sums = result.new_zeros(*leading, 2)
            sums[..., 0] = -torch.inf
        else:
            result, sums = (t.clone(memory_format=torch.contiguous_format) for t in (earlier, sums))
        for rows, _, block in self.blocks():
            part, log = block.forward()
            log, factor = (log, 1.0) if block.mask is None else _with_hidden_rows(log, block.mask)
            old_log, old_factor = sums[:, :, rows].unbind(-1)
            peak = torch.maximum(old_log, log)
            base = peak.nan_to_num(neginf=0.0)
            new = factor * (log - base).exp()
            total = new + old_factor * (old_log - base).exp()
            result[:, :, rows].lerp_(part.to(dtype), (new / total.where(total != 0, 1.0))[..., None])
            sums[:, :, rows] = torch.stack([peak, total], -1)
        return result, sums

    def backward(self, gradient: torch.Tensor, result: torch.Tensor, sums: torch.Tensor) -> list[torch.Tensor]:
        """What these keys add to the gradients of query, key and value. `result` and `sums` are over all keys."""
        log_sum, factor = sums.unbind(-1)
        if self.masking == "filled":
            is_filled = (log_sum < FILL / 2)[..., None]
            unfilled = replace(self, query=self.query.masked_fill(is_filled, 0), masking="exact")
            of_query, *shared = unfilled.backward(gradient, result, sums)
            return [of_query.masked_fill_(is_filled, 0), *shared]
        if not self.mask or (self.masking == "fused" and self._is_fused):
            log_sum = log_sum + factor.log()
        else:  # A huge log would round the factor away.
            gradient = gradient / factor.where(factor != 0, 1.0)[..., None]
        log_sum = log_sum.nan_to_num(nan=torch.nan, neginf=0.0)
        gradient, result = gradient.contiguous(), result.contiguous()
        totals = [t.new_zeros(t.shape, dtype=wide(t.dtype)) for t in (self.query, self.key, self.value)]
        for rows, columns, block in self.blocks():
            terms = block.backward(gradient[:, :, rows], result[:, :, rows], log_sum[:, :, rows])
            for total, span, term in zip(totals, (rows, columns, columns), terms, strict=True):
                total[:, :, span] += term
        return totals


def _with_hidden_rows(log: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A row's sum as a log and a factor, where the log alone would weigh it wrongly against another block's.

    A row of -inf has no sum. One of a huge finite number, as padding often is, rounds away its scores and the log of
    their count: each key then weighs the same.
    """
    top = mask.amax(-1)
    is_rounded = top.isfinite() & (top * torch.finfo(mask.dtype).eps < -1)
    count = (mask == top[..., None]).sum(-1) if is_rounded.any() else 1
    return log.where(top != -torch.inf, -torch.inf), (count * (top - log).exp()).where(is_rounded, 1.0)
