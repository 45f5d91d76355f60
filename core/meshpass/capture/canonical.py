"""Rewriting captured ops into a small set that splits cleanly."""

from __future__ import annotations

import torch

from meshpass.capture.branches import settle_random_branches
from meshpass.capture.experts import route_experts
from meshpass.capture.masks import drop_known_masks
from meshpass.capture.recording import Recording
from meshpass.capture.spans import close_spans, found_in
from meshpass.ir import Builder, Program, Value

aten = torch.ops.aten


def canonicalize(program: Program, recording: Recording, numbers: dict[str, Value]) -> None:
    """Rewrite each op that has a decomposition, drop what is unused, and number the random ops.

    `numbers` is what the importer returned.
    """
    builder = Builder(program)
    for op in program.ops:
        if rewrite := op.record.decompose:
            try:
                made = rewrite(builder.before(op), op)
            except RuntimeError:  # Sizes that depend on data may be equal without being spelled alike.
                if not found_in([value.shape for value in op.operands]):
                    raise
                made = None
            if made is not None:
                for old, new in zip(op.results, [made] if isinstance(made, Value) else made, strict=False):
                    if new is not None:
                        old.replace_uses(new)
                        numbers.update({name: new for name, value in numbers.items() if value is old})
                program.erase(op)
    route_experts(program, recording, numbers)
    close_spans(program, numbers, recording.device)
    settle_random_branches(program, recording)
    drop_known_masks(program)
    program.remove_dead_ops()
    _read_written_states_once(program)
    for name in [name for name, state in program.states.items() if state.kind == "constant" and not state.value.users]:
        del program.states[name]
    for key, op in enumerate(op for op in program.ops if op.is_random):
        op.tags["random.key"] = key


def _read_written_states_once(program: Program) -> None:
    """Backward may need a buffer's old contents after the write, so forward reads a copy."""
    for write in program.find("write_state"):
        state = write["state"]
        readers = [op for op in program.ops if op in state.users and (op is not write or op["value"] is state)]
        if readers:
            copy = Builder(program).before(readers[0]).call(aten.clone.default, state)
            state.replace_uses(copy)
            write.set_args(state=state)
