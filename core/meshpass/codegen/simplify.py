"""Removing the calls that a step does not need. None of this changes a result."""

from __future__ import annotations

import math
from collections.abc import Hashable

import torch

from meshpass.codegen.algebra import join_convolution_gradients, scale_before_broadcasting
from meshpass.codegen.calls import RESHAPES, Call, Intrinsic, JobOrder, Memory, Var, map_leaves
from meshpass.codegen.into_buckets import write_into_buckets
from meshpass.codegen.kernel_passes import run_kernel_passes
from meshpass.codegen.last_use import LastUses
from meshpass.codegen.lower_kernels import written_by
from meshpass.hooks import Context
from meshpass.ir.signature import freeze
from meshpass.ops import Meta

aten = torch.ops.aten

_SAME_ELEMENTS = (*RESHAPES, aten.unsqueeze.default, aten.squeeze.dim)
_ARITHMETIC = {
    overload: packet.Tensor
    for packet in (aten.add, aten.sub, aten.mul, aten.div, aten.add_, aten.sub_, aten.mul_, aten.div_)
    for overload in (packet.Tensor, packet.Scalar)
}
_LARGEST_CONSTANT = 2**14
"""In elements. A folded result is held for as long as its plan, so a large one is made anew in each step."""


def simplify(calls: list[Call], order: JobOrder, device: torch.device, context: Context | None) -> list[Call]:
    """The calls that remain, set-up first."""
    calls = join_convolution_gradients(scale_before_broadcasting(calls))
    if device.type == "cpu":
        calls = [made for call in calls for made in _with_tensor_scalar(call)]
    calls = run_kernel_passes(_without_dead(_without_repeats(calls)), device, context, "simplified")
    calls = write_into_buckets(_without_needless_copies(calls, order), device)
    return _without_dead(sorted(calls, key=lambda call: call.op is not None))


def _with_tensor_scalar(call: Call) -> list[Call]:
    """A Python number is wrapped and converted on each call, which costs more than a small kernel."""
    if call.function is aten.pow.Tensor_Scalar and call.args[1] == 2 and call.args[0].meta == call.made[0].meta:
        call.function, call.args = aten.mul.Tensor, [call.args[0]] * 2
    if call.function not in _ARITHMETIC or len(call.args) != 2 or type(call.args[1]) not in (int, float):
        return [call]
    dtype = call.made[0].tensor.dtype
    if dtype not in (torch.float32, torch.float64) or call.args[0].tensor.dtype != dtype:
        return [call]
    number = Var(Meta.dense((), dtype), Memory(borrowed=True), "number")
    made = Call(Intrinsic.FULL, [(), call.args[1], dtype], {}, number, None)
    call.function, call.args[1] = _ARITHMETIC[call.function], number
    return [made, call]


def _without_repeats(calls: list[Call]) -> list[Call]:
    """Collapse chains of views, leave constants and views of lasting tensors to the set-up, and share equal calls."""
    same: dict[Var, Var] = {}
    seen: dict[Hashable, Call] = {}
    merged: dict[Memory, Memory] = {}
    constants: set[Var] = set()
    kept = []
    for call in calls:
        call.substitute(lambda var: same.get(var, var))
        for var in call.made:
            var.memory = merged.get(var.memory, var.memory)
        is_kernel = not isinstance(call.function, Intrinsic)
        if call.effect or any(var.memory.mutated for var in (*call.read, *call.made)):
            kept.append(call)
            continue
        if (is_kernel and call.function.is_view) or call.function in RESHAPES:  # type: ignore[union-attr]
            if (original := _shortened(call)) is not None:
                same[call.made[0]] = original
                continue
            if all(var.is_set_up for var in call.read) and not call.takes_sizes:
                call.op = None
        elif _is_first_power(call):
            source, power = call.args[0], call.made[0]
            same[power], merged[power.memory] = source, source.memory
            source.memory.borrowed |= power.memory.borrowed
            continue
        if _is_constant(call, constants):
            call.op = None
            constants.update(call.made)
        first = call
        if is_kernel or call.op is None:
            args = map_leaves([*call.args, *call.kwargs.values()], torch.Tensor, id)
            place = call.op and (call.op.job, call.op.phase)
            first = seen.setdefault((call.function, freeze(args), tuple(call.kwargs), place), call)
        if first is call:
            kept.append(call)
        for old, new in zip(call.made, first.made, strict=True):
            same[old], merged[old.memory] = new, new.memory
            new.memory.borrowed |= old.memory.borrowed
    return kept


def _is_first_power(call: Call) -> bool:
    """The derivative of a square has one."""
    return call.function is aten.pow.Tensor_Scalar and call.args[1] == 1 and call.args[0].meta == call.made[0].meta


def _is_constant(call: Call, constants: set[Var]) -> bool:
    """Whether the call gives the same small result in every step. A state or an outside tensor may change."""
    pure = call.function == Intrinsic.FULL or (
        not isinstance(call.function, Intrinsic) and call.function.namespace == "aten"
    )
    if not pure or not constants.issuperset(call.read) or call.takes_sizes:
        return False
    return call.op is None or all(math.prod(var.tensor.shape) <= _LARGEST_CONSTANT for var in call.made)


def _shortened(view: Call) -> Var | None:
    """Skip the views before `view` that it undoes, and return the variable that it equals, if any."""
    if not isinstance(view.outputs, Var) or not isinstance(view.args[0], Var) or view.function is aten.view.dtype:
        return None
    source: Var = view.args[0]
    before = source.call
    if before is not None and before.op is not None and view.op is not None and before.op.job != view.op.job:
        before = None
    if view.function in RESHAPES and before is not None and before.function in _SAME_ELEMENTS:
        source = view.args[0] = before.args[0]
    if view.function is aten.t.default and before is not None and before.function is aten.t.default:
        undone: Var = before.args[0]
        return undone
    unchanged = view.function in (aten.detach.default, aten.alias.default, aten.expand.default, *RESHAPES)
    return source if unchanged and source.tensor.shape == view.outputs.tensor.shape else None


def _without_dead(calls: list[Call]) -> list[Call]:
    live: set[Var | Memory] = set()
    kept = []
    for call in reversed(calls):
        if call.effect or not live.isdisjoint(call.made) or any(var.memory in live for var in written_by(call)):
            live.update(item for var in call.read for item in (var, var.memory))
            kept.append(call)
    return kept[::-1]


def _without_needless_copies(calls: list[Call], order: JobOrder) -> list[Call]:
    """A tensor that nothing reads afterwards can be overwritten, or kept as a sum, without a copy."""
    uses = LastUses(calls, order)

    def is_last_use(var: Var, call: Call) -> bool:
        return var.tensor.is_contiguous and uses.may_take(var, call)

    same: dict[Var, Var] = {}
    kept = []
    for call in calls:
        if call.function == Intrinsic.ACCUMULATE:
            call.args[3] = is_last_use(call.args[1], call)
        if call.function == Intrinsic.COPY and is_last_use(call.args[0], call):
            same[call.made[0]] = call.args[0]
        else:
            call.substitute(lambda var: same.get(var, var))
            kept.append(call)
    return kept
