"""Saying in the plan what the ops that mix positions cost."""

from __future__ import annotations

from collections import defaultdict

from meshpass.plugin import Context, Op, PrePass, Program, Replicate, Role, Shard, Value, largest_shard
from meshpass_context.attention import FUSED
from meshpass_context.axis import AXIS, KEYS
from meshpass_context.positions import activations

_ATTENTION = (FUSED, "context.attend")
_WORTH_TELLING = 0.01


class ReportGathers(PrePass):
    """It reads the layouts that completion has chosen, and changes nothing."""

    name = "context.report"
    symbolic_sizes = True
    when = "step"
    before = ("gradients formed",)

    def apply(self, program: Program, context: Context) -> None:
        if AXIS not in program.position_axes:
            return
        ranks, followed = program.mesh.size(AXIS), activations(program)
        gathers: dict[str, list[tuple[Op, int]]] = defaultdict(list)
        for op in program.find("reshard"):
            is_gather = isinstance(op["value"].layout[AXIS], Shard) and op.result.layout[AXIS] == Replicate()
            if is_gather and op.role is Role.FORWARD and op.result in followed and (user := _cause(op.result)):
                nbytes = largest_shard(op.result.shape, op.result.layout) * op.result.tensor_dtype.itemsize
                gathers[user.kind].append((user, nbytes))
        for found in gathers.values():
            count, nbytes = len({op for op, _ in found}), sum(nbytes for _, nbytes in found)
            context.note(
                f"context: {found[0][0]}{f' and {count - 1} more like it' if count > 1 else ''} cannot run on a rank's "
                f"own positions: each of the {ranks} ranks gathers {_size(nbytes)} a micro-batch and repeats the work"
            )
        forward = [op for op in program.ops if op.role is Role.FORWARD]
        repeated = sum(op.flops for op in forward if AXIS not in op.layout.split_axes)
        if repeated > _WORTH_TELLING * (total := sum(op.flops for op in forward)):
            context.note(f"context: {repeated / total:.0%} of the matrix arithmetic is repeated on all {ranks} ranks")


def _cause(value: Value) -> Op | None:
    """The first op that takes a gathered value, other than attention and the step's outputs."""
    for user in value.users:
        if user.role is Role.FORWARD and user.results and user.kind not in _ATTENTION and KEYS not in user.tags:
            return user
    return None


def _size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"
