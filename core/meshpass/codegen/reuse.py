"""Writing an element-wise result over an operand that nothing else needs.

That saves an allocation, and the memory that it writes to is already in the cache.
"""

from __future__ import annotations

import math

import torch

from meshpass._torch import OpOverload
from meshpass.codegen.calls import Call, Intrinsic, JobOrder, Memory, Var
from meshpass.codegen.last_use import LastUses

aten = torch.ops.aten

IN_PLACE: dict[OpOverload | Intrinsic, OpOverload] = {
    **{getattr(aten, name).Tensor: getattr(aten, f"{name}_").Tensor for name in ("add", "sub", "mul", "div")},
    **{
        getattr(aten, name).default: getattr(aten, f"{name}_").default
        for name in ("neg", "exp", "sqrt", "rsqrt", "tanh", "sigmoid", "relu")
    },
}
"""Each of these is also a method of a tensor, with the schema's arguments."""


def overwrite_dead_operands(calls: list[Call], order: JobOrder) -> list[Call]:
    """The same calls, in place where that is safe. Such a result has the memory of its first operand."""
    uses = LastUses(calls, order)
    taken: dict[Memory, Memory] = {}
    for call in calls:
        if call.function in IN_PLACE and isinstance(result := call.outputs, Var) and not call.kwargs:
            alike = all(var.tensor.dtype is result.tensor.dtype for var in call.read)
            commutes = alike and call.function in (aten.add.Tensor, aten.mul.Tensor)
            for args in (call.args, call.args[::-1])[: 1 + commutes]:
                if _can_hold(args[0], result, call, uses):
                    call.function, call.args = IN_PLACE[call.function], args
                    taken[result.memory] = taken.get(args[0].memory, args[0].memory)
                    break
    for var in (var for call in calls for var in call.made):
        if (memory := taken.get(var.memory)) is not None:
            memory.borrowed |= var.memory.borrowed
            var.memory = memory
    return calls


def _can_hold(operand: object, result: Var, call: Call, uses: LastUses) -> bool:
    if not isinstance(operand, Var) or operand.meta != result.meta or result.memory.mutated or operand.memory.mutated:
        return False
    if not uses.may_take(operand, call) or any(v is not operand and v.memory is operand.memory for v in call.read):
        return False
    # Only ATen's kernels are known to keep no tensor, and a shard would keep the whole of its memory alive.
    first = uses.makers[operand.memory]
    kernels = [first.call, *uses.readers[operand.memory]]
    return math.prod(first.tensor.shape) == math.prod(operand.tensor.shape) and all(
        one and isinstance(one.function, OpOverload) and one.function.namespace == "aten" for one in kernels
    )
