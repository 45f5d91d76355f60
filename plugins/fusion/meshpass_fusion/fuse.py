"""The pass: which heads are fused, and in what blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass

from meshpass.plugin import Context, PrePass, Program, Shard, SymbolicSize, expected_layouts, typical
from meshpass_fusion.heads import READERS, Head, NotFusableError, head_before
from meshpass_fusion.rewrite import Rewriter

_FEWEST_LOGITS = 2**16
_BLOCK_LOGITS = 2**21
_FEWEST_ROWS = {"cpu": 128, "cuda": 1024}
"""With fewer in a block, its products wait for the weight to be read."""


@dataclass(frozen=True)
class FuseHeads(PrePass):
    """It follows the splitting of weights, since a head must still look like one to be split."""

    name = "fusion"
    symbolic_sizes = True
    after = ("weights split",)
    before = ("ops fused",)

    block_rows: int | None
    is_asked_for: bool

    def apply(self, program: Program, context: Context) -> None:
        if not (readers := program.find(*READERS)):
            return
        from_batch = program.downstream([entry.value for entry in program.inputs])
        weights = [state.value for state in program.states.values() if state.kind == "parameter"]
        for head in filter(None, (head_before(reader, from_batch) for reader in readers)):
            if not self.is_asked_for and not _is_large(head):
                continue
            title = f"the head {head.product.site}".strip()
            try:
                head.follow()
                self._require_gain(program, head)
                block, shards = self._block(head, context), _shards_of_classes(program, head, context)
            except NotFusableError as reason:
                context.note(f"fusion leaves {title} as it is: {reason}")
                continue
            is_once = Rewriter(program, head, block, shards).rewrite(program.downstream(weights))
            again = "" if is_once else ", and again in backward"
            context.note(f"fusion: {title} makes its {head.classes:,} logits for {block} rows at a time{again}")

    def _require_gain(self, program: Program, head: Head) -> None:
        """Unfused, about three tensors of the logits' size are alive. Fused, one of the weight's is."""
        is_share = bool(program.inputs) and not any(entry.value.layout.shards for entry in program.inputs)
        ranks = 1 if is_share else math.prod(map(program.mesh.size, program.data_axes))
        if not self.is_asked_for and 3 * typical(head.target.numel) < ranks * head.rows.shape[-1]:
            raise NotFusableError("a rank's logits take less memory than its weight")

    def _block(self, head: Head, context: Context) -> int:
        fewest = _FEWEST_ROWS.get(context.device.type, _FEWEST_ROWS["cuda"])
        block = self.block_rows or max(fewest, head.rows.shape[-1] // 2, _BLOCK_LOGITS // head.classes)
        rows = head.target.numel
        return min(block, max(fewest, 2 * typical(rows)) if isinstance(rows, SymbolicSize) else rows)


def _is_large(head: Head) -> bool:
    return head.classes >= 2 * head.rows.shape[-1] and typical(head.product.result.numel) >= _FEWEST_LOGITS


def _shards_of_classes(program: Program, head: Head, context: Context) -> int:
    if not any(state.value.dist for state in program.states.values()) and not program.find("annotate"):
        return 1
    laid, last = expected_layouts(program, context.rules)[head.product.result], len(head.product.result.shape) - 1
    axes = {axis: shard for axis, shard in laid.shards if shard.dim == last}
    if laid.partial_axes != laid.per_rank_axes or list(axes.values()) not in ([], [Shard(last)]):
        raise NotFusableError(
            f"its logits lie as {laid.describe()}, and the kernel takes only one split of the classes"
        )
    return math.prod(map(laid.mesh.size, axes))
