"""Computing shared experts while the rows travel, in forward and in backward."""

from __future__ import annotations

from meshpass.plugin import Context, Op, Phase, PrePass, Program, Role
from meshpass_expert.dispatch import Dispatch
from meshpass_expert.layers import AXIS


def hide_dispatch(program: Program, dispatch: Dispatch) -> bool:
    """Move the products that join the experts' results, but need nothing of theirs, behind the dispatch's start."""
    if not dispatch.sent or (start := dispatch.sent[0].producer) is None or start.next is None:
        return False
    later, joining = program.downstream(dispatch.sent[:1]), []
    reached = set(dispatch.returned)
    for op in program.ops_after(start):
        if not reached.isdisjoint(op.operands):
            if op.record.flops or op.stage != start.stage:
                break
            reached.update(op.results)
            joining += [value for value in op.operands if value not in later]
    needed = set(program.upstream(dispatch.sent[:1]))
    beside = {op: None for op in program.upstream(joining) if op not in needed and op.phase is Phase.MICRO}
    written, before = (
        {op["state"] for op in program.find("write_state")},
        set(program.ops) - set(program.ops_after(start)),
    )

    def is_pinned(op: Op) -> bool:
        is_awaited = any(user in before and user not in beside for value in op.results for user in value.users)
        return is_awaited or op.stage != start.stage or op.record.has_effect or not written.isdisjoint(op.operands)

    while pinned := [op for op in beside if op in before and is_pinned(op)]:
        for op in pinned:
            del beside[op]
    if not any(op.record.flops for op in beside) or any(map(is_pinned, beside)):
        return False
    for op in reversed(beside):
        program.insert(op, start.next)
    return True


class ReturnGradientsEarly(PrePass):
    """Backward mirrors forward, and would start each exchange only after what could have hidden it."""

    name = "expert.backward"
    symbolic_sizes = True
    when = "step"
    before = ("gradients formed",)

    def apply(self, program: Program, context: Context) -> None:
        for op in program.find("exchange"):
            source = op["value"].producer
            if op.role is Role.BACKWARD and op["axes"] == (AXIS,) and source is not None:
                program.insert(op, source.next)
