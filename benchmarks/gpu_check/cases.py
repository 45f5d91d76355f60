"""The table of parity cases."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from gpu_check import checks, features, jobs, loops, real_models
from gpu_check.machine import Cluster, lacking_for_float8, lacking_for_inductor, lacking_plugins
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
        tools += lacking_for_float8() if "float8" in self.settings else []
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


def _of_plugins(cluster: Cluster, sharded: Settings) -> list[Case]:
    """Where a plugin has other kernels for half precision, it has a case in float64 and one in bfloat16."""

    def plain(title: str, job: jobs.Job, settings: Settings) -> Case:
        return Case(title, partial(checks.equals_plain, job), settings)

    cases, ranks = list[Case](), cluster.ranks
    spread = {"mesh": {"dp": -1, "ep": 1 if ranks % 2 else 2}, "expert": {}}
    for dtype, amp in ("float64", Settings()), ("bfloat16", {"amp": {}}):
        llama = jobs.language_model(TINY_LLAMA, under_amp=bool(amp))
        # A GPU attends on packed rows only in half precision.
        packed = replace(jobs.padded(llama), waits=True, shows="attend_forward" if amp else "live(")
        cases += [
            plain(f"expert in {dtype}", jobs.experts(bool(amp)), {**spread, **amp}),
            plain(f"unpad in {dtype}", packed, {"unpad": {}, **amp}),
            plain(f"fusion in {dtype}", replace(llama, shows="= head("), {"fusion": {"block_rows": 32}, **amp}),
        ]
        for mode in ("heads", "gather", "ring") * (ranks % 2 == 0):
            split = {"mesh": {"dp": -1, "cp": 2}, "context": {"mode": mode}, **amp}
            cases.append(plain(f"context by {mode} in {dtype}", replace(llama, waits=True), split))
    adam = partial(torch.optim.AdamW, eps=1e-3)
    on_host = {**sharded, "offload": {"optimizer": "host"}}
    early = {"offload": {"optimizer": "host", "part_size": 2**14}, "amp": {"level": "o2"}}
    tuned = {"planner": {"tune": True, "tune_candidates": 2, "tune_steps": 1, "cluster": "h100"}}
    cases += [
        Case("ema", features.averages, {**sharded, "ema": {"decay": 0.7}}),
        plain("offload in float64", replace(jobs.language_model(TINY_LLAMA), optimizer=adam, waits=True), on_host),
        plain("offload of masters during backward", replace(jobs.language_model(TINY_LLAMA, True), waits=True), early),
        Case("float8", features.in_float8, {**sharded, "amp": {}, "float8": {}}),
        Case("float8 by rows", features.in_float8, {"amp": {}, "float8": {"recipe": "rowwise"}}),
        Case("sdpa_kernel", features.follows_sdpa_kernel, {"amp": {}}),
        Case("CUDA graphs, memory of three shapes", features.shapes_share_memory, {"cuda_graphs": True}),
        Case("planner, a candidate out of memory", features.outlives_a_candidate, tuned),
    ]
    return cases


def _of_other_loops(cluster: Cluster) -> list[Case]:
    """The two trainers give each rank the GPU of its number, so their ranks cannot share one."""
    sharded = {"sharding": {"stage": 3}} if cluster.ranks > 1 else {}
    trainers = [
        Case("transformers' Trainer", loops.trainer, sharded, ("transformers", "meshpass_transformers")),
        Case("Lightning", loops.under_lightning, sharded, ("lightning", "meshpass_lightning")),
    ]
    return [Case("auto.parallelize", loops.own_loop, sharded), *trainers * (not cluster.shares_gpus)]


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
    cases += _of_plugins(cluster, sharded)
    if not cluster.shares_gpus:
        for name in real_models.NAMES:
            spread = {"mesh": {"dp": -1, "ep": 2}, "expert": {}} if name == "experts" and cluster.ranks % 2 == 0 else {}
            cases.append(Case(f"real workload {name}", partial(checks.real_workload, name), spread, ("transformers",)))
        for name in ("gpt2", "llama", "bert", "t5", "vit", "resnet"):
            cases.append(Case(f"transformers' {name}", partial(checks.family, name), packages=("transformers",)))
    if not cluster.shares_gpus and not cluster.is_rehearsal:  # The stand-ins cannot see into compiled kernels.
        in_float32 = partial(checks.equals_plain, jobs.language_model(TINY_LLAMA, in_float32=True))
        cases.append(Case("Inductor", in_float32, {"inductor": {}}))
        cases.append(Case("Inductor and CUDA graphs", checks.replays, {"inductor": {}}))
        cases.append(Case("Inductor with max_autotune", in_float32, {"inductor": {"options": {"max_autotune": True}}}))
    return cases + _of_other_loops(cluster)  # They come last, since the trainers change the process's state.
