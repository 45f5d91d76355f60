"""A cross-entropy in forms that suit Inductor."""

from __future__ import annotations

from typing import Any

import torch

aten = torch.ops.aten

_MEAN = 1


def rewrite_losses(graph: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """The graph, changed in place."""
    forms = {aten.nll_loss_forward.default: _nll_loss_forward, aten.nll_loss_backward.default: _nll_loss_backward}
    for node in graph.graph.nodes:
        if node.target in forms and not node.kwargs:
            node.target = forms[node.target]
    graph.recompile()
    return graph


def _nll_loss_forward(
    scores: torch.Tensor, labels: torch.Tensor, weight: torch.Tensor | None, reduction: int, ignored: int
) -> Any:
    """On torch 2.11, Inductor counts a negative label from the end. One that is too large is an error everywhere."""
    labels, too_large = labels.long(), max(scores.shape[-1], ignored + 1)
    labels = torch.where((labels < 0) & (labels != ignored), too_large, labels)
    return aten.nll_loss_forward.default(scores, labels, weight, reduction, ignored)


def _nll_loss_backward(
    gradient: torch.Tensor,
    scores: torch.Tensor,
    labels: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    """Inductor's own form first scatters the labels into a tensor of the logits' size."""
    classes = torch.arange(scores.shape[-1], device=labels.device)
    labels = labels.long().reshape(-1, 1)
    gradient = (gradient / total_weight if reduction == _MEAN else gradient).reshape(-1, 1)
    if weight is not None:
        gradient = gradient * weight
    return torch.where((classes == labels) & (labels != ignored), -gradient, 0).reshape(scores.shape)
