"""Taking the tasks of one `srun` for the ranks of one job, where no torchrun stands between."""

from __future__ import annotations

import re
from collections.abc import Mapping

from meshpass.errors import RankError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""Slurm numbers a batch script's own shell, and an interactive one, from here."""


def torchrun_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What torchrun would have set for this task. Nothing, unless srun started it as one of several."""
    step = environment.get("SLURM_STEP_ID", environment.get("SLURM_STEPID"))
    is_shell = int(step) >= _FIRST_SPECIAL_STEP if step else environment.get("ENVIRONMENT") == "BATCH"
    size = environment.get("SLURM_STEP_NUM_TASKS", environment.get("SLURM_NTASKS", "1"))
    is_task = "SLURM_PROCID" in environment and "SLURM_PTY_PORT" not in environment and not is_shell
    if "WORLD_SIZE" in environment or not is_task or int(size) == 1:
        return {}
    # Jobs that share a host need different ports, and every task of one must work out the same.
    port = 15000 + (int(environment.get("SLURM_JOB_ID", "0")) * 16 + int(step or 0)) % 15000
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": size,
        "LOCAL_RANK": environment.get("SLURM_LOCALID", "0"),
        "MASTER_ADDR": environment.get("MASTER_ADDR") or _first_host(environment),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(port),
    }


def _first_host(environment: Mapping[str, str]) -> str:
    """`gpu[03-05,9],cpu1` starts with `gpu03`."""
    for name in ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"):
        if hosts := environment.get(name):
            return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
    raise RankError("srun started several tasks, but names no hosts.\n  Set MASTER_ADDR to the host of task 0.")
