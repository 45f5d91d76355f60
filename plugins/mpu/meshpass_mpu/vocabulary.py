"""Rewriting embeddings and cross-entropy into ops that split by vocabulary."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from meshpass.plugin import Builder, Context, Op, PrePass, Program, Shard, Value
from meshpass_mpu import vocabulary_ops
from meshpass_mpu.graph import Graph

aten = torch.ops.aten

_NO_REDUCTION, _SUM = 0, 2
_LIKELIHOODS = ("aten.nll_loss", "aten.nll_loss_nd", "aten.nll_loss2d")


def split_embedding(graph: Graph, op: Op) -> Value:
    """Replace an embedding by a lookup to which each rank adds the rows it holds, and return its result."""
    builder, table = Builder(graph.program).before(op), op["weight"]
    size = table.shape[0]
    rows = builder.call(
        vocabulary_ops.embedding, table, op["indices"], _entries(builder, size), size, op["padding_idx"]
    )
    op.result.replace_uses(rows)
    graph.program.erase(op)
    return rows


@dataclass(frozen=True)
class SplitLosses(PrePass):
    """It waits until other passes have had their chance to fuse a head with its loss."""

    name = "mpu.losses"
    symbolic_sizes = True
    after = ("ops fused",)
    before = ("layouts asked",)

    logits: dict[Value, Shard]

    def apply(self, program: Program, context: Context) -> None:
        if left := {value: shard for value, shard in self.logits.items() if value.users}:
            _split_losses(Graph(program, context.rules), left, context)
        self.logits.clear()


def _split_losses(graph: Graph, logits: Mapping[Value, Shard], context: Context) -> None:
    """Rewrite each cross-entropy that the split `logits` reach, and note what else will gather them."""
    shards = graph.follow(logits, graph.ranks)
    for op in graph.program.find("aten.cross_entropy_loss", *_LIKELIHOODS):
        scores = _scores(op)
        if scores in shards and shards[scores].dim == 1 and op["reduction"] in (_NO_REDUCTION, _SUM):
            op.result.replace_uses(_cross_entropy(Builder(graph.program).before(op), op, scores))
    graph.program.remove_dead_ops()
    for value, shard in shards.items():
        for user in value.users:
            rule = graph.rules.rule(user)
            splits = rule and rule.split_for(rule.operands[user.operands.index(value)], shard, graph.ranks)
            if user.results and not splits:
                context.note(f"mpu gathers the logits for {user}, which needs all classes")


def _scores(loss: Op) -> Value | None:
    """The logits of a loss that is a cross-entropy."""
    given: Value = loss["self"]
    if loss.kind not in _LIKELIHOODS:
        return given
    source = given.producer
    if source is None or source.kind not in ("aten.log_softmax", "aten._log_softmax"):
        return None
    is_plain = source["dim"] % len(given.shape) == 1 and source.operands[0].dtype == given.dtype
    return source.operands[0] if is_plain else None


def _cross_entropy(builder: Builder, loss: Op, scores: Value) -> Value:
    size = scores.shape[1]
    peak = builder.call(aten.amax.default, builder.call(aten.detach.default, scores), [1])
    terms = builder.call(
        vocabulary_ops.cross_entropy_terms,
        *(scores, peak, loss["target"], _entries(builder, size), loss["weight"]),
        *(size, loss["ignore_index"], loss.args.get("label_smoothing", 0.0)),
    )
    each = builder.call(vocabulary_ops.cross_entropy_from, terms)
    total = builder.call(aten.sum.default, each) if loss["reduction"] == _SUM else each
    return builder.cast(total, loss.result.tensor_dtype)


def _entries(builder: Builder, size: int) -> Value:
    return builder.call(aten.arange.default, size, dtype=torch.int64)
