"""A step in which each data rank computes its own share, at its own size. Sums over samples, and counts, are global.

The program is captured on one share. Its inputs enter a per-rank region over the data axes, and each total leaves it.
"""

from __future__ import annotations

from collections.abc import Sequence

from meshpass.compiler.shares.by_samples import BySamples
from meshpass.compiler.shares.by_totals import ByTotals
from meshpass.compiler.shares.region import Shares
from meshpass.errors import CompileError
from meshpass.ir import Op, Program, Value
from meshpass.layout import SymbolicSize
from meshpass.layout.symbolic import sizes_in
from meshpass.ops import RuleTable


def compute_shares_apart(
    program: Program, rules: RuleTable, samples: Sequence[Value], has_only_samples: bool, averages: bool
) -> Op | None:
    """Rewrite the program of one share. Returns the first op whose result is now only that of a share.

    With `averages` nothing is made global but the results, as under DDP. That is for ranks whose totals do not pair up.
    """
    is_followed = has_only_samples and isinstance(samples[0].shape[0], SymbolicSize)
    kind = Shares if averages else BySamples if is_followed else ByTotals
    rewriter = kind(program, rules, samples, has_only_samples)
    for op in rewriter.ops:
        rewriter.visit(op)
    return rewriter.alone


def require_alike_across_shares(program: Program) -> None:
    """What passes between data ranks must have one shape on all of them."""
    for op in program.find("reshard"):
        crosses = any(op["value"].layout[axis] != op.result.layout[axis] for axis in program.data_axes)
        if crosses and sizes_in(op.result.shape):
            raise CompileError(f"{op} would exchange a tensor that has another shape on each rank.", op)
