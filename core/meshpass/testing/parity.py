"""Comparing training under a strategy with one plain PyTorch process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from meshpass.capture import Batch, CapturedModule
from meshpass.distributed import launch, simulate
from meshpass.engine import Engine, Plan
from meshpass.hooks import Strategy

Job = tuple[nn.Module, Callable[..., torch.Tensor] | None, torch.optim.Optimizer]
Record = dict[str, torch.Tensor]


def assert_equals_reference(
    make: Callable[[], Job],
    batches: Sequence[Any],
    strategy: Mapping[str, Any] | None = None,
    *,
    ranks: int,
    real: bool = False,
    tolerance: float = 1e-9,
) -> Plan | None:
    """Train on `batches` both ways, and compare each step's loss and gradient norm and the final tensors.

    `make` returns the model, loss and optimizer, and is called after `torch.manual_seed(0)`. Use float64
    and SGD: Adam hides a gradient that is wrong by a constant factor. The ranks must also agree with
    each other exactly. Returns the plan of the first batch, or None on `real` (gloo or NCCL) ranks.
    """
    expected = _reference(make, batches, Strategy(strategy).max_grad_norm)
    runs = (launch if real else simulate)(_train, ranks, (make, batches, strategy, not real))
    records = [record for record, _ in runs]
    torch.testing.assert_close(records[0], expected, rtol=tolerance, atol=tolerance)
    for record in records[1:]:
        torch.testing.assert_close(record, records[0], rtol=0, atol=0)
    return runs[0][1]


def _train(
    make: Callable[[], Job], batches: Sequence[Any], strategy: Mapping[str, Any] | None, with_plan: bool
) -> tuple[Record, Plan | None]:
    torch.manual_seed(0)
    engine, record = Engine(*make(), strategy=strategy), {}
    for step, batch in enumerate(batches):
        record[f"loss of step {step}"] = engine.step(batch).double().cpu()
        record[f"gradient norm of step {step}"] = engine.logs["grad_norm"].double().cpu()
    return record | engine.state_dict(), engine.plan(batches[0]) if with_plan else None


def _reference(make: Callable[[], Job], batches: Sequence[Any], max_norm: float | None) -> Record:
    torch.manual_seed(0)
    model, loss, optimizer = make()
    parameters, record = [p for group in optimizer.param_groups for p in group["params"]], {}
    for step, batch in enumerate(batches):
        parsed = Batch.of(batch)
        optimizer.zero_grad()
        value = CapturedModule(model, loss).compute_loss(
            parsed.with_tensors([t.clone() for t in parsed.tensors]).unflatten()
        )
        value.backward()
        record[f"loss of step {step}"] = value.detach().double()
        record[f"gradient norm of step {step}"] = nn.utils.clip_grad_norm_(parameters, max_norm or torch.inf).double()
        optimizer.step()
    return record | model.state_dict()
