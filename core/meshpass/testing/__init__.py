"""The kit for testing a plugin, which the bundled plugins use too."""

from meshpass.distributed import launch, simulate
from meshpass.hooks import only_plugins
from meshpass.testing.expected_ir import assert_ir
from meshpass.testing.parity import assert_equals_reference
from meshpass.testing.programs import (
    ProgramBuilder,
    compile_program,
    local_shard,
    received_bytes,
    run_program,
    this_rank,
)
from meshpass.testing.rules import check_rules

local_piece = local_shard
"""The earlier name of `local_shard`."""

__all__ = [
    "ProgramBuilder",
    "assert_equals_reference",
    "assert_ir",
    "check_rules",
    "compile_program",
    "launch",
    "local_piece",
    "local_shard",
    "only_plugins",
    "received_bytes",
    "run_program",
    "simulate",
    "this_rank",
]
