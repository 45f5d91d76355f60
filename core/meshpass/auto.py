"""What a trainer imports: `from meshpass import auto`."""

from typing import Any

from meshpass.capture import fetch, per_sample, recompute, reshard, shard_op, shard_tensor
from meshpass.distributed import launch
from meshpass.engine import Engine, Plan
from meshpass.engine.callbacks import Callback, EarlyStopping, FitState, SaveBest
from meshpass.engine.loggers import CSVLogger, TensorBoard, WandB
from meshpass.engine.loop import engine_of, parallelize
from meshpass.errors import (
    BatchError,
    CaptureError,
    CheckpointError,
    CompileError,
    LayoutError,
    MeshpassError,
    MeshpassWarning,
    PluginError,
    RankError,
    StrategyError,
)
from meshpass.hooks import Strategy
from meshpass.hooks.registry import tool as _tool
from meshpass.layout import Partial, ProcessMesh, Replicate, Shard

__all__ = [
    "BatchError",
    "CSVLogger",
    "Callback",
    "CaptureError",
    "CheckpointError",
    "CompileError",
    "EarlyStopping",
    "Engine",
    "FitState",
    "LayoutError",
    "MeshpassError",
    "MeshpassWarning",
    "Partial",
    "Plan",
    "PluginError",
    "ProcessMesh",
    "RankError",
    "Replicate",
    "Report",  # noqa: F822
    "SaveBest",
    "Shard",
    "Strategy",
    "StrategyError",
    "TensorBoard",
    "WandB",
    "engine_of",
    "fetch",
    "launch",
    "parallelize",
    "per_sample",
    "recompute",
    "reshard",
    "shard_op",
    "shard_tensor",
    "verify",  # noqa: F822
]


def __getattr__(name: str) -> Any:
    """`verify` and `Report` come through the hook `meshpass_tools`."""
    if name in ("verify", "Report"):
        return _tool(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
