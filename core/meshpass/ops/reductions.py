"""Rules for ops that reduce dims, losses included."""

from __future__ import annotations

from functools import partial

from meshpass.ir import Op, Value
from meshpass.ops import sums
from meshpass.ops.elementwise import pointwise
from meshpass.ops.rule import Rule, broadcast_labels, for_aten, labels_except
from meshpass.ops.sums import MEAN, SUM, reduced_dims


def reduction(op: Op, combine: str | None = None) -> Rule | None:
    """Kept dims may be split; reduced ones too, if the shards' results `combine`."""
    if len(op.operands) == 2:
        return pointwise(op) if op.kind in ("aten.max", "aten.min") else None
    rank, dims = len(op.operands[0].shape), reduced_dims(op)
    kept = labels_except(rank, dims)
    result = kept if op.args.get("keepdim") else [label for label in kept if label]
    if any(len(value.shape) != len(result) for value in op.results):
        return None
    if combine is None or len(op.results) > 1:
        return Rule.of(op, [kept], [result] * len(op.results))
    linear = [[0]] if combine == "sum" else []
    return Rule.of(op, [broadcast_labels(rank)], [result], linear=linear, reduction=combine)


def elementwise_loss(op: Op) -> Rule | None:
    """A loss for each element, kept or summed. Capture has rewritten means."""
    if op["reduction"] == MEAN:
        return None
    return Rule.of(op, ["..."] * len(op.operands), ["" if op["reduction"] == SUM else "..."])


def classification_loss(op: Op) -> Rule | None:
    """Scores are `[sample, class, ...]`; targets are class numbers or probabilities."""
    scores = op["self"].shape
    if op["reduction"] == MEAN or len(scores) < 2:
        return None
    targets = "n_..." if len(op["target"].shape) == len(scores) else "n..."
    return Rule.of(op, ["n_...", targets, "_"], ["" if op["reduction"] == SUM else "n..."])


def cosine_similarity(op: Op) -> Rule | None:
    """Two tensors, reduced over one dim."""
    if len({len(value.shape) for value in op.operands}) > 1:
        return None
    kept = labels_except(len(op.operands[0].shape), [op["dim"]])
    return Rule.of(op, [kept, kept], [[label for label in kept if label]])


ELEMENTWISE_LOSSES = (
    "mse_loss l1_loss smooth_l1_loss huber_loss kl_div soft_margin_loss "
    "binary_cross_entropy binary_cross_entropy_with_logits"
)
CLASSIFICATION_LOSSES = "cross_entropy_loss nll_loss nll_loss_nd nll_loss2d"


def _classes(op: Op) -> list[tuple[Value, int]]:
    is_numbered = not op["target"].is_differentiable and len(op["self"].shape) > 1
    return [(op["target"], op["self"].shape[1])] if is_numbered else []


def _ignored(op: Op) -> list[tuple[Value, int]]:
    return [] if op["target"].is_differentiable else [(op["target"], op["ignore_index"])]


RECORDS = [
    *for_aten("sum", partial(reduction, combine="sum"), precision="full"),
    *for_aten("mean", decompose=sums.mean, precision="full"),
    *for_aten("amax any", partial(reduction, combine="max")),
    *for_aten("amin all", partial(reduction, combine="min")),
    *for_aten("max", partial(reduction, combine="max"), gives_positions=True),
    *for_aten("min", partial(reduction, combine="min"), gives_positions=True),
    *for_aten("argmax argmin", reduction, gives_positions=True),
    *for_aten("kthvalue median", gives_positions=True),
    *for_aten("logsumexp prod var std var_mean std_mean linalg_vector_norm norm", reduction, precision="full"),
    *for_aten("cosine_similarity", cosine_similarity, precision="full"),
    *for_aten("nansum nanmean trace dist cdist pdist pairwise_distance cross_entropy", precision="full"),
    *for_aten(ELEMENTWISE_LOSSES, elementwise_loss, decompose=sums.elementwise_loss, precision="full"),
    *for_aten(
        CLASSIFICATION_LOSSES,
        classification_loss,
        decompose=sums.classification_loss,
        precision="full",
        picks=_classes,
        ignores=_ignored,
    ),
    *for_aten("nll_loss_forward", is_lookup=True),
]
