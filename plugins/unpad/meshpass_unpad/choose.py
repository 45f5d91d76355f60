"""Which ops run on packed rows, and on which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from meshpass.plugin import (
    Context,
    DistAttr,
    Op,
    Phase,
    Placement,
    ProcessMesh,
    Program,
    Shard,
    SymbolicSize,
    Value,
)
from meshpass_unpad.attention import has_kernel
from meshpass_unpad.known import Known
from meshpass_unpad.live import Live
from meshpass_unpad.needs import Needs
from meshpass_unpad.rows import Form, Rows, carried, count_of, flat_shards, pieces_in, rows_along


class Place(NamedTuple):
    """Where rows are packed: each rank of `mesh` packs those of its `rows` that `edges` give it."""

    rows: int
    edges: tuple[tuple[str, Placement], ...]
    mesh: ProcessMesh
    stage: int | None


class Packed(NamedTuple):
    """How an op takes or gives a tensor. One that `is_broadcast` lacks some of the rows' factors."""

    rows: Rows
    live: Live
    place: Place
    is_broadcast: bool = False


@dataclass(frozen=True)
class Packing:
    """For each operand and result of an op, how it is packed, or None if it has no rows."""

    operands: tuple[Packed | None, ...]
    results: tuple[Packed | None, ...]

    @property
    def own(self) -> Packed:
        """That of the rows which the op computes."""
        return next(filter(None, (*self.results, *self.operands)))


