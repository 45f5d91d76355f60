"""Finding the gathers whose results can arrive straight in the states that they are written to."""

from __future__ import annotations

from meshpass.ir import Op, Phase, Program, Value

_MAY_SHARE_MEMORY = frozenset(
    {"accumulate", "slice", "take", "assemble", "to_partial", "broadcast", "function", "island"}
)


def gathered_into_states(program: Program) -> dict[Value, Op]:
    """Each such result with its `write_state`. Nothing may read the state, or a view of it, while it arrives."""
    position = {op: index for index, op in enumerate(program.ops)}
    found = {}
    for gather in program.find("all_gather"):
        for result in gather.results if gather.phase is Phase.AFTER else ():
            write = _only_user(result)
            if write is not None and write.kind == "write_state" and write.job == gather.job:
                readers = _readers(write["state"]) - {write}
                if all(position[reader] < position[gather] for reader in readers):
                    found[result] = write
    return found


def _only_user(value: Value) -> Op | None:
    user = next(iter(value.users)) if len(value.users) == 1 else None
    return _only_user(user.result) if user is not None and user.kind == "alias" else user


def _readers(value: Value) -> set[Op]:
    readers = set(value.users)
    for op in value.users:
        if op.kind in _MAY_SHARE_MEMORY or op.record.is_view:
            readers.update(*map(_readers, op.results))
    return readers
