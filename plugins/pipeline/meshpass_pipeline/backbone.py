"""Telling the ops that a cut divides from those that just follow their users."""

from __future__ import annotations

from collections.abc import Iterable

from meshpass.plugin import Op, Phase, ProcessMesh, Program, State, Value
from meshpass_pipeline.cost import is_cheap
from meshpass_pipeline.pipeline import Pipeline


def asked_mesh(op: Op) -> ProcessMesh | None:
    """Where the user, or an earlier pass, has put `op`."""
    return op.dist.mesh if op.dist else op.mesh


class Backbone:
    """The forward ops, by how they get their stage.

    Attributes:
        ops: those that a cut divides, in order.
        floating: cheap ops on the batch alone or on weights alone, such as masks, rotary tables and casts.
            Each stage that needs one makes its own.
        writes: the writes to buffers that happen in each micro-batch.
        closing: the sums over micro-batches and what follows them, which the last stage does.
    """

    def __init__(self, program: Program, pipeline: Pipeline) -> None:
        self.ops: list[Op] = []
        self.floating: list[Op] = []
        self.closing: list[Op] = []
        self.writes = [op for op in program.find("write_state") if op.phase is Phase.MICRO]
        self._behind: dict[Value, tuple[State, ...]] = {
            state.value: (state,) if state.source else () for state in program.states.values()
        }
        written = {op["state"] for op in self.writes}
        from_batch = {entry.value for entry in program.inputs}
        from_weights = {state.value for state in program.states.values() if is_weight(state)}
        free = (from_batch | self._behind.keys()) - written
        for op in program.ops:
            if op in self.writes:
                continue
            reads_batch, reads_weights = (not side.isdisjoint(op.operands) for side in (from_batch, from_weights))
            if op.kind == "accumulate" or op.phase is Phase.AFTER or not op.results:
                self.closing.append(op)
            elif (
                free.issuperset(op.operands)
                and not (reads_batch and reads_weights)
                and is_cheap(op)
                and not op.is_random
                and (pipeline.ranks == 1 or pipeline.position(asked_mesh(op)) is None)
            ):
                self.floating.append(op)
                free.update(op.results)
                from_batch.update(op.results if reads_batch else ())
                from_weights.update(op.results if reads_weights else ())
                self._behind |= dict.fromkeys(op.results, () if is_summary(op) else tuple(self.states_of(op)))
            else:
                self.ops.append(op)

    def states_of(self, op: Op) -> list[State]:
        """The model's tensors that `op` reads, directly or through floating ops."""
        return list(dict.fromkeys(state for value in op.operands for state in self._behind.get(value, ())))

    def weights_of(self, op: Op) -> list[State]:
        """The parameters among those."""
        return [state for state in self.states_of(op) if is_weight(state)]

    def positions_of(self, ops: Iterable[Op | None]) -> list[int]:
        """Where in `self.ops` those of `ops` stand that are in it."""
        wanted = set(ops)
        return [index for index, op in enumerate(self.ops) if op in wanted]


def is_weight(state: State) -> bool:
    """Whether `state` is a parameter, or another pass's copy of one."""
    return state.source is not None and state.kind != "buffer"


def is_summary(op: Op) -> bool:
    """Whether `op` boils tensors down to one number, as a penalty on the weights does."""
    return all(value.numel == 1 for value in op.results) and any(value.numel not in (0, 1) for value in op.operands)
