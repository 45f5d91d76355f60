"""The tutorial's forward pass and per-rank region: a linear head and its loss, with the classes split over `mp`."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from meshpass.plugin import (
    Builder,
    Context,
    Partial,
    PrePass,
    Program,
    Shard,
    all_gather,
    axis_index,
    axis_size,
    hookimpl,
    inline,
    per_rank,
)


def local_loss(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, ignored: int) -> torch.Tensor:
    """This rank's term of the summed loss. It holds the rows of `weight` for some of the classes."""
    logits, classes = F.linear(hidden, weight), len(weight)
    log_total = all_gather(logits.logsumexp(-1, keepdim=True), "mp", -1).logsumexp(-1)
    is_label = labels[:, None] == axis_index("mp") * classes + torch.arange(classes, device=labels.device)
    terms = log_total / axis_size("mp") - (logits * is_label).sum(-1)
    return (terms * (labels != ignored)).sum()


def head_and_loss(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, ignored: int) -> torch.Tensor:
    """The summed cross-entropy of `linear(hidden, weight)`, on global tensors."""
    region = per_rank(local_loss, [{}, {"mp": Shard(0)}, {}], {"mp": Partial()})
    loss: torch.Tensor = region(hidden, weight, labels, ignored=ignored)
    return loss


class FuseHead(PrePass):
    """Replaces the plain cross-entropy of a linear layer without bias."""

    name = "fused_head"
    before = ("layouts asked",)

    def apply(self, program: Program, context: Context) -> None:
        for loss in program.find("aten.cross_entropy_loss"):
            head, labels = loss["self"].producer, loss["target"]
            is_plain = loss["weight"] is None and not loss["label_smoothing"] and len(labels.shape) == 1
            if is_plain and not loss.result.shape and head and head.kind == "aten.linear" and head["bias"] is None:
                builder, operands = Builder(program).before(loss), (head["input"], head["weight"], labels)
                (fused,) = inline(builder, context, head_and_loss, *operands, ignored=loss["ignore_index"])
                loss.result.replace_uses(fused)


@hookimpl
def meshpass_pre_passes() -> list[PrePass]:
    return [FuseHead()]
