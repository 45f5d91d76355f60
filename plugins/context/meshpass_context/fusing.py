"""Turning attention that a model spells out into the fused op, so that every mode applies and no scores are held."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from meshpass.plugin import Builder, Op, Program, Rule, RuleTable, Shape, Value
from meshpass_context.attention import SpelledOut
from meshpass_context.blocks import FILL, OUTWEIGHED
from meshpass_context.masks import has_recipe, keeps_square

aten = torch.ops.aten
Labels = list[str | None]

BACKENDS = "attention.backends"
"""The core's tag for what `sdpa_kernel` allows."""

MASKING = "context.masking"
"""Tags a fused op that stands for a spelled-out one, with how that treats a row whose keys are all masked."""


def fuse(program: Program, rules: RuleTable, attention: SpelledOut, trained: Collection[Value]) -> Op | None:
    """The op that takes its place. None if it does more to the scores than scale them and mask them."""
    (first, key, _), (second, value, _) = attention.shared
    before, after = _chain(first, attention.softmax), _chain(attention.softmax, second)
    if before is None or after is None or not all(map(_only_passes_on, after)) or len(second.operands) != 2:
        return None
    ops = [first, *before, attention.softmax, *after, second]
    if len({(op.mesh, op.stage) for op in ops if op.kind != "annotate"}) > 1:
        return None
    builder, scores = Builder(program).before(second), [op.result for op in ops[:-1]]
    queries = [one for one in first.operands[first.kind == "aten.baddbmm" :] if one is not key]
    if len(queries) != 1 or (form := _Form.of(builder, first, before, queries[0])) is None:
        return None
    shape = _as_heads([one.shape for one in scores])
    mask = form.mask and builder.reshape(form.mask, shape)
    if mask is not None and (form.given & set(trained) or not has_recipe(builder, rules, mask)):
        return None

    of_first, of_second = _labels(rules, first), _labels(rules, second)
    *leading, rows, columns = of_first[first.result]
    *others, own_rows, own_columns = of_second[scores[-1]]
    width, value_width = _spare(of_first[key], of_first[first.result]), _spare(of_second[value], of_second[scores[-1]])
    if None in (width, value_width, rows, columns):
        return None
    operands = [
        _arranged(builder, form.query, of_first[queries[0]], [*leading, rows, width], first.result.shape, shape),
        _arranged(builder, key, of_first[key], [*leading, columns, width], first.result.shape, shape),
        _arranged(builder, value, of_second[value], [*others, own_columns, value_width], scores[-1].shape, shape),
    ]
    given, wanted = [*others, own_rows, value_width], of_second[second.result]
    if {*given} - {None} != {*wanted} - {None} or not all(operands):
        return None
    dtype = torch.promote_types(first.result.tensor_dtype, second.result.tensor_dtype)
    cast = [builder.cast(one, dtype) for one in operands if one]
    result = ((*shape[:3], cast[2].shape[3]), dtype, None)
    options = {"attn_mask": mask, "dropout_p": 0.0, "is_causal": False, "scale": form.scale, "enable_gqa": False}
    named = dict(zip(("query", "key", "value"), cast, strict=True)) | options
    target = aten.scaled_dot_product_attention.default
    fused = builder.create("aten.scaled_dot_product_attention", [result], None, target, **named)
    fused.tags[MASKING] = "filled" if form.fills else "exact"
    if "MATH" not in (backends := fused.tags.get(BACKENDS, ("MATH",))):  # The model's own ops were just that.
        fused.tags[BACKENDS] = (*backends, "MATH")
    made = builder.reshape(fused.result, (*scores[-1].shape[:-1], result[0][3]))
    made = builder.reshape(_in_order(builder, made, given, wanted), second.result.shape)
    second.result.replace_uses(builder.cast(made, second.result.tensor_dtype))
    for op in reversed(ops):
        program.erase(op)
    return fused


def _chain(start: Op, end: Op) -> list[Op] | None:
    """The ops between the two, if nothing else uses what they hand on."""
    found, value = list[Op](), start.result
    while len(value.users) == 1:
        (op,) = value.users
        if op.operands.count(value) != 1 or len(op.results) != 1:
            break
        if op is end:
            return found
        found.append(op)
        value = op.result
    return None


def _only_passes_on(op: Op) -> bool:
    if op.record.is_cast:
        return op.result.is_differentiable
    return op.kind == "annotate" or (op.kind == "aten.reshape" and keeps_square(op))


