"""What a plugin that tunes for a device imports: kernel calls, kernel passes and runtimes."""

from meshpass._torch import (
    OpOverload,
    is_composite,
    onednn_linear,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
    unowned,
    without_subclasses,
)
from meshpass.codegen.calls import Call, Intrinsic, Memory, Var, map_leaves, takes_product
from meshpass.codegen.emit import Code
from meshpass.codegen.executor import Runner, Runtime, Update
from meshpass.codegen.kernel_passes import KernelPass, KernelProgram
from meshpass.distributed.communicator import Communicator, Work, Works
from meshpass.distributed.wrapped import Buffer, WrappedCommunicator
from meshpass.ops import Meta
from meshpass.ops.products import matrix_product

__all__ = [
    "Buffer",
    "Call",
    "Code",
    "Communicator",
    "Intrinsic",
    "KernelPass",
    "KernelProgram",
    "Memory",
    "Meta",
    "OpOverload",
    "Runner",
    "Runtime",
    "Update",
    "Var",
    "Work",
    "Works",
    "WrappedCommunicator",
    "is_composite",
    "map_leaves",
    "matrix_product",
    "onednn_linear",
    "takes_product",
    "tree_flatten",
    "tree_leaves",
    "tree_unflatten",
    "unowned",
    "without_subclasses",
]
