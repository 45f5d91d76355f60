"""Rewriting torch's fused attention for positions that are spread over the ranks."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch

from meshpass.plugin import Builder, Context, DistAttr, Op, Program, Shard, Value, prefers_flash
from meshpass_context.attention import distinct_heads, is_regular, kept_heads, square_of, trained_values
from meshpass_context.axis import AXIS, enter, gathered, leave, mesh_of, numbers, split, with_size
from meshpass_context.costs import MODES, Sizes, nominal_cluster, seconds
from meshpass_context.fusing import BACKENDS, MASKING
from meshpass_context.kernels import is_fused
from meshpass_context.masks import Mask, as_recipe, with_causality
from meshpass_context.ops import ATTEND

aten = torch.ops.aten

MODE = "context.mode"
"""Tags an `attend` whose queries are split and whose keys are gathered, with `gather` or `ring`."""

BALANCED = "context.balanced"
"""Tags it with whether later queries may have more work than earlier ones."""


def with_heads_dim(program: Program, op: Op) -> Op:
    """Attention over `[batch, length, width]` as one with a single head. Any other stays as it is."""
    if any(len(op[name].shape) != 3 for name in ("query", "key", "value")) or op["enable_gqa"]:
        return op
    builder = Builder(program).before(op)
    operands = [builder.reshape(v, (v.shape[0], 1, *v.shape[1:])) if len(v.shape) == 3 else v for v in op.operands]
    twin = builder.clone(op, operands, [(op.result.shape[0], 1, *op.result.shape[1:])])
    op.result.replace_uses(builder.reshape(twin.result, op.result.shape))
    program.erase(op)
    return twin


class FusedRewriter:
    """Gives each attention the mode that is asked for, or the cheapest."""

    def __init__(self, program: Program, context: Context, mode: str, layouts: Mapping[Value, DistAttr]) -> None:
        self._program, self._context, self._mode, self._layouts = program, context, mode, layouts
        self._trained = trained_values(program)
        self._masks: dict[Hashable, Mask | None] = {}
        self._cluster = nominal_cluster(context.device)

    def rewrite(self, op: Op) -> str:
        """Returns how it is split, in words."""
        laid = self._layouts[op.result]
        builder = Builder(self._program).before(op, mesh=laid.mesh)
        if not is_regular(op) or 1 in square_of(op):
            return self._by_rows(builder, op, "its shapes broadcast")
        needs_own_op, has_mask = self._why_torchs_own(op), op["attn_mask"] is not None
        if needs_own_op and (has_mask or self._mode not in ("auto", "heads")):
            return self._by_rows(builder, op, needs_own_op)
        if op["attn_mask"] in self._trained:
            return self._by_rows(builder, op, "its mask is trained")
        if (mask := self._mask(builder, op) if has_mask else Mask()) is None:
            return self._by_rows(builder, op, "its mask is not computed element by element")
        # Another axis that splits the heads keeps its ranks' heads where they are.
        parts = math.prod(laid.mesh.size(axis) for axis, shard in laid.shards if axis != AXIS and shard.dim == 1)
        parts = parts if op["query"].shape[1] % parts == 0 else 1
        mode = "heads" if needs_own_op else self._cheapest(op, laid, parts) if self._mode == "auto" else self._mode
        result = _by_heads(builder, op, mask, parts) if mode == "heads" else _by_queries(builder, op, mask, parts, mode)
        op.result.replace_uses(split(builder, result))
        if mode == "heads" and (own := op["query"].shape[1] // parts) % (ranks := laid.mesh.size(AXIS)):
            return f"heads, unevenly: {ranks} ranks share {own}"
        return mode

    def _why_torchs_own(self, op: Op) -> str:
        """What keeps `attend` from taking its place, if anything. That runs flash attention, or else plain math."""
        if op["dropout_p"] != 0:
            return "it has dropout"
        device, widths = self._context.device, (op["key"].shape[-1], op["value"].shape[-1])
        allows_math = "MATH" in op.tags.get(BACKENDS, ["MATH"])
        is_flash = allows_math or is_fused(device, op["query"].tensor_dtype, widths, op["attn_mask"] is not None)
        return "" if is_flash and prefers_flash(op, device) else "sdpa_kernel asks for another kernel"

    def _mask(self, builder: Builder, op: Op) -> Mask | None:
        """Layers share a mask, and so its recipe. That belongs to no layer's region for recompute."""
        mask, square = op["attn_mask"], square_of(op)
        if (key := (mask, square, op["is_causal"], op.stage, op.phase, builder.mesh)) not in self._masks:
            builder = builder.like(op, tags={}, mesh=builder.mesh)
            mask = with_causality(builder, mask, square) if op["is_causal"] else mask
            self._masks[key] = as_recipe(builder, self._context.rules, mask, square)
        return self._masks[key]

    def _cheapest(self, op: Op, laid: DistAttr, parts: int) -> str:
        mesh, sizes = laid.mesh, Sizes.of(op)
        group = mesh.group(mesh.ranks[0], [AXIS])
        sizes = replace(
            sizes,
            samples=-(-sizes.samples // math.prod(mesh.size(axis) for axis, shard in laid.shards if shard.dim == 0)),
            heads=sizes.heads // parts,
            key_heads=kept_heads(sizes.heads, sizes.key_heads, parts) // parts,
        )

        def communicate(kind: str, nbytes: float) -> float:
            return self._cluster.communication_seconds(kind, nbytes, group)

        return min(MODES, key=lambda mode: sum(seconds(mode, sizes, len(group), self._cluster, communicate)))

    def _by_rows(self, builder: Builder, op: Op, reason: str) -> str:
        """Torch's own op on a rank's queries, with those rows of the mask."""
        rows, mask = Shard(len(op["query"].shape) - 2), op["attn_mask"]
        shared = {name: gathered(builder, op[name], Shard(len(op[name].shape) - 2)) for name in ("key", "value")}
        mask = with_causality(builder, mask, square_of(op)) if op["is_causal"] else mask
        if mask is not None and len(mask.shape) > 1:
            mask = split(builder, mask, Shard(len(mask.shape) - 2))
        op.set_args(query=split(builder, op["query"], rows), attn_mask=mask, is_causal=False, **shared)
        return f"gather, with a rank's rows of the mask and scores, because {reason}"


def _keys_and_values(builder: Builder, op: Op, parts: int) -> list[Value]:
    """With as few copies of each head as `parts` ranks need."""
    made = []
    for source in distinct_heads(op):
        shape = (*source.shape[:2], *source.shape[-2:])
        source = builder.reshape(builder.cast(source, op["query"].tensor_dtype), shape)
        made.append(_repeated(builder, source, kept_heads(int(op["query"].shape[1]), int(shape[1]), parts)))
    return made


def _repeated(builder: Builder, value: Value, heads: int) -> Value:
    samples, distinct, *rest = value.shape
    if distinct == heads:
        return value
    apart = builder.reshape(value, (samples, distinct, 1, *rest))
    copies = builder.call(aten.expand.default, apart, [samples, distinct, heads // distinct, *rest])
    return builder.reshape(copies, (samples, heads, *rest))


def _attend(builder: Builder, op: Op, operands: list[Value], mask: Mask) -> Op:
    positions = [numbers(builder, length) for length in square_of(op)]
    scale = int(op["query"].shape[-1]) ** -0.5 if op["scale"] is None else float(op["scale"])
    options = op["is_causal"] and not mask.operands, scale, op.tags.get(MASKING, "fused"), op.result.dtype
    return builder.call_op(ATTEND, *operands, *positions, list(mask.operands), mask.recipe, *options)


def _by_queries(builder: Builder, op: Op, mask: Mask, parts: int, mode: str) -> Value:
    """This is right as it stands. `travel.py` then moves keys and values more thriftily, once backward is there."""
    operands = [split(builder, value) for value in (op["query"], *_keys_and_values(builder, op, parts))]
    made = _attend(builder, op, operands, mask)
    made.tags |= {MODE: mode, BALANCED: op["is_causal"] or mask.differs_by_query}
    return made.results[0]


def _by_heads(builder: Builder, op: Op, mask: Mask, parts: int) -> Value:
    """Heads are seen as `[parts, groups, copies]`, and the ranks share out the groups."""
    ranks, heads = mesh_of(builder).size(AXIS), op["query"].shape[1]
    key, value = _keys_and_values(builder, op, parts * ranks)
    if key.shape[1] % parts:
        key, value = (_repeated(builder, shared, heads) for shared in (key, value))
    groups = key.shape[1] // parts

    def own_heads(tensor: Value) -> Value:
        samples, count, *rest = tensor.shape
        local = enter(builder, builder.reshape(tensor, (samples, parts, groups, count // (parts * groups), *rest)), 2)
        return builder.reshape(local, (samples, math.prod(local.shape[1:4]), *rest))

    query, key, value = (own_heads(split(builder, tensor)) for tensor in (op["query"], key, value))
    if mask.operands:
        terms = tuple(own_heads(term) if term.shape and term.shape[1] != 1 else term for term in mask.operands)
        result = _attend(builder, op, [query, key, value], replace(mask, operands=terms)).results[0]
    else:  # The core takes these copies out again, where the device has a kernel for groups.
        operands = [query, *(_repeated(builder, shared, query.shape[1]) for shared in (key, value))]
        twin = builder.clone(op, operands, [with_size(op.result.shape, 1, query.shape[1])])
        twin.set_args(enable_gqa=False)
        result = twin.result
    samples, count, *rest = result.shape
    copies = heads // (parts * groups)
    apart = builder.reshape(result, (samples, parts, count // (parts * copies), copies, *rest))
    joined = builder.annotate(leave(builder, apart, 2, groups), mesh_of(builder), {AXIS: Shard(4)}, spread=False)
    return builder.reshape(joined, op.result.shape)
