"""A few steps of the real Engine on simulated ranks, with everything that they did written down."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from meshpass.auto import Engine, Plan
from meshpass.builtin.verify.copies import copy_job
from meshpass.builtin.verify.probes import Place, Probes, Reading, distance
from meshpass.plugin import Program, Strategy, TrainingJob
from meshpass.plugin.tools import Experiment
from meshpass.testing import simulate

MOST_SKIPS = 100
"""Enough for a loss scale to fall from 2**15 to 1, by a fifth at every second overflow."""

_PRECISIONS = (torch.float8_e5m2, torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass
class Step:
    """What one step gave. `gradients` are as the optimizer got them, and None if the update was skipped."""

    logs: dict[str, Reading]
    gradients: dict[str, Reading] | None
    tensors: dict[str, Reading]
    readings: dict[Place, dict[int | None, Reading]]


@dataclass
class Trial:
    """One run. `passes` has the plugin and name of every pass of the strategy, whether or not it ran."""

    passes: list[tuple[str, str]] | None = None
    programs: list[Program] = field(default_factory=list)
    plan: Plan | None = None
    steps: list[Step] = field(default_factory=list)
    precision: torch.dtype = torch.float64
    error: Exception | None = None


def run_trial(
    job: TrainingJob, strategy: Strategy, ranks: int, updates: int, passes: int | None = None, everywhere: bool = False
) -> Trial:
    """Step until `updates` steps were not skipped, with only the first `passes`. A failure is kept, not raised."""
    probes, trial = Probes(everywhere), Trial()
    experiment = Experiment(passes, probes.insert)
    logs: list[list[dict[Any, torch.Tensor]]] = []
    tensors: list[dict[str, Reading]] = []

    def train() -> None:
        engine = Engine(*copy_job(job)[:3], strategy=strategy)
        world, store, skips = engine.parts.store.shards.world, engine.parts.store, 0
        for number in range(updates + MOST_SKIPS):
            engine.step(job.batch)
            # Simulated ranks take turns, so they can share these lists.
            if number == len(logs):
                logs.append([{} for _ in range(ranks)])
                tensors.append({})
            skipped = any(world.gather_objects(probes.skipped(engine.logs)))
            # Of a long run of skipped steps, keep little more than what changed.
            brief = skipped and number > 0
            logs[number][world.rank] = {key: t for key, t in engine.logs.items() if not brief or t.numel() == 1}
            for name in store.subject.tensors:
                whole = store.whole(name)
                if brief and torch.equal(whole, (last := tensors[number - 1][name]).tensor):
                    tensors[number].setdefault(name, last)
                _note(tensors[number], name, whole)
            skips += skipped
            if number + 1 - skips == updates:
                break
        trial.plan = engine.plan(job.batch)

    with experiment.running():
        try:
            simulate(train, ranks)
        except Exception as error:
            trial.error = error
    trial.passes, trial.programs = experiment.offered, probes.programs
    if trial.error is None:
        trial.steps = [_step(probes, *recorded) for recorded in zip(logs, tensors, strict=True)]
        used = {v.dtype for program in probes.rank_programs for op in program.ops for v in op.operands}
        used = {dtype.to_real() for dtype in used if dtype is not None}
        trial.precision = next((dtype for dtype in _PRECISIONS if dtype in used), torch.float64)
    return trial


def _note(readings: dict[str, Reading], name: str, tensor: torch.Tensor) -> None:
    """Keep the first rank's copy, and how far the others are from it."""
    if name not in readings:
        readings[name] = Reading(tensor.detach().clone())
    elif not torch.equal((first := readings[name]).tensor, tensor):
        readings[name] = Reading(first.tensor, max(first.spread, distance(first.tensor, tensor)))


def _step(probes: Probes, logs: Sequence[dict[Any, torch.Tensor]], tensors: dict[str, Reading]) -> Step:
    reported: dict[str, Reading] = {}
    for outputs in logs:
        for name in ("loss", "grad_norm"):
            _note(reported, name, outputs[name])
    readings = probes.read(logs)
    taken: dict[Any, Reading] = {what: found[None] for (_, op, what), found in readings.items() if op == "update"}
    skip, scale = taken.pop("skip", None), taken.pop("scale", Reading(torch.ones(())))
    if skip is not None and skip.tensor.item():
        return Step(reported, None, tensors, readings)
    factor = scale.tensor.item()
    gradients = {
        name: Reading(
            one.tensor.to(torch.promote_types(one.tensor.dtype, torch.float32)) * factor,
            one.spread * abs(factor) + (scale.spread and scale.spread * float(one.tensor.norm())),
        )
        for (_, name), one in taken.items()
    }
    return Step(reported, gradients, tensors, readings)
