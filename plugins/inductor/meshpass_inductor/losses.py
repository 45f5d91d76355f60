"""The gradient of a cross-entropy in a form that fuses."""

from __future__ import annotations

import torch

aten = torch.ops.aten

_MEAN = 1


def without_one_hot(graph: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """The graph, changed in place. Inductor's own form first scatters the labels into a tensor of the logits' size."""
    for node in graph.graph.find_nodes(op="call_function", target=aten.nll_loss_backward.default):
        if not node.kwargs:
            node.target = _nll_loss_backward
    graph.recompile()
    return graph


def _nll_loss_backward(
    gradient: torch.Tensor,
    scores: torch.Tensor,
    labels: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    classes = torch.arange(scores.shape[-1], device=labels.device)
    labels = labels.long().reshape(-1, 1)
    gradient = (gradient / total_weight if reduction == _MEAN else gradient).reshape(-1, 1)
    if weight is not None:
        gradient = gradient * weight
    return torch.where((classes == labels) & (labels != ignored), -gradient, 0).reshape(scores.shape)