class Chooser:
    """Packs each run of ops that treat rows alone, if it has a product to gain from."""

    def __init__(
        self, program: Program, context: Context, known: Known, needs: Needs, layouts: Mapping[Value, DistAttr]
    ) -> None:
        self._program, self._context, self._known, self._needs, self._layouts = program, context, known, needs, layouts
        self._packings: dict[Op, Packing] = {}
        self._made: dict[Value, Packed] = {}

    def choose(self) -> dict[Op, Packing]:
        """In the order of the program."""
        for op in self._program.ops:
            if op.phase is not Phase.MICRO or op.dist is not None:
                continue
            if op in self._needs.of_attention:
                packing = self._of_attention(op)
            elif op in self._known.masked or (op.record.flops and self._known.from_batch.issuperset(op.operands)):
                continue  # Scores are larger than what packing them would save.
            else:
                options = (self._of_op(op, *entry) for entry in self._needs.of_ops.get(op, {}).items())
                packing = next(filter(None, options), None)
            if packing is not None:
                self._packings[op] = packing = self._widened(op, packing)
                self._made.update({v: one for v, one in zip(op.results, packing.results, strict=True) if one})
        kept = self._joined_to_products()
        return {op: packing for op, packing in self._packings.items() if op in kept}

    def _place(self, op: Op, value: Value, rows: Rows) -> Place | None:
        laid = self._layouts.get(value) or DistAttr(self._program.mesh)
        edges = flat_shards(rows, laid)
        return None if edges is None else Place(count_of(rows), tuple(edges.items()), laid.mesh, op.stage)

    def _of_op(self, op: Op, rows: Rows, live: Live) -> Packing | None:
        rule, values = self._context.rules.rule(op), (*op.operands, *op.results)
        assert rule is not None
        tensors, is_loss = (*rule.operands, *rule.results), bool(self._needs.ignoring(op))
        anchor = tensors[self._needs.anchor(op)]
        found = [carried(rows, anchor, dims) for dims in tensors]
        pairs = [
            (value, own) for value, own in zip(values, found, strict=True) if own and value in self._known.weighted
        ]
        if not pairs or count_of(rows) == self._known.samples or (place := self._place(op, *pairs[-1])) is None:
            return None
        packed: list[Packed | None] = []
        for position, (value, dims, own) in enumerate(zip(values, tensors, found, strict=True)):
            pieces, is_result = pieces_in(rows, anchor, dims), position >= len(op.operands)
            if pieces is None or not _is_static(Form(value.shape, own).flat[1:] if own else ()):
                return None
            if own is None and any(pieces):
                if is_result or not op.record.is_pointwise:
                    return None
                packed.append(Packed(rows, live, place, is_broadcast=True))
            elif own is None and ((is_result and not is_loss) or not _is_static(value.shape)):
                return None
            else:
                packed.append((own and Packed(own, live, place)) or None)
        settings = [argument for name, argument in op.args.items() if name != op.record.shape_argument]
        splits_rows = any(_cuts(placement, rows) for placement in op.args.get("placements", {}).values())
        if not _is_static(settings) or splits_rows or not any(packed[: len(op.operands)]):
            return None
        if op.kind == "annotate" and not op["placements"].keys().isdisjoint(dict(place.edges)):
            return None
        return Packing(tuple(packed[: len(op.operands)]), tuple(packed[len(op.operands) :]))

    def _of_attention(self, op: Op) -> Packing | None:
        (queries, keys), mask = self._needs.of_attention[op], op["attn_mask"]
        is_plain = mask is None or (mask in self._known and mask.dtype is torch.bool and _has_one_head(mask))
        if keys is None or not is_plain or op["dropout_p"] or not has_kernel(op, self._context.device):
            return None
        if queries is None:
            if mask is None or not self._compares_documents(mask):
                return None
            queries = self._needs.sets.everything(count_of(rows_along(op["query"].shape, (0, 2))))
        sides = []
        for name, live in (("query", queries), ("key", keys), ("value", keys)):
            shape = op[name].shape
            place, whole = (
                self._place(op, op.result, rows_along(op.result.shape, (0, 2))),
                Shard(0, 1, op.result.shape[2]),
            )
            if place is None or any(edge != whole for _, edge in place.edges) or not _is_static(shape[1::2]):
                return None
            edges = tuple((axis, Shard(0, 1, shape[2])) for axis, _ in place.edges)
            rows = rows_along(shape, (0, 2))
            sides.append(Packed(rows, live, place._replace(rows=count_of(rows), edges=edges)))
        return Packing((*sides, *[None] * (mask is not None)), (sides[0],))

    def _compares_documents(self, mask: Value) -> bool:
        """Whether it asks if a query and a key have the same number. Then attention gains though all rows are live."""
        ops = self._program.upstream([mask])
        return any(op.kind in ("aten.eq", "aten.ne") and sum(map(self._known.is_data, op.operands)) == 2 for op in ops)

    def _widened(self, op: Op, packing: Packing) -> Packing:
        """Attended rows are nearly all the live ones, so they stay in a larger set that has them."""
        own = packing.own
        if op in self._needs.of_attention or self._needs.ignoring(op) or not any(term.is_keys for term in own.live):
            return packing
        for value, taken in zip(op.operands, packing.operands, strict=True):
            if (made := self._made.get(value)) and taken and made.live > own.live and made.place == own.place:
                sides = (tuple(one and one._replace(live=made.live) for one in side) for side in vars(packing).values())
                return replace(packing, **dict(zip(vars(packing), sides, strict=True)))
        return packing

    def _joined_to_products(self) -> set[Op]:
        neighbours: dict[Op, list[Op]] = defaultdict(list)
        for op, packing in self._packings.items():
            for value, taken in zip(op.operands, packing.operands, strict=True):
                made = self._made.get(value)
                if value.producer and made and taken and (made.rows, made.place) == (taken.rows, taken.place):
                    neighbours[op].append(value.producer)
                    neighbours[value.producer].append(op)
        unseen = [op for op in self._packings if self._known.flops_of(op)]
        kept = set(unseen)
        while unseen:
            new = [op for op in neighbours[unseen.pop()] if op not in kept]
            kept.update(new)
            unseen += new
        return kept


def _cuts(placement: Placement, rows: Rows) -> bool:
    return isinstance(placement, Shard) and any(part.dim == placement.dim for part in rows)


def _has_one_head(mask: Value) -> bool:
    return len(mask.shape) == 2 or (len(mask.shape) == 4 and mask.shape[1] == 1)


def _is_static(item: object) -> bool:
    """The sizes of one op are all ragged, or all the batch's."""
    return all(map(_is_static, item)) if isinstance(item, list | tuple) else not isinstance(item, SymbolicSize)
