"""Gathering weights that are stored in shards, for the ops that read them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from meshpass.plugin import Builder, DistAttr, Op, Phase, Program, Role, Value
from meshpass_sharding.casts import is_narrowing, spell_out_backward
from meshpass_sharding.layouts import Slicing


@dataclass(frozen=True)
class Stored:
    """The shard that stands for a value, and the layout in which that value's users take it."""

    shard: Value
    slicing: Slicing
    whole: DistAttr


def only_narrows_mesh(op: Op) -> bool:
    """Whether `op` hands a tensor to some of the ranks that hold it, as a tied weight goes to one stage."""
    if op.kind != "reshard":
        return False
    src, dst = op.layout.operands[0], op.result.layout
    axes = src.mesh.narrowed_axes(dst.mesh)
    return bool(axes) and set(axes or ()).isdisjoint(src.order) and src.on(dst.mesh) == dst


def is_read_only_in_low_precision(weight: Value) -> bool:
    """Whether every read is through a narrowing cast, so that the weight is in effect a master."""
    readers = [op for op in weight.users if op.kind != "update"]
    return all(
        is_narrowing(op) or (only_narrows_mesh(op) and is_read_only_in_low_precision(op.result)) for op in readers
    )


class Gathers:
    """Gives each reader of a sharded weight a whole one.

    Readers of one phase, role and stage share a gather, which stands before the first of them. So forward's
    copy is freed, and backward has its own. With `once_a_step`, all share one gather in the `BEFORE` phase.
    """

    def __init__(self, program: Program, stored: Mapping[Value, Stored], once_a_step: bool) -> None:
        self._program, self._builder = program, Builder(program)
        self._stored, self._once_a_step = dict(stored), once_a_step
        self._view_operands: dict[Op, Value] = {}
        self._placed_views: set[Op] = set()
        self._made: dict[tuple[Value, Hashable], Value] = {}
        self._derived: dict[Hashable, Value] = {}

    def insert(self) -> None:
        """Rewrite every op that reads a stored weight, or a view of one."""
        for op in self._program.ops:
            if not op.is_placed or op.kind == "update" or not any(map(self._is_weight, op.operands)):
                continue
            if op.kind == "write_state":
                op.set_args(value=self._whole(op["value"], op))
            elif op.operands[0] in self._stored and self._works_on_shards(op):
                self._apply_to_shard(op)
            elif _is_cheap_to_repeat(op) and not self._once_a_step:
                self._view_operands[op] = op.operands[0]
            else:
                op.set_operands([self._whole(value, op) for value in op.operands])

    def _is_weight(self, value: Value) -> bool:
        return value in self._stored or value.producer in self._view_operands

    def _works_on_shards(self, op: Op) -> bool:
        return is_narrowing(op) or (only_narrows_mesh(op) and self._stored[op["value"]].slicing.fits(op.result))

    def _apply_to_shard(self, op: Op) -> None:
        """Once a step, however many micro-batches read the result. That leaves `op` itself unused."""
        source = self._stored[op.operands[0]]
        builder = self._builder.before(op, phase=Phase.BEFORE, role=Role.FORWARD)
        key = (source.shard, op.result.dtype, op.result.layout)
        if key not in self._derived:
            cast = builder.cast(source.shard, op.result.tensor_dtype)
            self._derived[key] = builder.reshard(cast, source.slicing.sharded(op.result.layout))
        self._stored[op.result] = Stored(self._derived[key], source.slicing, op.result.layout)
        spell_out_backward(op, self._builder)

    def _whole(self, value: Value, reader: Op) -> Value:
        if not self._is_weight(value):
            return value
        builder = self._builder.before(reader)
        if self._once_a_step:
            builder = builder.like(reader, phase=Phase.BEFORE, role=Role.FORWARD)
        visit = (builder.phase, builder.role, builder.stage)
        if stored := self._stored.get(value):
            if (stored.shard, visit) not in self._made:
                self._made[stored.shard, visit] = stored.slicing.gather(builder, stored.shard, stored.whole)
            return self._made[stored.shard, visit]
        view = value.producer
        assert view is not None
        if value is view.residuals and view in self._placed_views:
            return value
        if (value, visit) not in self._made:
            twin = self._place_view(view, self._whole(self._view_operands[view], reader), builder, reader)
            self._made |= {(old, visit): new for old, new in zip(view.defined, twin.defined, strict=False)}
        return self._made[value, visit]

    def _place_view(self, view: Op, operand: Value, builder: Builder, reader: Op) -> Op:
        """The op itself moves to its first reader, since backward refers to it. Later visits get a copy."""
        if view in self._placed_views:
            twin = builder.clone(view, [operand])
            twin.residuals, twin.differentiated = None, ()
            return twin
        self._placed_views.add(view)
        view.set_operands([operand])
        view.phase, view.role = reader.phase, reader.role
        self._program.insert(view, reader)
        return view


def _is_cheap_to_repeat(op: Op) -> bool:
    """A view would keep the gathered weight alive, and a cast is as large."""
    if len(op.operands) != 1:
        return False
    if op.kind == "reshard":
        return op.layout.operands[0].mesh == op.result.layout.mesh
    return op.record.is_cast or (op.record.is_view and op.kind != "alias")
