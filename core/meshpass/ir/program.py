"""A training step as inputs, lasting state and a list of ops."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from meshpass.errors import CompileError
from meshpass.ir.kinds import COMMUNICATION
from meshpass.ir.op import Op, Phase, Value
from meshpass.ir.printer import format_program
from meshpass.ir.record import BUILTIN_RECORDS, OpTable
from meshpass.ir.signature import written_arguments
from meshpass.layout import BATCH_AXIS, DistAttr, ProcessMesh, Shape
from meshpass.layout.symbolic import RAGGED, STEADY, Symbols

DEFAULT_DATA_AXES: tuple[str, ...] = (BATCH_AXIS,)


@dataclass(eq=False)
class Input:
    """A tensor of the batch, by position: the whole of it (`BEFORE`) or one micro-batch (`MICRO`).

    With no position, it is the numbers of the samples in the micro-batch.
    """

    value: Value
    position: int | None
    phase: Phase = Phase.MICRO


@dataclass(eq=False)
class State:
    """A tensor that lasts from step to step.

    Attributes:
        source: the model's tensor that it starts as. Several states may share one, each in its own
            dtype and layout; the one that the optimizer updates is then the true weight.
        initial: its first value, if it has no source.
    """

    name: str
    value: Value
    kind: Literal["parameter", "buffer", "constant", "extra"]
    source: str | None = None
    initial: torch.Tensor | None = None
    trainable: bool = False


@dataclass(frozen=True)
class Job:
    """One run of the ops whose `job` is `name`, on one micro-batch or on none."""

    name: str
    micro: int | None = None


@dataclass(frozen=True)
class Exchange:
    """Jobs whose sends and receives start as one batched operation, so none waits behind another."""

    jobs: tuple[Job, ...]


class Program:
    """The whole step, on global shapes.

    Attributes:
        mesh: the strategy's mesh, which covers every rank.
        micro_batches: how many times the `MICRO` phase runs.
        needs_whole_update: the optimizer is not element-wise, so it must not be given shards.
        whole_parameters: if there are any, that holds only for these, and the update of each needs no other.
        records: what is known of each kind of op, the plugins' included.
        data_axes: the mesh axes that the batch is split over, first cut first.
        position_axes: those that a forward pass has split each sample over. Weights are replicated along them too.
        sample_work: from the tensors of a global batch, a number for the work of each sample. If a pass sets it and the
            order of the samples changes nothing, they are dealt so that ranks and micro-batches get equal work.
    """

    def __init__(self, mesh: ProcessMesh) -> None:
        self.mesh = mesh
        self.inputs: list[Input] = []
        self.states: dict[str, State] = {}
        self.micro_batches = 1
        self.needs_whole_update = False
        self.whole_parameters: frozenset[str] = frozenset()
        self.records, self.data_axes = BUILTIN_RECORDS, DEFAULT_DATA_AXES
        self.position_axes: tuple[str, ...] = ()
        self.sample_work: Callable[[Sequence[torch.Tensor]], torch.Tensor] | None = None
        self.values_made = 0
        self._ragged: Symbols | None = None
        # A ring through one sentinel makes insertion and removal O(1).
        self._end = Op("end", {})
        self._end.previous = self._end.next = self._end

    @property
    def ops(self) -> list[Op]:
        """The ops in order, as a list that later edits do not disturb."""
        return list(self._walk())

    @property
    def last_op(self) -> Op | None:
        """The op at the end, if there is any."""
        return None if self._end.previous is self._end else self._end.previous

    def ops_after(self, op: Op | None) -> list[Op]:
        """The ops that follow `op`; all of them for None."""
        return list(self._walk(op))

    def _walk(self, after: Op | None = None) -> Iterator[Op]:
        op = (after or self._end).next
        while op is not None and op is not self._end:
            yield op
            op = op.next

    def find(self, *kinds: str) -> list[Op]:
        """The ops of these kinds, in order."""
        return [op for op in self._walk() if op.kind in kinds]

    @property
    def outputs(self) -> dict[str, Value]:
        """What the step reports, by name: `loss`, `grad_norm`, and whatever is fetched."""
        return {op["name"]: op["value"] for op in self.find("output")}

    def new_value(self, shape: Shape, dtype: torch.dtype | None, dist: DistAttr | None = None) -> Value:
        """A value with a fresh name, which an op or input has yet to define."""
        self.values_made += 1
        return Value(str(self.values_made), tuple(shape), dtype, dist)

    def ragged(self, name: str, usual: int, is_steady: bool = False) -> Any:
        """A size for a per-rank region that each tensor has for itself, and that may be 0. Costs go by `usual`.

        The tensors of one op agree in it. It starts at a `to_local`, an `exchange` or an op without a gradient, such
        as `nonzero`. If all tensors of a micro-batch agree in it, it `is_steady`, and a code back end can take them.
        """
        symbols = self._ragged = self._ragged or Symbols()
        size = symbols.new(f"{STEADY if is_steady else RAGGED}{name}_{usual}", usual)
        symbols.choose_probes()
        return size

    def add_state(
        self,
        name: str,
        dist: DistAttr | None = None,
        *,
        initial: torch.Tensor | None = None,
        copy_of: State | None = None,
        dtype: torch.dtype | None = None,
    ) -> State:
        """Add lasting state that starts as `initial`, or as a copy of another state in `dtype`."""
        if name in self.states:
            raise CompileError(f"The program already has a state named {name!r}.")
        if copy_of is not None:
            value = Value(name, copy_of.value.shape, dtype or copy_of.value.dtype, dist)
            state = State(name, value, "extra", copy_of.source, copy_of.initial)
        elif initial is not None:
            state = State(name, Value(name, tuple(initial.shape), initial.dtype, dist), "extra", None, initial)
        else:
            raise CompileError(f"The state {name!r} needs `initial` or `copy_of`.")
        self.states[name] = state
        return state

    def insert(self, op: Op, before: Op | None = None) -> None:
        """Put `op` before another op, or at the end. An op that is already in the program moves."""
        following = before or self._end
        if following is op:
            return
        if op.is_placed:
            self._unlink(op)
        preceding = following.previous
        if preceding is None:
            raise CompileError(f"Cannot insert before {following}, which has been erased.")
        op.previous, op.next = preceding, following
        preceding.next = following.previous = op
        op.count_as_user(True)

    def erase(self, op: Op) -> None:
        """Remove an op whose results nothing uses."""
        for value in op.defined:
            if value.users:
                raise CompileError(f"Cannot erase {op}: {next(iter(value.users))} still uses {value}.")
        self._unlink(op)
        op.count_as_user(False)

    @staticmethod
    def _unlink(op: Op) -> None:
        if op.previous is None or op.next is None:
            raise CompileError(f"{op} is not in the program.")
        op.previous.next, op.next.previous = op.next, op.previous
        op.previous = op.next = None

    def remove_dead_ops(self) -> None:
        """Erase every op that nothing with an effect depends on."""
        for op in reversed(self.ops):
            if not self._has_effect(op) and not any(value.users for value in op.defined):
                if op.target is not None and (written := written_arguments(op.target)):
                    raise CompileError(
                        f"{op} changes its argument {written[0][1]!r} in place, and nothing uses a result of it.\n"
                        "  Give it a record with has_effect=True, or compute a new value and use write_state.",
                        op,
                    )
                # A torch op with no results is there to raise, as an assertion is.
                if op.target is None or op.results:
                    self.erase(op)

    def _has_effect(self, op: Op) -> bool:
        return op.record.has_effect

    def use_records(self, records: OpTable) -> None:
        """Have the program's ops, present and future, look their records up here."""
        self.records = records
        for op in self.ops:
            op.table = records

    def sort_by_phase(self) -> None:
        """Put the ops in the order of their phases, keeping the order within each."""
        for op in sorted(self._walk(), key=lambda op: op.phase):
            self.insert(op)

    def phase_of(self, value: Value) -> Phase:
        """The first phase in which `value` can be used."""
        if value.producer is not None:
            return Phase.AFTER if value.producer.kind == "accumulate" else value.producer.phase
        return next((entry.phase for entry in self.inputs if entry.value is value), Phase.BEFORE)

    def downstream(self, sources: list[Value]) -> set[Value]:
        """`sources`, and every value computed from one of them."""
        reached = set(sources)
        for op in self._walk():
            if not reached.isdisjoint(op.operands):
                reached.update(op.defined)
        return reached

    def upstream(self, values: list[Value]) -> list[Op]:
        """The ops that `values` are computed by, in order."""
        needed, found = set(values), []
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.defined):
                needed.update(op.operands)
                found.append(op)
        return found[::-1]

    def addresses(self) -> dict[Op, str]:
        """A name for each op that is stable between compilations, such as `blocks.0:add#1`."""
        counts: dict[str, int] = {}
        named = {}
        for op in self._walk():
            address = f"{op.origin.module}:{op.kind.rpartition('.')[2]}"
            count = counts[address] = counts.get(address, -1) + 1
            named[op] = f"{address}#{count}" if count else address
        return named

    def __str__(self) -> str:
        return format_program(self)


