"""Resolving a strategy in a running job. Rank 0 decides, so the ranks cannot disagree; the others take its orders."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from meshpass.capture import Batch, CapturedModule, Capturer, Task
from meshpass.compiler import Compiled, Request, compile_step
from meshpass.cost import Cluster, estimate
from meshpass.distributed import Communicator
from meshpass.distributed.consistency import all_or_none
from meshpass.engine.jobs import TrainingJob
from meshpass.engine.planning import Resolution, Timer, Workbench, find_resolver
from meshpass.engine.stored import compile_or_load
from meshpass.errors import MeshpassError
from meshpass.hooks import BATCH_AXIS, Strategy, data_axes_of
from meshpass.layout import ProcessMesh
from meshpass.state.optimizer import LocalOptimizer
from meshpass.state.several import one_optimizer


def share_mesh(mesh: ProcessMesh, strategy: Strategy) -> ProcessMesh:
    """The same ranks, with all data axes as the one axis `dp`."""
    axes = [axis for axis in data_axes_of(strategy) if axis in mesh.dim_names]
    ids = np.moveaxis(np.array(mesh.ids), [mesh.axis_index(axis) for axis in axes], list(range(len(axes))))
    return ProcessMesh(ids.reshape(math.prod(map(mesh.size, axes)), -1).tolist(), [BATCH_AXIS, "others"])


class InForce:
    """The strategy that an Engine runs. If a plugin resolves it, that waits for the first batch.

    A strategy resolved for evaluation or prediction lasts only until the first training step.

    Attributes:
        wanted: the user's strategy.
        shares: the mesh whose batch axis numbers the ranks' shares of a batch.
    """

    def __init__(self, strategy: Strategy, mesh: ProcessMesh) -> None:
        self.wanted = self.strategy = strategy
        self.first_mesh = self.mesh = mesh
        self.shares = share_mesh(mesh, strategy)
        self.resolution = Resolution(strategy)
        self.takes_shares = True
        self._is_final = self._is_resolved = find_resolver(strategy) is None
        self._shares_are_promised = False
        self._elements = 0

    def is_resolved(self, task: Task) -> bool:
        """Whether the strategy is ready for this task."""
        return self._is_final or (self._is_resolved and task != "train")

    def promise_shares(self) -> ProcessMesh:
        """The user is about to load data by `shares`, so they must outlast a change of mesh."""
        self._shares_are_promised = True
        return self.shares

    def adopt(self, resolution: Resolution, request: Request, world: Communicator) -> None:
        """Put a resolution in force. Collective."""
        self.resolution, self.strategy = resolution, resolution.strategy
        self.mesh = resolution.strategy.process_mesh(world.size)
        self._is_resolved, self._is_final = True, request.task == "train"
        self._elements = _elements(request.batch)
        wanted = share_mesh(self.mesh, self.strategy)
        if not any(world.gather_objects(self._shares_are_promised)):
            self.shares = wanted
        self.takes_shares = all(
            wanted.index(rank, BATCH_AXIS) == self.shares.index(rank, BATCH_AXIS) for rank in self.mesh.ranks
        )

    def compile(self, request: Request, optimizer: torch.optim.Optimizer | None) -> Compiled:
        """Compile a step, minding what the resolver could not know of a later batch or mode."""
        compiled = compile_or_load(request)
        if compiled.mixing_op is not None and request.strategy.accumulate_steps != self.wanted.accumulate_steps:
            reason = compiled.mixing_op
            single = request.strategy.merged({"accumulate_steps": self.wanted.accumulate_steps})
            compiled = compile_step(replace(request, strategy=single))
            compiled.warnings.append(
                f"{reason} mixes samples, which the model did not do when its strategy was chosen, so this step runs "
                "without micro-batches and needs more memory.\n  Have the model in this mode for the first step."
            )
        cluster, limit = self.resolution.cluster, self.resolution.memory_limit
        if cluster is not None and limit is not None and _elements(request.batch) > self._elements:
            self._elements = _elements(request.batch)
            if (
                peak := estimate(compiled.static() if compiled.static else compiled, cluster, optimizer).peak_bytes
            ) > limit:
                compiled.warnings.append(
                    f"The batch {request.batch.describe()} is larger than the one that the strategy was chosen for, "
                    f"and needs about {peak / limit:.0%} of the memory limit.\n"
                    "  Call engine.resolve with the largest batch before the first step."
                )
        return compiled


def _elements(batch: Batch) -> int:
    return sum(tensor.numel() for tensor in batch.tensors)


def workbench(job: TrainingJob, strategy: Strategy, ranks: int, cluster: Cluster | None = None) -> Workbench:
    """For resolving a strategy for ranks that are not running. The job may be on the meta device."""
    subject, mesh, device = CapturedModule(job.model, job.loss), strategy.process_mesh(ranks), torch.device("cpu")
    tensors = {name: entry.tensor for name, entry in subject.tensors.items()}
    optimizer = LocalOptimizer(one_optimizer(job.optimizer), tensors)
    trainable = {name for name in optimizer.names() if tensors[name].requires_grad}
    if not trainable:
        raise MeshpassError("There is nothing to train.\n  Give the job an optimizer with unfrozen parameters.")
    capturer, batch = Capturer(subject, mesh, device), Batch.of(job.batch)
    request = Request(capturer, batch, "train", trainable, strategy, mesh, device, **optimizer.needs())
    return Workbench(request, optimizer.optimizer, cluster)


def resolve_together(
    world: Communicator, request: Request, optimizer: torch.optim.Optimizer | None, timer: Timer | None
) -> Resolution:
    """The same resolution on every rank, or the same error. `timer` is collective. So is this."""

    def rebuilt(settings: dict[str, object]) -> Strategy:
        # Each rank keeps its own device, and its own loaded plugins.
        blank = request.strategy.merged(dict.fromkeys(request.strategy.given()))
        return blank.merged({**settings, "device": request.strategy.device})

    def time_everywhere(strategy: Strategy, steps: int) -> float:
        assert timer is not None
        world.gather_objects(("time", strategy.given(), steps))
        return timer(strategy, steps)

    def keep_alive() -> None:
        """The timeout is for one silence, and not for the whole search."""
        world.gather_objects(("wait",))

    answer: tuple[dict[str, Any], dict[str, Any]] | None = None
    failure = None
    if world.rank == 0:
        try:
            resolution = Workbench(request, optimizer, None, timer and time_everywhere, keep_alive).resolve()
            answer = resolution.strategy.given(), {k: v for k, v in vars(resolution).items() if k != "strategy"}
        except Exception as error:
            failure = error
        world.gather_objects(("done", answer))
    else:
        while (order := cast(Any, world.gather_objects(None)[0]))[0] != "done":
            if order[0] == "time" and timer is not None:
                with suppress(MeshpassError):  # Rank 0 has the same error, and decides what comes of it.
                    timer(rebuilt(order[1]), order[2])
        answer = order[1]

    def result() -> Resolution | None:
        if failure is not None:
            raise failure
        return answer and Resolution(rebuilt(answer[0]), **answer[1])

    resolved = all_or_none(world, result)
    assert resolved is not None
    return resolved