@dataclass
class _Form:
    """The scores so far, as `scale * query @ key + mask`. The mask is what the model's own ops make of zeros.

    Attributes:
        given: the model's tensors that went into the mask.
        fills: the finite numbers that took the place of masked scores.
    """

    builder: Builder
    query: Value
    given: set[Value]
    fills: set[float]
    scale: float = 1.0
    mask: Value | None = None
    has_added: bool = False

    @classmethod
    def of(cls, builder: Builder, product: Op, ops: Sequence[Op], query: Value) -> _Form | None:
        form, scores = cls(builder, query, set(), set()), product.result
        if product.kind == "aten.baddbmm":
            form.scale = product["alpha"]
            if product["beta"]:
                form.given, form.has_added = {product["self"]}, True
                form.mask = builder.call(
                    aten.add.Tensor, form._or_zeros(scores), product["self"], alpha=product["beta"]
                )
        for op in ops:
            if not form._take(op, scores):
                return None
            scores = op.result
        # A row that is all filled weighs each key the same, but only if all got the same number.
        return form if len(form.fills) + form.has_added <= 1 else None

    def _or_zeros(self, scores: Value) -> Value:
        return self.mask or self.builder.full(scores.shape, 0, scores.tensor_dtype)

    def _take(self, op: Op, scores: Value) -> bool:
        changes: dict[str, Any] = {}
        is_first, others = op.operands[0] is scores, [one for one in op.operands if one is not scores]
        if _only_passes_on(op):
            if self.mask is None or op.kind == "annotate":
                return True
        elif op.result.shape != scores.shape or op.target is None:
            return False
        elif op.kind == "aten.mul" or (op.kind == "aten.div" and is_first and not op.args.get("rounding_mode")):
            if self.fills or any(one.shape for one in others):
                return False
            if others:
                self.query = self.builder.call(op.target, self.query, others[0])
            else:
                self.scale *= op["other"] if op.kind == "aten.mul" else 1 / op["other"]
            if self.mask is None:
                return True
        elif op.kind in ("aten.add", "aten.sub") and (is_first or (op.kind, op["alpha"]) == ("aten.add", 1)):
            self.has_added = True
        elif (found := _filling(op, scores)) is not None and found[0] <= -OUTWEIGHED:
            fill, name = found
            if fill != -math.inf:
                self.fills.add(fill)
                is_tensor = isinstance(op[name], Value)
                changes[name] = self.builder.full((), FILL, op.result.tensor_dtype) if is_tensor else FILL
        else:
            return False
        self.given.update(others)
        made = self.builder.clone(op, [self._or_zeros(scores) if one is scores else one for one in op.operands])
        made.set_args(**changes)
        self.mask = made.result
        return True


def _filling(op: Op, scores: Value) -> tuple[float, str] | None:
    """The number that the op puts in the place of some scores, and the name of that argument."""
    names = {"aten.masked_fill": ("value",), "aten.where": ("self", "other")}.get(op.kind, ())
    for name in (name for name in names if op[name] is not scores):
        fill = op[name]
        if isinstance(fill, Value) and fill.producer is not None and fill.producer.kind == "aten.full":
            fill = fill.producer["fill_value"]
        if isinstance(fill, int | float):
            return fill, name
    return None


def _as_heads(shapes: Sequence[Shape]) -> Shape:
    """`[batch, heads, queries, keys]`, from the shapes that the model gives the scores."""
    samples, *heads, queries, keys = max(shapes, key=lambda shape: min(len(shape), 4))
    return samples, math.prod(heads), queries, keys


def _labels(rules: RuleTable, product: Op) -> dict[Value, Labels]:
    """A name for each dim of each tensor, as in an einsum. A dim of size 1 has none."""
    rule: Rule | None = rules.rule(product)
    assert rule is not None
    tensors = zip((*product.operands, *product.results), (*rule.operands, *rule.results), strict=True)
    return {value: [dim[0][0] if dim else None for dim in dims] for value, dims in tensors}


def _spare(labels: Labels, known: Labels) -> str | None:
    spare = [label for label in labels if label is not None and label not in known]
    return spare[0] if len(spare) == 1 else None


def _in_order(builder: Builder, value: Value, labels: Labels, wanted: Labels) -> Value:
    """`value` with its named dims in the wanted order. Keys that were transposed for the product are not so twice."""
    order = [labels.index(label) for label in wanted if label is not None and label in labels]
    if order != sorted(order) and (op := value.producer) is not None and op.kind == "aten.permute":
        value, order = op["self"], [op["dims"][dim] % len(labels) for dim in order]
    if order == sorted(order):
        return value
    return builder.call(aten.permute.default, value, [*(dim for dim in range(len(labels)) if dim not in order), *order])


def _arranged(
    builder: Builder, value: Value, labels: Labels, wanted: Labels, scores: Shape, shape: Shape
) -> Value | None:
    """An operand of a product as `[batch, heads, length, width]`. It may broadcast along the scores' leading dims."""
    if not {*labels} <= {*wanted, None} or not {*wanted[-2:]} <= {*labels}:
        return None
    sizes = [value.shape[labels.index(label)] if label is not None and label in labels else 1 for label in wanted]
    value, full = builder.reshape(_in_order(builder, value, labels, wanted), sizes), (*scores[:-2], *sizes[-2:])
    value = value if value.shape == full else builder.call(aten.expand.default, value, full)
    return builder.reshape(value, (*shape[:2], *sizes[-2:]))
