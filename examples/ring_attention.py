"""Ring attention as a plugin: each rank along `cp` keeps a part of the sequence, and keys and values go round."""

from __future__ import annotations

import torch

from meshpass.plugin import (
    Builder,
    Context,
    PrePass,
    Program,
    Shard,
    StrategyError,
    axis_index,
    axis_size,
    hookimpl,
    inline,
    per_rank,
    shift,
)

AXIS = "cp"


def ring(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, is_causal: bool, scale: float) -> torch.Tensor:
    """One rank's queries attend to each rank's keys in turn. `total` is the log of the softmax's sum so far."""
    count, index, length = axis_size(AXIS), axis_index(AXIS), query.shape[-2]
    positions = torch.arange(length, device=query.device)
    repeats, wide = query.shape[-3] // key.shape[-3], torch.promote_types(query.dtype, torch.float32)
    result = total = torch.zeros((), dtype=wide, device=query.device)
    for turn in range(count):
        keys, values = (held.repeat_interleave(repeats, -3) if repeats > 1 else held for held in (key, value))
        if turn + 1 < count:  # Started here and waited for in the next turn, so they travel during this one.
            key, value = shift(key, AXIS), shift(value, AXIS)
        scores = (query @ keys.mT).to(wide) * scale
        if is_causal:
            owner = (index - turn) % count
            is_later = owner * length + positions > (index * length + positions)[:, None]
            scores = scores.masked_fill(is_later, torch.finfo(wide).min)
        here = scores.logsumexp(-1, keepdim=True)
        before, total = total, torch.logaddexp(total, here) if turn else here
        part = ((scores - total).exp().to(query.dtype) @ values).to(wide)
        result = result * (before - total).exp() + part if turn else part
    return result.to(query.dtype)


def attention(*operands: torch.Tensor, is_causal: bool, scale: float) -> torch.Tensor:
    """Attention on global tensors of shape [batch, heads, sequence, head size]."""
    along_sequence = {AXIS: Shard(-2)}
    region = per_rank(ring, [along_sequence] * 3, along_sequence)
    result: torch.Tensor = region(*operands, is_causal=is_causal, scale=scale)
    return result


class RingAttention(PrePass):
    """Replaces each attention. The compiler then splits the ops around it along the sequence too."""

    name = "ring_attention"
    after = ("precision chosen",)
    before = ("regions marked",)

    def apply(self, program: Program, context: Context) -> None:
        if program.mesh.size(AXIS) == 1:
            return
        for op in program.find("aten.scaled_dot_product_attention"):
            query, key, value = op["query"], op["key"], op["value"]
            if op["attn_mask"] is not None or op["dropout_p"] or query.shape[-2] != key.shape[-2]:
                raise StrategyError(f"{op} has a mask, dropout or keys of another length.\n  Remove the axis {AXIS}.")
            scale = query.shape[-1] ** -0.5 if op["scale"] is None else op["scale"]
            builder = Builder(program).before(op)
            (result,) = inline(builder, context, attention, query, key, value, is_causal=op["is_causal"], scale=scale)
            op.result.replace_uses(result)


@hookimpl
def meshpass_pre_passes() -> list[PrePass]:
    return [RingAttention()]
