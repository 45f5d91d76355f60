"""The table of parity cases."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpu_check import checks, jobs
from gpu_check.machine import Cluster, lacking_for_inductor, lacking_plugins
from gpu_check.models import TINY_GPT2, TINY_LLAMA

Settings = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """`check` runs on every rank, with the strategy and a path that all ranks may write to."""

    title: str
    check: Callable[[Cluster, Settings, Path], None]
    settings: Settings = field(default_factory=dict)
    packages: tuple[str, ...] = ()

    @property
    def lacks(self) -> list[str]:
        """The packages, plugins and tools that it needs and this machine has not."""
        tools = lacking_for_inductor() if "inductor" in self.settings else []
        return [name for name in self.packages if find_spec(name) is None] + lacking_plugins(self.settings) + tools


def _strategies(ranks: int) -> dict[str, Settings]:
    """The last one has the most in it."""
    micro = {"accumulate_steps": 3, "max_grad_norm": 0.5}
    found: dict[str, Settings] = {"data parallel": {}, "micro-batches, recomputed": {**micro, "recompute": {}}}
    if ranks > 1:
        found |= {f"sharding stage {stage}": {**micro, "sharding": {"stage": stage}} for stage in (1, 2, 3)}
    if ranks % 2 == 0:
        split = {"mesh": {"dp": -1, "mp": 2}}
        found |= {"tensor parallel": {**split, "mpu": {}}}
        found |= {"sequence parallel": {**split, "mpu": {"sequence_parallel": True}}}
        for schedule in ("ZBV", "1F1B"):
            found[f"pipeline {schedule}"] = {
                **micro,
                "mesh": {"pp": 2, "dp": -1},
                "pipeline": {"schedule_mode": schedule},
            }
    if ranks % 4 == 0:
        mesh, sharded = {"pp": 2, "dp": -1, "mp": 2}, {"sharding": {"stage": 3}} if ranks > 4 else {}
        found["pipeline and tensor parallel"] = {**micro, "mesh": mesh, "pipeline": {}, "mpu": {}, **sharded}
    return found


def cases_for(cluster: Cluster) -> list[Case]:
    """Every case that so many ranks allow."""
    strategies = _strategies(cluster.ranks)
    most, sharded = [*strategies.values()][-1], strategies.get("sharding stage 3", {})
    gpt2, llama = (partial(checks.equals_plain, jobs.language_model(shape)) for shape in (TINY_GPT2, TINY_LLAMA))
    cases = [Case("collectives of each dtype", checks.collectives)]
    cases += [Case(f"Llama in float64, {name}", llama, settings) for name, settings in strategies.items()]
    cases += [
        Case("GPT-2 in float64", gpt2, most),
        Case("convolutions and batch norm", partial(checks.equals_plain, jobs.convolutional())),
        Case("masked attention in float32", partial(checks.equals_plain, jobs.masked_encoder())),
    ]
    for name, shape, level in (("GPT-2", TINY_GPT2, "o1"), ("Llama", TINY_LLAMA, "o2")):
        in_bfloat16 = partial(checks.equals_plain, jobs.language_model(shape, under_amp=True))
        cases.append(Case(f"{name} in bfloat16, {level}", in_bfloat16, {**most, "amp": {"level": level}}))
    cases += [
        Case("float16 skips an overflow", checks.skips_overflow, {**sharded, "amp": {"dtype": "float16"}}),
        Case("recomputed dropout", checks.recomputes_dropout, {"recompute": {}}),
        Case("fit, checkpoint, gathered, evaluate", checks.outlives_checkpoint, sharded),
        Case("CUDA graphs", checks.replays, most),
        *[Case("CUDA graphs, sharded", checks.replays, sharded)] * bool(sharded),
        Case("CUDA graphs, attention dropout in bfloat16", checks.replays_fused_dropout, {"amp": {}}),
    ]
    if not cluster.shares_gpus:
        for name in ("gpt2", "llama", "bert", "t5", "vit", "resnet"):
            cases.append(Case(f"transformers' {name}", partial(checks.family, name), packages=("transformers",)))
    if not cluster.shares_gpus and not cluster.is_rehearsal:  # The stand-ins cannot see into compiled kernels.
        in_float32 = partial(checks.equals_plain, jobs.language_model(TINY_LLAMA, in_float32=True))
        cases.append(Case("Inductor", in_float32, {"inductor": {}}))
        cases.append(Case("Inductor and CUDA graphs", checks.replays, {"inductor": {}}))
    return cases
