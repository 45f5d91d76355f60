"""The estimate of a whole step."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from meshpass.compiler import Compiled
from meshpass.compiler.garbage import collector_paused
from meshpass.cost.cluster import Cluster
from meshpass.cost.kinds import KINDS, local_bytes
from meshpass.cost.memory import memory_over_step
from meshpass.cost.optimizer import OptimizerCost
from meshpass.cost.timeline import Timeline, play
from meshpass.cost.units import size
from meshpass.cost.unrolled import unroll
from meshpass.hooks import home_for
from meshpass.ir import RankProgram


@dataclass(frozen=True)
class RankEstimate:
    """The step of one class of ranks.

    Attributes:
        peak_by_kind: bytes at the moment of the peak: parameters, gradients, optimizer, activations, communication.
        lasting_bytes: what is held between two steps.
        compute_seconds: the rest of `seconds` goes to communication that is not hidden, and to pipeline bubbles.
        communication_seconds: all of it, hidden or not.
    """

    ranks: tuple[int, ...]
    peak_bytes: int
    peak_by_kind: dict[str, int]
    lasting_bytes: int
    seconds: float
    compute_seconds: float
    communication_seconds: float
    _timeline: Timeline = field(repr=False, compare=False)
    _memory: NDArray[np.int64] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Estimate:
    """What a step would take on a cluster: its slowest rank's time and its fullest rank's tensor memory."""

    cluster: Cluster
    step_seconds: float
    peak_bytes: int
    classes: list[RankEstimate]
    notes: list[str]


@collector_paused()
def estimate(compiled: Compiled, cluster: Cluster, optimizer: torch.optim.Optimizer | None = None) -> Estimate:
    """Play a compiled step on `cluster`, once for each class of ranks. With no optimizer, fused Adam is assumed."""
    notes = []
    update = OptimizerCost.of(optimizer)
    if update is None:
        update = OptimizerCost()
        notes.append(f"{type(optimizer).__name__} could not be tried on a small tensor, so it is counted as Adam.")
    home = home_for(compiled.context.strategy, torch.device(cluster.device)) if compiled.context else None
    update = update.housed(home, optimizer)
    if update.home and (most := max(_bytes_at_home(one.program, update) for one in compiled.segments[-1].classes)):
        notes.append(
            f"Up to {size(most)} of a rank's optimizer state and master weights are offloaded. "
            "The estimate leaves out that memory, and the time to fetch it."
        )
    programs = [{rank: one.program for one in segment.classes for rank in one.ranks} for segment in compiled.segments]
    classes: dict[tuple[RankProgram, ...], list[int]] = defaultdict(list)
    for rank in sorted(programs[0]):
        classes[tuple(by_rank[rank] for by_rank in programs)].append(rank)
    steps = [unroll(segments, cluster.device, compiled.context) for segments in classes]
    class_of = {rank: index for index, ranks in enumerate(classes.values()) for rank in ranks}
    estimates = []
    for ranks, step, timeline in zip(classes.values(), steps, play(steps, class_of, update, cluster), strict=True):
        memory = memory_over_step(step, update, cluster)
        at_peak = memory[:, memory.sum(0).argmax()].tolist()
        estimates.append(
            RankEstimate(
                tuple(ranks),
                sum(at_peak),
                dict(zip(KINDS, at_peak, strict=True)),
                int(memory[:, -1].sum()),
                timeline.seconds,
                timeline.computing,
                timeline.communicating,
                timeline,
                memory,
            )
        )
    seconds, peak = max(one.seconds for one in estimates), max(one.peak_bytes for one in estimates)
    return Estimate(cluster, seconds, peak, estimates, notes)


def _bytes_at_home(program: RankProgram, optimizer: OptimizerCost) -> int:
    masters = sum(local_bytes(program.states[name].value, program.rank) for name in optimizer.masters_at_home(program))
    return masters + sum(optimizer.state_bytes(update, program.rank) for update in program.find("update"))
