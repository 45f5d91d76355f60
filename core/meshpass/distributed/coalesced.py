"""All-gather and reduce-scatter of several tensors at once, with as few copies as their shapes allow."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import is_

import torch

from meshpass.distributed.buffers import Pending, Tensors, as_bytes, reducible
from meshpass.distributed.communicator import Communicator, Work
from meshpass.layout import Cut, chunk
from meshpass.ops import Meta


class _Rows:
    """One tensor as a back end moves it: a row for each member, holding its shard, padded to one width."""

    def __init__(self, cut: Cut, members: tuple[int, ...], rank: int) -> None:
        self._cut, self._count = cut, len(members)
        # Shards follow mesh order, but back ends order the rows by rank number.
        order = sorted(range(self._count), key=members.__getitem__)
        self._spans = [slice(*chunk(cut.size, self._count, index)) for index in order]
        self.piece_shape = cut.piece_shape(self._count, members.index(rank))
        self.piece_stride = Meta.dense(self.piece_shape, torch.uint8).stride
        self._piece_numel = math.prod(self.piece_shape)
        self.width = cut.padded_numel(self._count)
        self.is_view = order == sorted(order) and cut.lead == 1 and cut.size % self._count == 0

    def of_whole(self, whole: torch.Tensor) -> torch.Tensor:
        if self.is_view:
            return whole.reshape(self._count, self.width)
        rows = (whole.new_zeros if self._cut.size % self._count else whole.new_empty)((self._count, self.width))
        for slot, shard in self._pairs(rows, whole):
            slot.copy_(shard)
        return rows

    def to_whole(self, rows: torch.Tensor) -> torch.Tensor:
        if self.is_view:
            return rows.view(self._cut.shape)
        whole = rows.new_empty(self._cut.shape)
        for slot, shard in self._pairs(rows, whole):
            shard.copy_(slot)
        return whole

    def _pairs(self, rows: torch.Tensor, whole: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        factored = whole.reshape(self._cut.lead, self._cut.size, self._cut.trail)
        shards = [factored[:, span] for span in self._spans]
        return [(row[: shard.numel()].view(shard.shape), shard) for row, shard in zip(rows, shards, strict=True)]

    def of_piece(self, piece: torch.Tensor) -> torch.Tensor:
        row = piece.reshape(-1)
        return row if self._piece_numel == self.width else torch.cat([row, row.new_zeros(self.width - len(row))])


class Coalesced:
    """How the tensors of one collective travel, worked out once: large ones where they lie, the rest packed."""

    def __init__(self, world: Communicator, group: tuple[int, ...], cuts: Sequence[Cut], dtype: torch.dtype) -> None:
        self._world, self._ranks, self._count = world, tuple(sorted(group)), len(group)
        self._own_row = self._ranks.index(world.rank)
        self._rows = [_Rows(cut, group, world.rank) for cut in cuts]
        narrowest_alone = world.packs_below / (self._count * dtype.itemsize)
        packed = [i for i, rows in enumerate(self._rows) if rows.width < narrowest_alone]
        alone = [[i] for i, rows in enumerate(self._rows) if rows.width >= narrowest_alone]
        self._coalesced = [(members, [self._rows[i].width for i in members]) for members in (packed, *alone) if members]
        self._places: Sequence[torch.Tensor | None] = ()
        self._rooms: list[torch.Tensor | None] = []

    def _rooms_in(self, into: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """The rows of each place that has them as a view. Places are states, so the same ones come in each step."""
        if len(into) != len(self._places) or not all(map(is_, into, self._places)):
            self._places = into
            self._rooms = [
                rows.of_whole(place) if place is not None and rows.is_view else None
                for rows, place in zip(self._rows, into, strict=True)
            ]
        return self._rooms

    def all_gather(self, pieces: Tensors, into: Sequence[torch.Tensor | None] | None = None) -> Pending:
        """The whole of each tensor. Where that saves a copy, it is written to its contiguous tensor in `into`."""
        like = pieces[0]
        sent, arriving = [], []
        places = into or [None] * len(pieces)
        rooms = self._rooms_in(places)

        def room_for(i: int) -> torch.Tensor:
            return like.new_empty(self._count, self._rows[i].width) if (room := rooms[i]) is None else room

        def whole(i: int, rows: torch.Tensor) -> torch.Tensor:
            return self._rows[i].to_whole(rows) if rooms[i] is None or (place := places[i]) is None else place

        for members, widths in self._coalesced:
            own_rows = [self._rows[i].of_piece(pieces[i]) for i in members]
            if len(members) == 1:
                table, own = room_for(members[0]), own_rows[0].contiguous()
            else:
                table = like.new_empty(self._count, sum(widths))
                own = torch.cat(own_rows, out=table[self._own_row])
            sent.append(own)
            arriving.append(table)
        tables, owns = ([as_bytes(one) for one in tensors if one.numel()] for tensors in (arriving, sent))
        works = [self._world.all_gather_many(self._ranks, tables, owns)] if owns else []

        def unpack(table: torch.Tensor, members: list[int], widths: list[int]) -> Tensors:
            parts = [table]
            if len(members) > 1:
                parts = [room_for(i) for i in members]
                torch.split_with_sizes_copy(table, widths, 1, out=parts)
            return [whole(i, part) for i, part in zip(members, parts, strict=True)]

        return self._pending(works, sent, arriving, unpack)

    def reduce_scatter(self, terms: Tensors, reduction: str, wide: bool = False) -> Pending:
        """This rank's shard of the reduction of each tensor. With `wide`, they travel and are summed in float32."""
        sent, arriving, dtype = [], [], terms[0].dtype
        for members, widths in self._coalesced:
            tables = [self._rows[i].of_whole(terms[i]) for i in members]
            table = tables[0].contiguous() if len(members) == 1 else torch.cat(tables, 1)
            table = table.float() if wide else table
            sent.append(table)
            arriving.append(table.new_empty(sum(widths)))
        owns, flats = (
            [reducible(one.view(-1), reduction)[0] for one in both if one.numel()] for both in (arriving, sent)
        )
        how = reducible(arriving[0], reduction)[1]
        works = [self._world.reduce_scatter_many(self._ranks, owns, flats, how)] if owns else []

        def unpack(own: torch.Tensor, members: list[int], widths: list[int]) -> Tensors:
            if reduction == "avg":
                own.div_(self._count)
            own = own.to(dtype) if wide else own
            places = zip((self._rows[i] for i in members), accumulate(widths, initial=0), strict=False)
            return [own.as_strided(rows.piece_shape, rows.piece_stride, start) for rows, start in places]

        return self._pending(works, sent, arriving, unpack)

    def _pending(
        self,
        works: list[Work],
        sent: Tensors,
        arriving: Tensors,
        unpack: Callable[[torch.Tensor, list[int], list[int]], Tensors],
    ) -> Pending:
        def finish() -> Tensors:
            for work in works:
                work.wait()
            results: dict[int, torch.Tensor] = {}
            for arrived, (members, widths) in zip(arriving, self._coalesced, strict=True):
                results.update(zip(members, unpack(arrived, members, widths), strict=True))
            return [results[i] for i in range(len(results))]

        return Pending(None, finish, *sent)
