"""The ATen kernels that one op runs, forward and backward, found by tracing it on fake tensors."""

from meshpass.kernels.saved import differentiable_results, saved_for_backward
from meshpass.kernels.strides import dense_in_order, has_strides, laid_out_as, strided_copy, with_strides, zeros_like
from meshpass.kernels.trace import BackwardTrace, Meta, Slot, Step, Trace, UntraceableError, slots_in, trace

__all__ = [
    "BackwardTrace",
    "Meta",
    "Slot",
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
