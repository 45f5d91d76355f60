"""The ways in which ranks can be laid over this host's GPUs, or over stand-ins for them."""

from __future__ import annotations

import gc
import os
import platform
import shutil
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from gpu_check.stand_ins.graphs import graphs_on_cpu
from gpu_check.stand_ins.host_reads import refusing_host_reads
from gpu_check.stand_ins.worlds import staged_on_cpu, strict_nccl_on_cpu
from meshpass import auto

_SHARING_RANKS = 4
"""The fewest ranks on which two kinds of parallelism meet."""


@dataclass(frozen=True)
class Cluster:
    """Ranks with a GPU each on NCCL, or else sharing GPUs over gloo."""

    ranks: int
    shares_gpus: bool = False
    is_rehearsal: bool = False

    def __str__(self) -> str:
        link = "sharing GPUs over gloo" if self.shares_gpus else "on NCCL"
        return f"{self.ranks} rank{'s' * (self.ranks > 1)} {'as if ' * self.is_rehearsal}{link}"

    @property
    def device(self) -> torch.device:
        """This rank's."""
        if self.is_rehearsal:
            return torch.device("cpu")
        return torch.device("cuda", dist.get_rank() % torch.cuda.device_count())

    def strategy(self, settings: dict[str, Any]) -> dict[str, Any]:
        """`settings`, on this kind of device, and without ten minutes' wait for a rank that hangs."""
        return {"device": "cpu" if self.is_rehearsal else "cuda", "timeout": 180, "seed": 0, **settings}

    @contextmanager
    def entered(self) -> Iterator[None]:
        """What a rank does all its work in."""
        warnings.filterwarnings("ignore", message=".* ranks share|Synchronization debug mode|`broadcast_buffers`")
        with ExitStack() as stack:
            if self.is_rehearsal:
                stack.enter_context(staged_on_cpu() if self.shares_gpus else strict_nccl_on_cpu())
                stack.enter_context(graphs_on_cpu())
            else:
                torch.cuda.set_device(self.device)
            yield

    @contextmanager
    def refusing_waits(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Inside, it is an error for the host to wait for the device; but gloo needs it to."""
        with ExitStack() as stack:
            if self.is_rehearsal:
                stack.enter_context(refusing_host_reads(optimizer))
            elif not self.shares_gpus:
                torch.cuda.set_sync_debug_mode("error")
                stack.callback(torch.cuda.set_sync_debug_mode, "default")
            yield

    def forget_peak(self) -> None:
        """Give back what nothing uses, and start `peak_bytes` anew."""
        gc.collect()
        if not self.is_rehearsal:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def peak_bytes(self) -> int:
        """The most that torch has reserved on this rank's GPU. A rehearsal measures nothing."""
        return 0 if self.is_rehearsal else torch.cuda.max_memory_reserved()

    def synchronize(self) -> None:
        """Wait for this rank's device, and for the other ranks."""
        if not self.is_rehearsal:
            torch.cuda.synchronize()
        dist.all_reduce(torch.zeros(1))


def clusters(rehearse: bool) -> list[Cluster]:
    """Every GPU on NCCL, and if those are few, more ranks that share them."""
    count = 2 if rehearse else torch.cuda.device_count()
    return [Cluster(count, False, rehearse), *[Cluster(_SHARING_RANKS, True, rehearse)] * (count < _SHARING_RANKS)]


def why_no_gpu() -> str | None:
    """What keeps the check from running, if anything."""
    if torch.version.cuda is None and torch.version.hip is None:
        return f"torch {torch.__version__} was built without CUDA."
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no GPU. See nvidia-smi and CUDA_VISIBLE_DEVICES."
    return None if dist.is_nccl_available() else f"torch {torch.__version__} was built without NCCL."


def describe(rehearse: bool) -> str:
    """The hardware and software, for the head of the report."""
    software = f"Python {platform.python_version()}, torch {torch.__version__}"
    if rehearse:
        hardware = "A rehearsal on CPUs, which says nothing about a GPU"
    else:
        hardware = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        software += f", NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
    return f"{hardware}. {software}. Plugins: {', '.join(auto.Strategy().registry.plugins)}."


def lacking_for_inductor() -> list[str]:
    """What Inductor needs on a GPU and this machine has not. Triton builds a Python extension to launch its kernels."""
    found = {
        "triton": find_spec("triton"),
        "a C compiler": any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))),
        "Python.h": Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists(),
    }
    return [name for name, is_there in found.items() if not is_there]


def lacking_for_float8() -> list[str]:
    """GPUs before Ada and Hopper have no float8 products. A CPU emulates them."""
    return ["a GPU with float8"] * (torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9))


def lacking_plugins(settings: dict[str, Any]) -> list[str]:
    """The sections in `settings` that no plugin here provides."""
    sections = auto.Strategy().registry.sections
    return [key for key, value in settings.items() if isinstance(value, dict) and key not in ("mesh", *sections)]
