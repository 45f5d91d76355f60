"""The same steps in one plain PyTorch process, and how far rounding alone would move their results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from meshpass.builtin.verify.copies import copy_job
from meshpass.builtin.verify.draws import KeyedDraws
from meshpass.plugin import Program, Strategy, TrainingJob, chunk
from meshpass.plugin.tools import Batch, CapturedModule, OpOverload, TorchDispatchMode, schema, tree_leaves

_MASKING = 1e30


@dataclass
class Results:
    """Of one forward and backward pass: the loss and gradient norm, the clipped gradients, and the buffers."""

    logs: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]


class Reference:
    """A copy of the job. With `averaged`, its step is plain gradient accumulation."""

    def __init__(self, job: TrainingJob, strategy: Strategy, program: Program, averaged: bool) -> None:
        model, loss, self._optimizer, batch = copy_job(job)
        self._subject, self._batch = CapturedModule(model, loss), Batch.of(batch)
        self._strategy, self._program = strategy, program
        self._pieces = strategy.accumulate_steps if averaged else 1
        self._draws = any(op.is_random for op in program.ops)
        held = {id(parameter) for group in self._optimizer.param_groups for parameter in group["params"]}
        self._trained = {name: e.tensor for name, e in self._subject.tensors.items() if id(e.tensor) in held}

    def tensors(self) -> dict[str, torch.Tensor]:
        """Copies of the model's tensors."""
        return {name: entry.tensor.detach().clone() for name, entry in self._subject.tensors.items()}

    def is_parameter(self, name: str) -> bool:
        """Whether a tensor is a weight rather than a buffer."""
        return self._subject.tensors[name].is_parameter

    def compute(self, start: Mapping[str, torch.Tensor], step: int, jitter: Jitter | None = None) -> Results:
        """Forward and backward from the tensors `start`."""
        self._load(start, jitter)
        batch, loss = self._batch, torch.zeros((), dtype=torch.float64)
        for micro in range(self._pieces):
            first, stop = chunk(batch.size, self._pieces, micro)
            if first == stop:
                continue
            rows = [t[first:stop] if cut else t for t, cut in zip(batch.tensors, batch.per_sample, strict=True)]
            with self._modes(step, micro, jitter):
                shard = batch.with_tensors([tensor.detach().to("cpu", copy=True) for tensor in rows])
                term = self._subject.compute_loss(shard.unflatten()) * ((stop - first) / batch.size)
                if jitter is not None:
                    jitter.in_backward = True
                term.backward()
            loss += term.detach()
        given = {name: p.grad.to_dense() for name, p in self._trained.items() if p.grad is not None}
        wide = {name: g.to(torch.promote_types(g.dtype, torch.float32)) for name, g in given.items()}
        norm, limit = nn.utils.get_total_norm(wide.values()), self._strategy.max_grad_norm
        factor = 1 if limit is None else (limit / (norm + 1e-6)).clamp(max=1)
        buffers = {n: e.tensor.detach().clone() for n, e in self._subject.tensors.items() if not e.is_parameter}
        return Results({"loss": loss, "grad_norm": norm}, {name: g * factor for name, g in wide.items()}, buffers)

    def update(
        self, start: Mapping[str, torch.Tensor], gradients: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """The tensors after the optimizer has applied `gradients` to `start`."""
        self._load(start, None)
        # As the Engine does, since Adam's `eps` and squares underflow in float16.
        for name, parameter in self._trained.items():
            if parameter.dtype is torch.float16:
                parameter.data = parameter.data.float()
            parameter.grad = gradients[name].to(parameter.dtype, copy=True) if name in gradients else None
        self._optimizer.step()
        return self.tensors()

    def _load(self, start: Mapping[str, torch.Tensor], jitter: Jitter | None) -> None:
        for name, entry in self._subject.tensors.items():
            entry.tensor.grad = None
            entry.tensor.data = jitter.shaken(start[name]) if jitter and entry.is_parameter else start[name].clone()

    @contextmanager
    def _modes(self, step: int, micro: int, jitter: Jitter | None) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            if self._draws:
                draws = KeyedDraws(self._program, self._subject.modules, self._strategy.seed, step, micro)
                stack.enter_context(draws.applied())
            if jitter is not None:
                jitter.in_backward = False
                stack.enter_context(jitter)
            yield


class Jitter(TorchDispatchMode):
    """Moves each result that depends on a weight by up to `step` of its size, at random.

    Once `in_backward` is set, it moves every result.
    """

    def __init__(self, step: float, seed: int, in_backward: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._step = step
        # A table, since the draws of the model are being watched.
        self._noise = torch.rand(2**16 + 1, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) * 2 - 1
        self._used = 0
        self.in_backward = in_backward

    def shaken(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, with the same strides, that is off by rounding."""
        if not tensor.is_floating_point() or tensor.layout is not torch.strided:
            return tensor.clone()
        self._used = (self._used + 7919) % len(self._noise)
        noise = self._noise.roll(self._used).to(tensor.dtype).repeat(tensor.numel() // len(self._noise) + 1)
        # The huge or infinite numbers of a mask are exact.
        return tensor.clone().addcmul_(
            tensor.masked_fill(~(tensor.abs() < _MASKING), 0),
            noise[: tensor.numel()].view(tensor.shape),
            value=self._step,
        )

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **(kwargs or {}))
        follows_weights = any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves(args))
        if func.is_view or schema(func).is_mutable or not (self.in_backward or follows_weights):
            return returned
        if isinstance(returned, tuple):
            return tuple(self.shaken(item) if isinstance(item, torch.Tensor) else item for item in returned)
        return self.shaken(returned) if isinstance(returned, torch.Tensor) else returned
