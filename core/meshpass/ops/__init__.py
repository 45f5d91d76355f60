"""The record of each op, in one file for each family, and the kernels that torch runs for one."""

from meshpass.ir.record import BUILTIN_RECORDS
from meshpass.ops import contractions, core, elementwise, indexing, normalization, numbers, reductions, routed, shapes
from meshpass.ops.rule import Choice, PassPartial, Rule, RuleFunction, Split
from meshpass.ops.saved import differentiable_results, saved_for_backward
from meshpass.ops.strides import dense_in_order, has_strides, laid_out_as, strided_copy, with_strides, zeros_like
from meshpass.ops.table import RuleTable
from meshpass.ops.trace import BackwardTrace, Meta, Slot, Step, Trace, UntraceableError, slots_in, trace

ENTRIES = [
    entry
    for family in (core, contractions, elementwise, indexing, normalization, numbers, reductions, routed, shapes)
    for entry in family.RECORDS
]
BUILTIN_RECORDS.records.update(ENTRIES)

__all__ = [
    "BUILTIN_RECORDS",
    "ENTRIES",
    "BackwardTrace",
    "Choice",
    "Meta",
    "PassPartial",
    "Rule",
    "RuleFunction",
    "RuleTable",
    "Slot",
    "Split",
    "Step",
    "Trace",
    "UntraceableError",
    "dense_in_order",
    "differentiable_results",
    "has_strides",
    "laid_out_as",
    "saved_for_backward",
    "slots_in",
    "strided_copy",
    "trace",
    "with_strides",
    "zeros_like",
]
