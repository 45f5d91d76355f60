"""This host's rates, measured once in processes of their own and kept in the user's cache."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from meshpass.errors import MeshpassError, StrategyError

_PATIENCE_SECONDS = 300
_METHOD = 3
"""Grows when the way of measuring changes, so that older figures are not used."""


@cache
def measured_host(device: str) -> dict[str, Any]:
    """The fields of a `Cluster` of this host's GPUs, or of its cores if it has none or `device` is `cpu`."""
    has_gpus = torch.cuda.is_available()
    if device == "cuda" and not has_gpus:
        raise StrategyError(
            "The step is for GPUs, and this host has none to measure.\n"
            "  Name a cluster: the preset h100 or a100, or a file."
        )
    device = "cuda" if has_gpus and device != "cpu" else "cpu"
    file = _cache_file(device)
    with suppress(OSError, ValueError):
        return dict(json.loads(file.read_text()))
    # The probe starts ranks of its own, whatever job this process is a rank of.
    command = [sys.executable, "-P", "-m", "meshpass.cost.probe", device]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_PATIENCE_SECONDS)
    except subprocess.SubprocessError as error:
        cause = error.stderr[-2000:] if isinstance(error, subprocess.CalledProcessError) else error
        raise MeshpassError(f"This host could not be measured:\n{cause}\n  Describe it in a cluster file.") from None
    text = done.stdout.splitlines()[-1]
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        (draft := file.with_suffix(f".{os.getpid()}")).write_text(text)
        draft.replace(file)
    return dict(json.loads(text))


def _cache_file(device: str) -> Path:
    parts = (torch.cuda.get_device_name(), torch.cuda.device_count()) if device == "cuda" else os.cpu_count()
    machine = (_METHOD, platform.node(), platform.machine(), parts, torch.__version__)
    key = hashlib.sha256(repr((*machine, os.environ.get("OMP_NUM_THREADS", "1"))).encode()).hexdigest()[:16]
    return cache_folder() / f"host-{key}.json"


def cache_folder() -> Path:
    """Where Meshpass keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshpass"
