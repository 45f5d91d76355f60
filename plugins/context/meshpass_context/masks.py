"""Turning the ops that compute a mask into a recipe, so that nothing has to hold all of it."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from meshpass.plugin import Builder, Op, Program, Replicate, Rule, RuleTable, Shape, Shard, Value
from meshpass_context import recipe
from meshpass_context.axis import AXIS, mesh_of, numbers, split
from meshpass_context.ops import REACH

aten = torch.ops.aten
_WHERE_IT_LIES = ("layout", "device", "pin_memory", "memory_format")


@dataclass(frozen=True)
class Mask:
    """The arguments `mask` and `recipe` of `attend`."""

    operands: tuple[Value, ...] = ()
    recipe: str = ""

    @property
    def differs_by_query(self) -> bool:
        """Whether some queries may see more keys than others."""
        return any(term.shape and term.shape[2] != 1 for term in self.operands[1:])


def up_to_diagonal(builder: Builder, shape: Shape, diagonal: int = 0) -> Value:
    """True where `tril` keeps an element. Unlike `tril`, it can be computed for any rows alone."""
    rows, columns = (builder.reshape(numbers(builder, math.prod(s)), s) for s in ((shape[-2], 1), (1, shape[-1])))
    return builder.call(aten.le.Tensor, columns, builder.call(aten.add.Tensor, rows, diagonal) if diagonal else rows)


def spell_out_triangles(program: Program, squares: Collection[Shape]) -> None:
    """Replace each `tril` and `triu` whose last dims are one of `squares`."""
    for op in program.find("aten.tril", "aten.triu"):
        if op.result.shape[-2:] in squares:
            builder, is_lower = Builder(program).before(op), op.kind == "aten.tril"
            lower = up_to_diagonal(builder, op.result.shape, op["diagonal"] - (not is_lower))
            dropped = builder.call(aten.logical_not.default, lower) if is_lower else lower
            op.result.replace_uses(builder.call(aten.masked_fill.Scalar, op["self"], dropped, 0))


def with_causality(builder: Builder, mask: Value | None, square: Shape) -> Value:
    """The mask that also hides what `is_causal` does."""
    seen = up_to_diagonal(builder, square)
    if mask is None:
        return seen
    hidden = builder.call(aten.logical_not.default, seen)
    return builder.call(aten.masked_fill.Scalar, mask, hidden, -math.inf if mask.is_differentiable else 0)


def has_recipe(builder: Builder, rules: RuleTable, mask: Value) -> bool:
    """Whether `as_recipe` would find one."""
    return _Reader(builder, rules).visit(mask, ()) is not None


def as_recipe(builder: Builder, rules: RuleTable, mask: Value, square: Shape) -> Mask | None:
    """None if the mask needs a tensor with a row for each query and a column for each key to be computed."""
    reader = _Reader(builder, rules)
    if reader.visit(mask, ()) is None:
        return None
    text, queries = reader.recipe(), split(builder, numbers(builder, square[0]), Shard(0))
    reach = builder.call(REACH, queries, reader.terms, text, square[1])
    return Mask((builder.annotate(reach, mesh_of(builder), {AXIS: Replicate()}, spread=False), *reader.terms), text)


class _Reader:
    """Walks from a mask back to its terms. `views` are the reshapes and permutes passed so far, last first."""

    def __init__(self, builder: Builder, rules: RuleTable) -> None:
        self._builder, self._rules = builder, rules
        self.terms: list[Value] = []
        self._steps: list[tuple[Op, list[tuple[str, int]]]] = []
        self._seen: dict[tuple[Value, tuple[Op, ...]], tuple[str, int] | None] = {}

    def visit(self, value: Value, views: tuple[Op, ...]) -> tuple[str, int] | None:
        """Whether the value is a term or a step, and which."""
        if (value, views) not in self._seen:
            self._seen[value, views] = self._read(value, views)
        return self._seen[value, views]

    def _read(self, value: Value, views: tuple[Op, ...]) -> tuple[str, int] | None:
        op = value.producer
        if op is None or len(value.shape) < 2 or 1 in value.shape[-2:] or _is_stored(value):
            return self._term(value, views)
        if op.kind in ("annotate", "aten.expand"):
            return self.visit(op.operands[0], views)
        if op.kind == "aten.full":
            return self._term(self._builder.clone(op, op.operands, [(1, 1)]).result, views)
        if keeps_square(op):
            return self.visit(op["self"], (op, *views))
        if not self._is_step(op):
            return None
        slots = [slot for operand in op.operands if (slot := self.visit(operand, views)) is not None]
        if len(slots) < len(op.operands):
            return None
        self._steps.append((op, slots))
        return "step", len(self._steps) - 1

    def _is_step(self, op: Op) -> bool:
        rule = self._rules.rule(op)
        if rule is None or op.target is None or op.is_random or op.record.has_effect or len(op.results) > 1:
            return False
        plain = (a for name, a in op.args.items() if name not in _WHERE_IT_LIES and not isinstance(a, Value))
        if not all(map(recipe.is_constant, plain)) or not all(
            _broadcasts(v.shape, op.result.shape) for v in op.operands
        ):
            return False
        pointwise = Rule.of(op, ["..."] * len(op.operands), ["..."])
        return (rule.operands, rule.results) == (pointwise.operands, pointwise.results)

    def _term(self, value: Value, views: tuple[Op, ...]) -> tuple[str, int]:
        builder = self._builder
        if value.shape:  # A 0-d tensor stays so, since it promotes dtypes otherwise.
            for view in views:
                value = _viewed(builder, _with_dims(builder, value, len(view["self"].shape)), view)
            value = _with_dims(builder, value, 4)
        self.terms.append(value)
        return "term", len(self.terms) - 1

    def recipe(self) -> str:
        """The steps so far."""
        steps: list[tuple[object, torch.dtype, dict[str, Any]]] = []
        for op, slots in self._steps:
            given = op.args_with({"slot": number + len(self.terms) * (kind == "step")} for kind, number in slots)
            needed = {name: arg for name, arg in given.items() if name not in _WHERE_IT_LIES}
            steps.append((op.target, op.result.tensor_dtype, needed))
        return recipe.write(steps)


def _broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(own in (1, size) for own, size in pairs)


def _is_stored(value: Value) -> bool:
    """A buffer, or an entry of the batch, is there in full anyway."""
    while (op := value.producer) is not None and op.record.is_view:
        value = op.operands[0]
    return value.producer is None


def keeps_square(op: Op) -> bool:
    """Whether it is a view under which the last two dims stay the last two."""
    if op.kind == "aten.permute":
        count = len(op["dims"])
        return {dim % count for dim in op["dims"][-2:]} == {count - 2, count - 1}
    return op.kind == "aten.reshape" and op["self"].shape[-2:] == op.result.shape[-2:]


def _with_dims(builder: Builder, value: Value, count: int) -> Value:
    return builder.reshape(value, (*[1] * (count - len(value.shape)), *value.shape))


def _viewed(builder: Builder, term: Value, view: Op) -> Value:
    """A term of the view's operand as one of its result."""
    if view.kind == "aten.permute":
        return builder.call(aten.permute.default, term, view["dims"])
    last, old, new = term.shape[-2:], view["self"].shape[:-2], view.result.shape[:-2]
    if all(size == 1 for size in term.shape[:-2]):
        return builder.reshape(term, (*[1] * len(new), *last))
    full = term if term.shape[:-2] == old else builder.call(aten.expand.default, term, [*old, *last])
    return builder.reshape(full, (*new, *last))
