"""How fast training goes, and how much memory it takes."""

from __future__ import annotations

import math
import resource
import sys
import time
from typing import Any
from weakref import WeakKeyDictionary

import torch

from meshpass.cost import Cluster
from meshpass.distributed import Communicator
from meshpass.engine.collating import leaves_of
from meshpass.engine.data import Delivery
from meshpass.engine.plan import Plan
from meshpass.ir import Phase, Role
from meshpass.layout import typical


class Pace:
    """Adds up the steps between two logs. `replicas` ranks have each share. Only if `is_detailed` are others asked."""

    def __init__(self, world: Communicator, replicas: int, is_detailed: bool) -> None:
        self._world, self._replicas, self._is_detailed = world, replicas, is_detailed
        self._work: WeakKeyDictionary[Plan, tuple[float, float]] = WeakKeyDictionary()
        self._cluster: Cluster | None = None
        self._start()

    def _start(self) -> None:
        self._samples, self._since = 0, time.monotonic()
        self._tokens: list[Any] = []
        self._flops = [0.0, 0.0]

    def leave_out(self, seconds: float) -> None:
        """That time was not spent on training."""
        self._since += seconds

    def add(self, loaded: Delivery, samples: int, plan: Plan) -> None:
        """Count a step. Each rank counts its part of it."""
        self._samples += samples
        if not self._is_detailed:
            return
        batch, ranks = loaded.batch, self._replicas if loaded.local else self._world.size
        tensors = [leaf for leaf in leaves_of(batch)[0] if isinstance(leaf, torch.Tensor)]
        if ids := [tensor for tensor in tensors if tensor.ndim == 2 and not tensor.is_floating_point()]:
            mask = batch.get("attention_mask") if hasattr(batch, "get") else None
            self._tokens.append((mask.count_nonzero() if getattr(mask, "ndim", 0) == 2 else ids[0].numel()) / ranks)  # type: ignore[union-attr]
        if plan not in self._work:
            self._work[plan] = _flops_an_element(plan)
        elements = sum(tensor.numel() for tensor in tensors) / ranks
        self._flops = [total + flops * elements for total, flops in zip(self._flops, self._work[plan], strict=True)]

    def report(self) -> dict[str, float]:
        """The rates since the last report. Call it once the device has finished those steps. Collective."""
        seconds, world = max(time.monotonic() - self._since, 1e-9), self._world
        logs = {"samples_per_second": self._samples / seconds}
        if self._is_detailed:
            self._cluster = cluster = self._cluster or Cluster.load("host", world.device)
            at_peak = self._flops[0] / cluster.float32_flops + self._flops[1] / cluster.half_flops
            tokens, busy, peaks = zip(
                *world.gather_objects((float(sum(self._tokens)), at_peak, _peak_bytes(world.device))), strict=True
            )
            logs |= {"tokens_per_second": sum(tokens) / seconds} if self._tokens else {}
            logs |= {"mfu": sum(busy) / (seconds * world.size), "peak_memory": float(max(peaks))}
        self._start()
        return logs


def _flops_an_element(plan: Plan) -> tuple[float, float]:
    """The model's arithmetic in full and in half precision, over the batch's elements. Recomputing does not count."""
    flops, form = [0.0, 0.0], plan.compiled.form
    for program in (segment.program for segment in plan.compiled.segments):
        for op in (op for op in program.ops if op.role is Role.FORWARD and op.record.flops):
            assert op.record.flops is not None
            shapes = [[typical(value.shape) for value in values] for values in (op.operands, op.results)]
            own = [
                axis for axis in op.results[0].layout.per_rank_axes if not (form.fewest and axis in program.data_axes)
            ]
            repeats = math.prod(map(program.mesh.size, own)) * (program.micro_batches if op.phase is Phase.MICRO else 1)
            passes = 1 + min(sum(len(op.operands[i].shape) > 1 for i in op.differentiated), 2)
            is_half = op.results[0].tensor_dtype.itemsize < 4
            flops[is_half] += op.record.flops(shapes[0], shapes[1], typical(dict(op.args))) * repeats * passes
    elements = sum(math.prod(typical(shape)) for shape in form.shapes)
    return flops[0] / elements, flops[1] / elements


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
