"""Which device a rank takes, and what carries tensors between the ranks' devices."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist

from meshpass.errors import MeshpassWarning, StrategyError


def choose_device(asked: str | None) -> torch.device:
    """The device that the strategy asks for, or else a GPU if the process group can use one. It is made current."""
    # A group that was started without a back end's name calls its own "undefined", so the configuration is read.
    on_gpus = torch.cuda.is_available() and (not dist.is_initialized() or "nccl" in dist.get_backend_config())
    device = torch.device(asked or ("cuda" if on_gpus else "cpu"))
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StrategyError(f"device is {asked!r}, but torch sees no GPU.\n  Use 'cpu', or leave it out.")
    device = torch.device("cuda", _own_gpu() if device.index is None else device.index)
    if device.index >= torch.cuda.device_count():
        raise StrategyError(
            f"This rank needs {device}, but the host has {torch.cuda.device_count()} GPUs.\n"
            "  Use 'cuda', which gives each rank its own."
        )
    torch.cuda.set_device(device)
    return device


def current(device: torch.device) -> AbstractContextManager[object]:
    """Inside, `device` is the current one, as NCCL needs. Each thread has its own, and the user may change it."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _own_gpu() -> int:
    if (bound := getattr(dist.group.WORLD, "bound_device_id", None)) is not None:
        return int(bound.index)
    # A scheduler may show each rank only its own GPU, whatever its number on the host.
    local_rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID"))
    return torch.cuda.current_device() if local_rank is None else int(local_rank) % torch.cuda.device_count()


def gpu_identity(device: torch.device) -> str | None:
    """Equal for ranks on the same GPU, however each numbers it. None for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def choose_backend(gpus: Sequence[str | None]) -> str:
    """NCCL if each rank has a GPU to itself, as NCCL demands; otherwise gloo."""
    if None in gpus:
        return "gloo"
    distinct = len(set(gpus))
    if distinct == len(gpus) and dist.is_nccl_available():
        return "nccl"
    if len(gpus) > 1:
        cause = f"{len(gpus)} ranks share {distinct} GPUs" if distinct < len(gpus) else "This torch lacks NCCL"
        warnings.warn(
            f"{cause}, so their tensors travel through host memory over gloo, which is slow.\n"
            "  For speed, start one rank for each GPU, on a torch that has NCCL.",
            MeshpassWarning,
            stacklevel=2,
        )
    return "gloo"
