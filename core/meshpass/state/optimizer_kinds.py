"""What is known of an optimizer from its class."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import optim

from meshpass.errors import StrategyError

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_PER_PARAMETER = (optim.Muon, optim.Adafactor)
_PER_PARAMETER_ELSEWHERE = ("transformers.optimization.Adafactor.step",)
_FUSED_ON_EVERY_DEVICE = (optim.SGD, optim.Adam, optim.AdamW)
_FUSIBLE = (*_FUSED_ON_EVERY_DEVICE, optim.Adagrad)


def refuse_unsupported(optimizer: optim.Optimizer) -> None:
    """Raise for what cannot update from one dense gradient."""
    if not isinstance(optimizer, optim.Optimizer):
        raise StrategyError(f"The optimizer is a {type(optimizer).__name__}.\n  Pass a torch.optim.Optimizer.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if isinstance(optimizer, optim.SparseAdam | optim.LBFGS) or (closure and closure.default is closure.empty):
        raise StrategyError(
            f"{type(optimizer).__name__} needs a closure or sparse gradients, and a compiled step has neither.\n"
            "  Use an optimizer that takes one dense gradient a step, such as AdamW."
        )


def _steps_like(optimizer: optim.Optimizer, classes: Sequence[type[optim.Optimizer]]) -> bool:
    return any(inspect.unwrap(type(optimizer).step) is inspect.unwrap(cls.step) for cls in classes)


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Whether updating shards equals updating the whole. Others may say so with `elementwise = True`."""
    return bool(getattr(optimizer, "elementwise", _steps_like(optimizer, _ELEMENTWISE)))


def is_per_parameter(optimizer: optim.Optimizer) -> bool:
    """Whether one parameter's update needs no other. Others may say so with `per_parameter = True`."""
    step = inspect.unwrap(type(optimizer).step)
    is_known = (
        _steps_like(optimizer, _PER_PARAMETER) or f"{step.__module__}.{step.__qualname__}" in _PER_PARAMETER_ELSEWHERE
    )
    return bool(getattr(optimizer, "per_parameter", is_known))


def entries_kept(optimizer: optim.Optimizer, group: Mapping[str, Any]) -> int:
    """How many tensors of a parameter's size it keeps for each. An unknown class is taken for Adam."""
    none, one = (optim.SGD, optim.Muon, optim.Adafactor), (optim.Adagrad, optim.RMSprop, optim.ASGD)
    always = 0 if isinstance(optimizer, none) else 1 if isinstance(optimizer, one) else 2
    return always + sum(bool(group.get(option)) for option in ("momentum", "amsgrad", "centered"))


def fuse_where_open(optimizer: optim.Optimizer) -> None:
    """Choose the fused kernel for each group that leaves the choice to torch."""
    for group in optimizer.param_groups:
        is_open = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
        if is_open and not any(target.dtype.is_complex for target in group["params"]):
            group["fused"] = True
            for target in group["params"]:
                if "step" in (state := optimizer.state.get(target, {})):
                    state["step"] = state["step"].to(target.device, torch.float32)


def can_skip(optimizer: optim.Optimizer) -> bool:
    """Whether its kernels can leave out a step by a flag on the device, once they are fused where they may be."""
    if _steps_like(optimizer, _FUSED_ON_EVERY_DEVICE):
        fuse_where_open(optimizer)
    return _steps_like(optimizer, _FUSIBLE) and all(group.get("fused") for group in optimizer.param_groups)
