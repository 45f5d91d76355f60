"""Calling an op so that autograd uses the backward in its record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from meshpass._torch import OpOverload, tree_leaves
from meshpass.errors import PluginError
from meshpass.ir import map_values
from meshpass.ir.record import Backward
from meshpass.ir.signature import call_arguments


def call_op(
    target: OpOverload, args: Mapping[str, Any], tensors: Sequence[torch.Tensor], backward: Backward | None = None
) -> list[torch.Tensor]:
    """The results of `target`, with `tensors` in the places of the values in `args`."""
    if backward is not None:
        return list(_WithBackward.apply((target, args, backward), *tensors))  # type: ignore[no-untyped-call]
    positional, keywords = call_arguments(target, filled(args, tensors))
    return [leaf for leaf in tree_leaves(target(*positional, **keywords)) if isinstance(leaf, torch.Tensor)]


def filled(args: Mapping[str, Any], tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    """`args`, with `tensors` in the places of its values."""
    remaining = iter(tensors)
    return {name: map_values(arg, lambda _: next(remaining)) for name, arg in args.items()}


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = call_op(call[0], call[1], tensors)
        context.call, context.count = call, len(tensors)
        context.save_for_backward(*tensors, *results)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (target, args, backward), saved = context.call, context.saved_tensors
        made = backward(filled(args, saved[: context.count]), list(saved[context.count :]), list(gradients))
        if isinstance(made, torch.Tensor) or len(made) != context.count:
            raise PluginError(
                f"The backward in the record of {target} does not match its {context.count} tensor operands.\n"
                "  Return a tuple with a gradient, or None, for each."
            )
        return None, *made
