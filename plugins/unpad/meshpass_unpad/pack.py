"""Rewriting the chosen ops to run on live rows. Each rank packs its own, in a per-rank region."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from meshpass.plugin import (
    Builder,
    DistAttr,
    Op,
    Partial,
    Placement,
    Program,
    Shape,
    Shard,
    Value,
    before_repetition,
    typical,
)
from meshpass_unpad.choose import Packed, Packing, Place
from meshpass_unpad.live import Live, Maker
from meshpass_unpad.needs import ATTENTION, Needs
from meshpass_unpad.ops import ATTEND, LIVE, SEGMENTS, SELECT
from meshpass_unpad.rows import Form

aten = torch.ops.aten


class _Index(NamedTuple):
    """A rank's live rows: a flag for each row, the number of each live one, and for each row a live one's place."""

    flags: Value
    numbers: Value
    places: Value

    @property
    def size(self) -> int:
        return self.numbers.shape[0]


class Packer:
    """Puts a twin on packed rows in the place of each op."""

    def __init__(
        self, program: Program, needs: Needs, packings: Mapping[Op, Packing], layouts: Mapping[Value, DistAttr]
    ) -> None:
        self._program, self._needs, self._packings, self._layouts = program, needs, packings, layouts
        self._position = {op: number for number, op in enumerate(program.ops)}
        self._inside: dict[Value, tuple[Value, Packed]] = {}
        self._sizes: dict[Hashable, Any] = {}
        self._indices: dict[Hashable, _Index] = {}
        self._made: dict[Hashable, Any] = {}
        self._masks: dict[Hashable, dict[Hashable, Value]] = defaultdict(dict)

    def rewrite(self) -> None:
        """All of them."""
        for op, packing in self._packings.items():
            builder = Builder(self._program).before(op, mesh=self._mesh_of(op, packing.own.place))
            operands = [
                value if taken is None else self._packed(builder, op, value, taken)
                for value, taken in zip(op.operands, packing.operands, strict=True)
            ]
            shapes = [
                value.shape if given is None else self._form(op, value.shape, given).shape
                for value, given in zip(op.results, packing.results, strict=True)
            ]
            if op.kind == ATTENTION:
                twin = self._attend(builder, op, packing, operands, shapes[0])
            else:
                twin = builder.clone(op, operands, shapes)
            for value, made, given in zip(op.results, twin.results, packing.results, strict=True):
                if given is None:
                    sums = {axis: Partial() for axis, _ in packing.own.place.edges}
                    value.replace_uses(builder.from_local(made, sums, value.shape))
                elif self._needs.ignoring(op):
                    value.replace_uses(self._unpacked(builder, op, value, made, given, has_zeros=True))
                else:
                    self._inside[value] = made, given
        for op in reversed(list(self._packings)):
            for value in (value for value in op.results if value.users):
                builder = Builder(self._program).before(op, mesh=self._mesh_of(op, self._packings[op].own.place))
                value.replace_uses(self._unpacked(builder, op, value, *self._inside[value]))
            self._program.erase(op)

    def _mesh_of(self, op: Op, place: Place) -> Any:
        """Packed rows cannot change meshes."""
        return place.mesh if self._layouts else op.mesh

    def _form(self, op: Op, shape: Shape, packed: Packed) -> Form:
        return Form(shape, packed.rows, self._index(op, packed).size)

    def _early(self, op: Op, place: Place) -> Builder:
        """For what all layers share, and which no region recomputes."""
        return Builder(self._program).before(op, tags={}, mesh=self._mesh_of(op, place))

    def _usual(self, place: Place) -> int:
        rows: int = typical(place.rows)
        return -(-rows // math.prod(place.mesh.size(axis) for axis, _ in place.edges))

    def _index(self, op: Op, packed: Packed) -> _Index:
        live, place = packed.live, packed.place
        if (live, place) not in self._indices:
            builder, usual = self._early(op, place), self._usual(place)
            maker = Maker(builder, partial(self._fetch, op, place), self._masks[place.mesh, place.stage])
            flags = _edge(
                builder, "to_local", maker.of(live), dict(place.edges), (self._program.ragged("rows", usual),)
            )
            size = self._size(live, place)
            self._indices[live, place] = _Index(
                *builder.ragged_call(LIVE, [flags.shape, (size,), flags.shape], flags).results
            )
        return self._indices[live, place]

    def _size(self, live: Live, place: Place) -> Any:
        key = live, place.rows, place.edges
        if key not in self._sizes:
            self._sizes[key] = self._program.ragged(f"live{len(self._sizes)}", self._usual(place), is_steady=True)
        return self._sizes[key]

    def _fetch(self, user: Op, place: Place, value: Value) -> Value:
        """A value of the batch alone, which may so far be made only later, or on another stage."""
        op, made = value.producer, self._masks[place.mesh, place.stage]
        if op is None or (self._position[op] < self._position[user] and op.stage == place.stage):
            return value
        if value not in made:
            operands = [self._fetch(user, place, operand) for operand in op.operands]
            builder = self._early(user, place)
            twin = builder.like(op, stage=builder.stage, mesh=builder.mesh, tags={}).clone(op, operands)
            made.update(zip(op.results, twin.results, strict=True))
        return made[value]

    def _packed(self, builder: Builder, op: Op, value: Value, wanted: Packed) -> Value:
        made, has = self._inside.get(value, (value, None))
        if has == wanted:
            return made
        shape = value.shape
        if wanted.is_broadcast:
            whole, dims = op.results[0].shape, {part.dim for part in wanted.rows}
            own = (*[1] * (len(whole) - len(shape)), *shape)
            shape = tuple(whole[dim] if dim in dims else size for dim, size in enumerate(own))
        # Each layer reshapes a table of positions anew.
        source = value.producer.operands[0] if value.producer and value.producer.kind == "aten.reshape" else value
        key = source, value.shape, shape, wanted
        if key not in self._made:
            index, form = self._index(op, wanted), self._form(op, shape, wanted)
            if has is not None and has._replace(live=wanted.live) == wanted:
                theirs = self._index(op, has)
                numbers = _select(builder, theirs.places, index.numbers, theirs.places)
                rows = _select(builder, self._form(op, shape, has).flatten(builder, made), numbers, theirs.numbers)
            else:
                spread = builder.ragged_call(aten.expand.default, [shape], value, shape).result
                flat = Form(shape, wanted.rows).flatten(builder, spread if wanted.is_broadcast else value)
                local = _edge(
                    builder, "to_local", flat, dict(wanted.place.edges), (*index.flags.shape, *flat.shape[1:])
                )
                rows = _select(builder, local, index.numbers, index.places)
            self._made[key] = form.restore(builder, rows)
        return self._made[key]  # type: ignore[no-any-return]

    def _unpacked(
        self, builder: Builder, op: Op, value: Value, made: Value, packed: Packed, has_zeros: bool = False
    ) -> Value:
        """A dead row gets a copy of a live one. Zeros could give infinities, which a zero gradient turns into NaN."""
        index, form = self._index(op, packed), Form(value.shape, packed.rows)
        rows = _select(builder, self._form(op, value.shape, packed).flatten(builder, made), index.places, index.numbers)
        if has_zeros:
            flags = builder.reshape(index.flags, (*index.flags.shape, *[1] * (len(rows.shape) - 1)))
            zero = builder.full((), 0, rows.tensor_dtype)
            rows = builder.ragged_call(aten.where.self, [rows.shape], flags, rows, zero).result
        return form.restore(builder, _edge(builder, "from_local", rows, dict(packed.place.edges), form.flat))

    def _attend(self, builder: Builder, op: Op, packing: Packing, operands: list[Value], shape: Shape) -> Op:
        queries, keys = packing.operands[:2]
        assert queries is not None and keys is not None
        scale = op["query"].shape[-1] ** -0.5 if op["scale"] is None else op["scale"]
        twin = builder.ragged_call(ATTEND, [shape], *operands[:3], *self._segments(op, queries, keys), scale)
        sources = [before_repetition(value, twin) for value in operands[1:3]]
        laid = self._layouts.get(op.result) or DistAttr(self._program.mesh)
        ranks = math.prod(laid.mesh.size(axis) for axis, shard in laid.shards if shard.dim == 1)
        if len(heads := {source and source.shape[1] for source in sources}) == 1 and (count := heads.pop()):
            builder = builder.before(twin)
            for name, source in zip(("key", "value"), sources, strict=True) if count % ranks == 0 else ():
                assert source is not None
                grouped = builder.reshape(source, (1, count, *twin[name].shape[2:]))
                twin.set_args(**{name: builder.cast(grouped, twin[name].tensor_dtype)})
        return twin

    def _segments(self, op: Op, queries: Packed, keys: Packed) -> tuple[Value, ...]:
        mask, place, lengths = op["attn_mask"], queries.place, (op["query"].shape[2], op["key"].shape[2])
        if (key := (mask, queries, keys, op["is_causal"])) not in self._made:
            builder, samples = self._early(op, place), max(self._usual(place) // typical(lengths[0]), 1)
            sizes = [] if mask is None else list(mask.shape[-2:])
            if mask is not None:  # Flat, since a shape cannot have both a ragged size and one of the batch's.
                split: dict[str, Placement] = {axis: Shard(0, 1, math.prod(sizes)) for axis, _ in place.edges}
                own = self._program.ragged("mask", math.prod(typical(sizes), start=samples))
                flat = builder.reshape(self._fetch(op, place, mask), (mask.numel,))
                mask = flat if mask.shape[:-2] in ((), (1, 1)) else _edge(builder, "to_local", flat, split, (own,))
            count, cells = self._program.ragged("segments", samples), self._program.ragged("cells", 2)
            flags = self._index(op, queries).flags, self._index(op, keys).flags
            shapes = [(count, 5), (2, self._program.ragged("ends", samples + 1)), (cells,)]
            self._made[key] = builder.ragged_call(
                SEGMENTS, shapes, mask, sizes, *flags, *lengths, op["is_causal"]
            ).results
        return self._made[key]  # type: ignore[no-any-return]


def _edge(builder: Builder, kind: str, value: Value, placements: dict[str, Placement], shape: Shape) -> Value:
    """With no axis too, since a size becomes ragged there."""
    return builder.create(kind, [(shape, value.dtype, None)], value=value, placements=placements).result


def _select(builder: Builder, rows: Value, numbers: Value, like: Value) -> Value:
    return builder.ragged_call(SELECT, [(*numbers.shape, *rows.shape[1:])], rows, numbers, like).result
