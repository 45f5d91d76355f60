"""The user's optimizer, pointed at whatever piece of each parameter this rank updates."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import nn, optim

from meshpass._torch import foreach_mul
from meshpass.engine.fused_adam import FusedAdam
from meshpass.errors import StrategyError

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_FUSED_ON_EVERY_DEVICE = (optim.SGD, optim.Adam, optim.AdamW)
_FUSIBLE = (*_FUSED_ON_EVERY_DEVICE, optim.Adagrad)


class _Updated(NamedTuple):
    """The pieces that an update is for. Those with no elements are left out, and are False in `is_filled`."""

    names: Sequence[str]
    is_filled: list[bool]
    targets: list[torch.Tensor]
    in_float16: list[int]


class LocalOptimizer:
    """Edits the optimizer's `param_groups` in place, so that schedulers and hooks keep working."""

    def __init__(self, optimizer: optim.Optimizer, parameters: Mapping[str, torch.Tensor]) -> None:
        if not isinstance(optimizer, optim.Optimizer):
            raise StrategyError(f"The optimizer is a {type(optimizer).__name__}.\n  Pass a torch.optim.Optimizer.")
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if isinstance(optimizer, optim.SparseAdam | optim.LBFGS) or (closure and closure.default is closure.empty):
            raise StrategyError(
                f"{type(optimizer).__name__} needs a closure or sparse gradients, and a compiled step has neither.\n"
                "  Use an optimizer that takes one dense gradient a step, such as AdamW."
            )
        self.optimizer = optimizer
        self.targets = dict(parameters)
        self._originals = dict(parameters)
        self._seen: list[int] = []
        self._names: list[str] = []
        self._updated: _Updated | None = None
        self._fused_adam = FusedAdam(optimizer)

    @property
    def is_elementwise(self) -> bool:
        """Whether updating pieces equals updating the whole. Others may say so with `elementwise = True`."""
        return bool(getattr(self.optimizer, "elementwise", self._steps_like(_ELEMENTWISE)))

    def _steps_like(self, classes: Sequence[type[optim.Optimizer]]) -> bool:
        owner = next(cls for cls in type(self.optimizer).__mro__ if "step" in vars(cls))
        return any(inspect.unwrap(owner.step) is inspect.unwrap(cls.step) for cls in classes)  # type: ignore[attr-defined]

    def names(self) -> list[str]:
        """The parameters that the optimizer holds now; groups may be added between steps."""
        groups = self.optimizer.param_groups
        if list(map(id, chain.from_iterable(group["params"] for group in groups))) != self._seen:
            known = {id(t): name for tensors in (self._originals, self.targets) for name, t in tensors.items()}
            for tensor in (tensor for group in groups for tensor in group["params"] if id(tensor) not in known):
                raise StrategyError(
                    f"The optimizer holds a tensor of shape {list(tensor.shape)} that the model and the loss lack.\n"
                    "  Make it a parameter of one of them, and build the optimizer from this model."
                )
            self._names = [known[id(tensor)] for group in groups for tensor in group["params"]]
            if len(set(self._names)) < len(self._names):
                raise StrategyError(
                    "The optimizer holds a parameter twice.\n  List each once, as model.parameters() does."
                )
            self._point_at_targets()
            # It is one pass over each shard where the others make several. Old counts may be on the wrong device.
            if type(self.optimizer) in (optim.Adam, optim.AdamW) and not self.optimizer.state:
                self._fuse_where_open()
        return self._names

    def _point_at_targets(self) -> None:
        remaining = iter(self._names)
        for group in self.optimizer.param_groups:
            group["params"][:] = [self.targets[next(remaining)] for _ in group["params"]]
        self._seen = [id(self.targets[name]) for name in self._names]
        self._updated, self._fused_adam = None, FusedAdam(self.optimizer)  # Both hold the old targets.

    def state_of(self, name: str) -> dict[str, Any]:
        """The optimizer's state for this rank's piece of a parameter."""
        state: dict[str, Any] = self.optimizer.state.get(self.targets[name], {})
        return state

    def retarget(self, pieces: Mapping[str, tuple[torch.Tensor, dict[str, Any]]]) -> None:
        """Update these tensors from now on, starting from these states."""
        self.names()
        for name, (tensor, state) in pieces.items():
            self.optimizer.state.pop(self.targets[name], None)
            inexact = tensor.is_floating_point() or tensor.is_complex()
            self.targets[name] = tensor if tensor is self._originals[name] else nn.Parameter(tensor, inexact)
            if state:
                self.optimizer.state[self.targets[name]] = state
        self._point_at_targets()

    def rates(self) -> list[float]:
        """The learning rates that can be read without waiting for a device."""
        return [group["lr"] for group in self.optimizer.param_groups if isinstance(group.get("lr"), float)]

    def update(
        self,
        names: Sequence[str],
        gradients: Sequence[torch.Tensor],
        scale: torch.Tensor | None,
        skip: torch.Tensor | None,
    ) -> None:
        """One optimizer step on these gradients, which may be overwritten. Other parameters get none.

        Where `skip` is true nothing changes. A fused optimizer reads it on the device, so the host does not wait.
        """
        updated = self._pieces_for(names)
        given = list(compress(gradients, updated.is_filled))
        if skip is not None and not self._prepare_to_skip(updated.targets):
            if skip.item():
                return
            skip = None
        with self._float16_widened(updated, given), self._told_to_skip(skip):
            if scale is not None and given:
                foreach_mul(given, scale)
            if skip is None and self._fused_adam.step(updated.targets, given):
                return
            targets = [self.targets[name] for name in self._names]
            gradient_of = dict(zip(updated.targets, given, strict=True))
            for target in targets:
                target.grad = gradient_of.get(target)
            try:
                self.optimizer.step()
            finally:
                for target in targets:
                    target.grad = None

    def _pieces_for(self, names: Sequence[str]) -> _Updated:
        if self._updated is None or self._updated.names != names:
            targets = [self.targets[name] for name in names]
            is_filled = [target.numel() > 0 for target in targets]
            targets = list(compress(targets, is_filled))
            in_float16 = [position for position, target in enumerate(targets) if target.dtype is torch.float16]
            self._updated = _Updated(names, is_filled, targets, in_float16)
        return self._updated

    def _prepare_to_skip(self, targets: Sequence[torch.Tensor]) -> bool:
        """Whether the optimizer's own kernels can leave out a step."""
        groups, state = self.optimizer.param_groups, self.optimizer.state
        if self._steps_like(_FUSED_ON_EVERY_DEVICE):
            self._fuse_where_open()
        if not self._steps_like(_FUSIBLE) or not all(group.get("fused") for group in groups):
            return False
        # Fused SGD leaves a new momentum buffer uninitialised if it skips. Zeros equal none, but for dampening.
        for group in (group for group in groups if group.get("momentum")):
            updated = set(targets)
            for target in group["params"]:
                if target in updated and state[target].get("momentum_buffer") is None:
                    if group["dampening"]:
                        return False
                    dtype = torch.float32 if target.dtype is torch.float16 else target.dtype
                    state[target]["momentum_buffer"] = torch.zeros_like(target, dtype=dtype)
        return True

    def _fuse_where_open(self) -> None:
        """Choose the fused kernel for each group that leaves the choice to torch."""
        for group in self.optimizer.param_groups:
            is_open = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
            if is_open and not any(target.dtype.is_complex for target in group["params"]):
                group["fused"] = True
                for target in group["params"]:
                    if "step" in (state := self.optimizer.state.get(target, {})):
                        state["step"] = state["step"].to(target.device, torch.float32)

    @contextmanager
    def _told_to_skip(self, skip: torch.Tensor | None) -> Iterator[None]:
        if skip is None:
            yield
            return
        vars(self.optimizer)["found_inf"] = skip.float()  # As torch.amp.GradScaler passes it.
        try:
            yield
        finally:
            del vars(self.optimizer)["found_inf"]

    @contextmanager
    def _float16_widened(self, updated: _Updated, gradients: list[torch.Tensor]) -> Iterator[None]:
        """Update float16 weights in float32: unscaled gradients, their squares and Adam's `eps` would underflow."""
        narrow = []
        for position in updated.in_float16:
            target = updated.targets[position]
            narrow.append((target, target.data))
            target.data, gradients[position] = target.data.float(), gradients[position].float()
            for key, entry in (state := self.optimizer.state.get(target, {})).items():
                if getattr(entry, "dtype", None) is torch.float16:
                    state[key] = entry.float()
        try:
            yield
        finally:
            for target, data in narrow:
                target.data = data.copy_(target.data)
