"""What a tool that looks inside a plan, an Engine or a checkpoint imports. The built-in tools use nothing else."""

from meshpass._torch import (
    OpOverload,
    TorchDispatchMode,
    around_function_forwards,
    called_module,
    is_profiling,
    schema,
    tree_leaves,
)
from meshpass.capture import Batch, CapturedModule
from meshpass.capture.placeholders import Placeholder
from meshpass.codegen.calls import Call, Var
from meshpass.codegen.emit import Code
from meshpass.codegen.executor import mixed_seed
from meshpass.compiler import Compiled
from meshpass.compiler.exact_random import exact_draw
from meshpass.compiler.experiment import Experiment
from meshpass.compiler.history import Snapshot
from meshpass.compiler.partition import RankClass
from meshpass.cost import RankEstimate
from meshpass.cost.kinds import KINDS, Kinds, local_bytes
from meshpass.cost.timeline import Span
from meshpass.cost.transfers import members, moved_bytes, transfer_seconds
from meshpass.cost.units import duration, printable, rank_ranges, size
from meshpass.distributed import Communicator, SimulatedCommunicator
from meshpass.distributed.collectives import Pending
from meshpass.distributed.communicator import Transfer
from meshpass.distributed.consistency import all_or_none, all_or_none_slowly, check_same_call
from meshpass.engine.engine import EngineParts
from meshpass.engine.planning import find_resolver
from meshpass.engine.resolution import share_mesh
from meshpass.engine.running import RunningPlan
from meshpass.hooks.registry import available_plugins, sound_registry
from meshpass.hooks.strategy import is_reserved
from meshpass.ir.signature import name_arguments, run_on
from meshpass.layout import box_index
from meshpass.state.checkpoint.folder import kept_in, write_weights
from meshpass.state.checkpoint.manifest import Manifest
from meshpass.state.checkpoint.reader import Reader
from meshpass.state.checkpoint.values import named_dtype
from meshpass.state.optimizer_parts import copy_optimizer
from meshpass.state.snapshot import restored_afterwards
from meshpass.state.sources import whole_box

__all__ = [
    "KINDS",
    "Batch",
    "Call",
    "CapturedModule",
    "Code",
    "Communicator",
    "Compiled",
    "EngineParts",
    "Experiment",
    "Kinds",
    "Manifest",
    "OpOverload",
    "Pending",
    "Placeholder",
    "RankClass",
    "RankEstimate",
    "Reader",
    "RunningPlan",
    "SimulatedCommunicator",
    "Snapshot",
    "Span",
    "TorchDispatchMode",
    "Transfer",
    "Var",
    "all_or_none",
    "all_or_none_slowly",
    "around_function_forwards",
    "available_plugins",
    "box_index",
    "called_module",
    "check_same_call",
    "copy_optimizer",
    "duration",
    "exact_draw",
    "find_resolver",
    "is_profiling",
    "is_reserved",
    "kept_in",
    "local_bytes",
    "members",
    "mixed_seed",
    "moved_bytes",
    "name_arguments",
    "named_dtype",
    "printable",
    "rank_ranges",
    "restored_afterwards",
    "run_on",
    "schema",
    "share_mesh",
    "size",
    "sound_registry",
    "transfer_seconds",
    "tree_leaves",
    "whole_box",
    "write_weights",
]
