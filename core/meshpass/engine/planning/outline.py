"""A model's forward program, with what is known of its step before any layout is chosen."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from meshpass.compiler.driver import Request, draft_step
from meshpass.compiler.garbage import collector_paused
from meshpass.compiler.gradient_flow import needing_gradient
from meshpass.cost import Cluster
from meshpass.cost.optimizer import OptimizerCost
from meshpass.hooks import Strategy, home_for
from meshpass.ir import Op, Program, Value
from meshpass.ops import RuleTable, saved_for_backward


@dataclass(frozen=True)
class Outline:
    """The forward ops of the whole batch, after the passes of the plugins that offer no choices. Only read it.

    Attributes:
        strategy: the user's, with the sections that the model itself asks for turned on.
        addresses: the name under which `annotate` finds each op that the model made.
        mixing_op: an op that would give another result if the batch were cut into micro-batches.
        is_annotated: whether the model or the strategy refers to the mesh, so that another needs its own outline.
        differentiated: the values that get a gradient.
        kept: the results of ops that backward reads, each view as the value that it is a view of.
        optimizer_bytes, update_seconds: what the optimizer keeps and takes for one element of each trained
            parameter, a master weight included.
    """

    program: Program
    strategy: Strategy
    cluster: Cluster
    rules: RuleTable
    samples: int
    addresses: Mapping[Op, str]
    mixing_op: Op | None
    is_annotated: bool
    differentiated: frozenset[Value]
    kept: frozenset[Value]
    optimizer_bytes: Mapping[Value, float]
    update_seconds: Mapping[Value, float]


@collector_paused()
def outline(request: Request, cluster: Cluster, optimizer: torch.optim.Optimizer | None) -> Outline:
    """Capture the request's step, and describe it."""
    registry = request.strategy.registry
    offering = [name for name in registry.plugins if "meshpass_choices" in registry.hooks_of(name)]
    draft = draft_step(request, offering)
    differentiated = frozenset(needing_gradient(draft.program))
    cost = OptimizerCost.of(optimizer) or OptimizerCost()
    cost = cost.housed(home_for(draft.strategy, torch.device(cluster.device)), optimizer)
    optimizer_bytes, update_seconds = {}, {}
    for name, state in draft.program.states.items():
        if state.value in differentiated:
            size = request.capturer.subject.tensors[name].tensor.dtype.itemsize
            has_master = state.value.tensor_dtype.itemsize < size
            optimizer_bytes[state.value] = 0 if cost.home else (cost.state + has_master) * size
            update_seconds[state.value] = cluster.device_seconds(0, cost.passes * size, torch.float32)
    return Outline(
        draft.program,
        draft.strategy,
        cluster,
        draft.rules,
        request.batch.size,
        draft.addresses,
        draft.mixing_op,
        draft.is_annotated,
        differentiated,
        _kept(draft.program, draft.rules, differentiated),
        optimizer_bytes,
        update_seconds,
    )


def _kept(program: Program, rules: RuleTable, differentiated: frozenset[Value]) -> frozenset[Value]:
    kept: set[Value] = set()
    for op in program.ops:
        if op.kind in ("annotate", "accumulate") or differentiated.isdisjoint(op.results):
            continue
        wrt = tuple(i for i, value in enumerate(op.operands) if value in differentiated)
        op.differentiated = wrt
        operands, results = saved_for_backward(op, wrt, tuple(value in differentiated for value in op.results))
        op.differentiated = ()
        read = [op.operands[i] for i in operands] + [op.results[i] for i in results]
        rule = rules.rule(op)
        # A loss keeps something of its operand's size that is neither an operand nor a result.
        if not any(value.is_differentiable for value in read) and (rule is None or (read and not rule.linear)):
            read.append(op.operands[wrt[0]])
        kept.update(map(_base, read))
    return frozenset(value for value in kept if value.producer is not None)


def _base(value: Value) -> Value:
    while (op := value.producer) and (op.kind == "annotate" or (op.target is not None and op.target.is_view)):
        value = op.operands[0]
    return value
