"""Keeping convolutions in channels-last form, where the user has put the model or the batch in it."""

from __future__ import annotations

from collections.abc import Collection

import torch

from meshpass.ir import Program
from meshpass.ops.strides import is_channels_last

CHANNELS_LAST = "operand.channels_last"
"""Tags a convolution whose input is given that form. Its result and the ops that follow then have it too."""

_CONVOLUTIONS = [f"aten.{name}" for name in "convolution conv2d conv3d conv_transpose2d conv_transpose3d".split()]


def keep_channels_last(program: Program, weights: Collection[str], batch: Collection[torch.Tensor]) -> None:
    """As in torch, it takes one of a convolution's operands. `weights` are the names of those that have the form."""
    sources = [state.value for name, state in program.states.items() if name in weights]
    sources += [entry.value for entry, tensor in zip(program.inputs, batch, strict=True) if is_channels_last(tensor)]
    reached = program.downstream(sources) if sources else set()
    for op in program.find(*_CONVOLUTIONS) if sources else ():
        if len(op["input"].shape) == len(op["weight"].shape) > 3 and not reached.isdisjoint(op.operands):
            op.tags[CHANNELS_LAST] = True
