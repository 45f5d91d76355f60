"""Reporting how evenly the routers have dealt the rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch

from meshpass.plugin import Builder, Partial, Phase, Program, Value
from meshpass_expert.dispatch import Dispatch
from meshpass_expert.layers import Layer

aten = torch.ops.aten


def report_load(program: Program, layers: Sequence[tuple[Layer, Dispatch]]) -> None:
    """Add two outputs: the rows of the busiest expert, and of the busiest rank, over the mean, in the worst layer."""
    alike: dict[tuple[int | None, int, tuple[str, ...]], list[Value]] = defaultdict(list)
    for layer, dispatch in layers:
        alike[next(iter(layer.ops)).stage, layer.experts, dispatch.axes].append(dispatch.counts)
    after = Builder(program, phase=Phase.AFTER)
    after.mesh, of_experts, of_ranks = program.mesh, list[Value](), list[Value]()
    for number, ((_, experts, axes), counts) in enumerate(alike.items()):
        last = next(op for op in reversed(program.ops) if not set(op.results).isdisjoint(counts))
        builder = Builder(program).after(last, tags={})
        own = builder.call(aten.cat.default, counts)
        total = builder.accumulate(
            builder.from_local(own, dict.fromkeys(axes, Partial()), own.shape), f"expert.load:{number}"
        )
        rows = after.call(aten._to_copy.default, total, dtype=torch.float32)
        shares = after.call(aten.div.Tensor, rows, after.call(aten.sum.dim_IntList, rows, [1, 2], True))
        for found, part, count in (
            (of_experts, shares, experts),
            (of_ranks, after.call(aten.sum.dim_IntList, shares, [2]), own.shape[1]),
        ):
            found.append(after.call(aten.mul.Tensor, after.call(aten.amax.default, part), count))
    for name, found in (("expert_load", of_experts), ("expert_rank_load", of_ranks)):
        after.output(after.call(aten.amax.default, after.call(aten.stack.default, found)), name)
