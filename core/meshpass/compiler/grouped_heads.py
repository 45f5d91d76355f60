"""Giving attention its key/value heads once, where the model repeats them for each group of queries.

This follows completion, which has settled the dtype and how the heads are dealt out. Where ranks split the
copies in a way that no grouping describes, as with 8 groups of 8 heads on 16 ranks, as few stay as will do.
"""

from __future__ import annotations

import torch

from meshpass.compiler.complete import complete
from meshpass.ir import Builder, Op, OpDist, Program, Value
from meshpass.ir.attention import prefers_flash
from meshpass.layout import Shape, Shard, equivalent
from meshpass.ops import Choice, Rule, RuleTable

_HEADS = 1
_LARGEST_FLASH_HEAD = 256


def group_repeated_heads(program: Program, rules: RuleTable, device: torch.device) -> None:
    """Turn on `enable_gqa` in place of the copies, wherever that keeps a fused kernel and the op's split."""
    found = [op for op in program.find("aten.scaled_dot_product_attention") if _has_grouped_kernel(op, device)]
    if any([_group(program, op, rules) for op in found]):  # noqa: C419
        program.remove_dead_ops()
        complete(program, rules)


def _has_grouped_kernel(op: Op, device: torch.device) -> bool:
    """Of CUDA's fused kernels flash attention takes groups. Without it, torch would keep every score."""
    query, value = op["query"], op["value"]
    if not len(query.shape) == len(op["key"].shape) == len(value.shape) == 4:
        return False
    flash = query.dtype in (torch.float16, torch.bfloat16) and query.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
    return device.type == "cpu" or (flash and op["attn_mask"] is None and prefers_flash(op, device))


def _group(program: Program, op: Op, rules: RuleTable) -> bool:
    key, value = (before_repetition(op[name], op) for name in ("key", "value"))
    if key is None or value is None or (distinct := key.shape[_HEADS]) != value.shape[_HEADS]:
        return False
    heads = op["query"].shape[_HEADS]
    for kept in (count for count in range(distinct, heads, distinct) if heads % count == 0):
        fewer = {name: Value(name, _with_heads(op[name], kept), op[name].dtype) for name in ("key", "value")}
        trial = Op(op.kind, {**op.args, **fewer, "enable_gqa": True}, op.target)
        trial.results = op.results
        if dist := _split_alike(op, rules.rule(trial)):
            builder = Builder(program).before(op)
            key, value = _repeated(builder, key, fewer["key"]), _repeated(builder, value, fewer["value"])
            op.set_args(key=key, value=value, enable_gqa=True)
            op.dist = dist
            return True
    return False


def _with_heads(value: Value, *heads: int) -> Shape:
    return (value.shape[0], *heads, *value.shape[-2:])


def _repeated(builder: Builder, source: Value, like: Value) -> Value:
    distinct, source = source.shape[_HEADS], builder.cast(source, like.tensor_dtype)
    if (copies := like.shape[_HEADS] // distinct) > 1:
        apart = builder.reshape(source, _with_heads(like, distinct, 1))
        source = builder.call(torch.ops.aten.expand.default, apart, _with_heads(like, distinct, copies))
    return builder.reshape(source, like.shape)


def before_repetition(value: Value, user: Op) -> Value | None:
    """The tensor whose heads the keys or values of the attention `user` repeat, if they do.

    It is `[batch, heads, length, width]`, perhaps with a dim of 1 after the heads, and perhaps of another dtype.
    """
    op = _past_annotations(value).producer
    if op is not None and op.kind == "aten._to_copy":
        op = _past_annotations(op["self"]).producer
    if op is None or value.shape[:2] != user["query"].shape[:2]:
        return None
    if op.kind == "aten.reshape":
        op = _past_annotations(op["self"]).producer
        if op is None or op.kind != "aten.expand" or len(op.result.shape) != 5:
            return None
        distinct, copies = op.result.shape[1:3]
        if (op["self"].shape, op.result.shape) != (
            _with_heads(value, distinct, 1),
            _with_heads(value, distinct, copies),
        ):
            return None
    elif op.kind != "aten.repeat_interleave" or len(op.operands) != 1 or op.args.get("dim") not in (_HEADS, _HEADS - 4):
        return None
    meshes = {one.dist.mesh if one.dist else one.mesh for one in (op, user)}
    return op.operands[0] if len(meshes) == 1 and op.stage == user.stage else None


def _past_annotations(value: Value) -> Value:
    while value.producer is not None and value.producer.kind == "annotate":
        value = value.producer["value"]
    return value


def _split_alike(op: Op, rule: Rule | None) -> OpDist | None:
    """The layouts under `rule` that leave each rank the queries that it has now."""
    old, choices = op.layout, dict[str, Choice]()
    if rule is None:
        return None
    for axis, placement in old.operands[0].items():
        if isinstance(placement, Shard):
            choices[axis] = Rule.split_for(rule.operands[0], placement, old.mesh.size(axis))
    new = rule.op_dist(old.mesh, choices)
    if new.operands[0].problem(op["query"].shape) or not equivalent(op.result.shape, old.results[0], new.results[0]):
        return None
    return OpDist(old.mesh, (old.operands[0], *new.operands[1:3], *old.operands[3:]), old.results)