class RankProgram(Program):
    """What one class of ranks runs. Values keep global shapes; `rank` gives the local ones.

    Attributes:
        rank_reads: how often code outside the core has read `rank`.
        schedule: the jobs in running order. An `AFTER` op in a micro-batch's job runs in the last
            run of that job only.
        lockstep: the `(mesh, axes)` pairs along which all members of a group run the same ops. A pass
            that regroups or reorders such collectives gets the same answer on each member.
    """

    def __init__(self, mesh: ProcessMesh, rank: int) -> None:
        super().__init__(mesh)
        self._rank, self.rank_reads = rank, 0
        self.schedule: list[Job | Exchange] = []
        self.lockstep: set[tuple[ProcessMesh, tuple[str, ...]]] = set()

    @property
    def rank(self) -> int:
        """A member of the class. A pass may ask it for what all members share, such as local shapes."""
        self.rank_reads += not sys._getframe(1).f_globals.get("__name__", "").startswith("meshpass.")
        return self._rank

    def position(self, axis: str) -> int:
        """Where the class lies along an axis that tells classes apart, as a pipeline's does."""
        return self.mesh.index(self._rank, axis)

    def _has_effect(self, op: Op) -> bool:
        """Other ranks count on communication, even where this one has no use for its result."""
        return op.record.has_effect or op.kind in COMMUNICATION

    @property
    def jobs(self) -> list[Job]:
        """The schedule with its exchanges opened."""
        return [job for entry in self.schedule for job in (entry.jobs if isinstance(entry, Exchange) else [entry])]

    def report_last(self) -> None:
        """Put the outputs of the loss and the norm at the end, so that the update need not wait for their reduction."""
        states, last_job = {state.value for state in self.states.values()}, self.jobs[-1].name
        late: dict[Op, None] = {}
        for op in reversed(self.ops):
            users = [user for value in op.results for user in value.users]
            reports = op["name"] in ("loss", "grad_norm") if op.kind == "output" else bool(users)
            # A state or a gradient may be overwritten meanwhile.
            on_numbers = all(not value.shape and value not in states for value in op.operands)
            movable = op.phase is Phase.AFTER and op.job == last_job and op.kind not in COMMUNICATION and on_numbers
            if movable and reports and all(user in late for user in users):
                late[op] = None
        for op in reversed(late):
            self.insert(op)

    def __str__(self) -> str:
        return format_program(self, self.rank)
