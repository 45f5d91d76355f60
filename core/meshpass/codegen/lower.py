"""From a rank's ops to calls."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from meshpass._torch import OpOverload
from meshpass.codegen.calls import SIZED_BY, Call, Intrinsic, JobOrder, Memory, Text, Var
from meshpass.codegen.in_place import gathered_into_states
from meshpass.codegen.lower_kernels import KernelLowering, NeedsAutogradError
from meshpass.errors import CompileError
from meshpass.ir import COMMUNICATION, Op, Phase, RankProgram, Value
from meshpass.layout import Cut, DistAttr, Partial, Shard
from meshpass.layout.symbolic import is_ragged_size, sizes_in


def lower(program: RankProgram, order: JobOrder, device: torch.device) -> tuple[list[Call], dict[Var, Phase]]:
    """The calls of a program, and the variable of each input with its phase."""
    eager: set[OpOverload | None] = set()
    while True:
        try:
            lowering = _Lowering(program, order, device, eager)
        except NeedsAutogradError as error:
            eager.add(error.target)
        else:
            return lowering.kernels.calls, lowering.inputs


class _Lowering:
    """Has one method for each of the core's op kinds, which returns the variables of the results."""

    def __init__(
        self, program: RankProgram, order: JobOrder, device: torch.device, eager: set[OpOverload | None]
    ) -> None:
        self.rank, self.order = program.rank, order
        self.kernels = KernelLowering([], program.rank, device, eager)
        self.emit, self.dense = self.kernels.emit, self.kernels.dense
        self.variables: dict[Value, Var] = {}
        self.inputs: dict[Var, Phase] = {}
        self._started: dict[Op, tuple[Var, list[Memory]]] = {}
        self._accumulations: dict[Op, Call] = {}
        self._arrived: dict[Hashable, list[Any]] = {}
        self._buckets: dict[Op, Var] = {}
        self._read: set[Value] = set()
        self._arrives_in_state = gathered_into_states(program)
        self._written_in_place = set(self._arrives_in_state.values())
        for name, state in program.states.items():
            var = self.dense(state.value, Memory(borrowed=True))
            var.hint = name
            self.variables[state.value] = self.emit(None, Intrinsic.STATE, [name], var)
        for entry in program.inputs:
            var = self.variables[entry.value] = self.dense(entry.value, Memory(borrowed=True))
            var.hint, self.inputs[var] = entry.value.name, entry.phase
        for op in program.ops:
            for value in op.operands:  # Waits happen where the check has put them, used or not.
                if value.producer in self._started:
                    self.var(value, op)
            method: Callable[[Op], list[Var]] = self._compute if op.target else getattr(self, f"_{op.kind}")
            self.variables.update(zip(op.results, method(op), strict=False))
            self._read.update(op.operands if op.kind != "wait" else ())

    def var(self, value: Value, user: Op) -> Var:
        """The variable of `value`, after waiting for it or fetching its sum if `user`'s job has not yet."""
        source = value.producer
        if source is None or value in self.variables:
            return self.variables[value]
        key = (source, user.job, user.phase if self.order.repeats(user) else None)
        if key not in self._arrived:
            if source.kind in COMMUNICATION:
                pending, memories = self._started[source]
                results = [self.dense(v, memory) for v, memory in zip(source.results, memories, strict=False)]
                self._arrived[key] = self.emit(user, Intrinsic.WAIT, [pending], results, True) or [None]
            else:
                only_use = all(other.job == user.job for other in value.users)
                total = self.dense(value, Memory(borrowed=not only_use))
                self._arrived[key] = [self.emit(user, Intrinsic.TOTAL, [source["key"], only_use], total)]
        arrived: Var = self._arrived[key][source.results.index(value)]
        return arrived

    def _operands(self, op: Op) -> list[Var]:
        return [self.var(value, op) for value in op.operands]

    def _owned(self, op: Op, value: Value) -> Var:
        """A contiguous tensor that may be overwritten. The copy goes if nothing else needs the original."""
        owned: Var = self.emit(op, Intrinsic.COPY, [self.var(value, op)], self.dense(value, Memory(mutated=True)))
        return owned

    def _group(self, op: Op) -> Var:
        axes = op["axes"] if "axes" in op.args else (op["axis"],)
        group: Var = self.emit(None, Intrinsic.GROUP, [op.layout.mesh, axes], Var(hint="_".join(axes)))
        return group

    def _cut(self, value: Value, whole: DistAttr, sharded: DistAttr, axis: str) -> Cut:
        shard = sharded[axis]
        assert isinstance(shard, Shard)
        return Cut.of(value.shape, whole, self.rank, shard)

    def _start(self, op: Op, function: Intrinsic, args: list[Any], in_place: bool = False) -> list[Var]:
        pending = self.emit(op, function, args, Var(hint=op.kind), True)
        if not in_place:
            for var in self.kernels.calls[-1].read:
                var.memory.borrowed = True
        # A broadcast gives its root the operand itself.
        self._started[op] = pending, [Memory(borrowed=op.kind == "broadcast") for v in op.results if v.dtype]
        if not any(value.users for value in op.results):
            self.emit(op, Intrinsic.WAIT_AFTER_JOB, [pending], [], True)
        return []

    def _compute(self, op: Op) -> list[Var]:
        return self.kernels.forward(op, self._operands(op))

    _function = _island = _compute

    def _backward(self, op: Op) -> list[Var]:
        return self.kernels.backward(op, lambda value: self.var(value, op))

    def _alias(self, op: Op) -> list[Var]:
        return self._operands(op)

    _annotate = _join = _part = _alias

    def _to_local(self, op: Op) -> list[Var]:
        """Where a size is ragged on one side of the edge only, the same tensor gets a variable of the other shape."""
        (given,) = self._operands(op)
        made = self.dense(op.result, given.memory)
        if any(map(is_ragged_size, sizes_in([op["value"].shape, op.result.shape]))):
            return [self.emit(op, Intrinsic.CONTIGUOUS, [given], made)]
        if op["value"].local_shape(self.rank) == made.tensor.shape:
            return [given]
        return [self.emit(op, Intrinsic.RESIZED, [given, made.tensor.shape], made)]

    _from_local = _to_local

    def _wait(self, op: Op) -> list[Var]:
        return []

    def _accumulate(self, op: Op) -> list[Var]:
        if self.order.single:
            return self._operands(op)
        self.emit(op, Intrinsic.ACCUMULATE, [op["key"], *self._operands(op), None, False], [], True)
        self._accumulations[op] = self.kernels.calls[-1]
        return []

    def _output(self, op: Op) -> list[Var]:
        # An output inside the loop is reported for each micro-batch.
        name = Text(f"({op['name']!r}, micro)") if self.order.repeats(op) else op["name"]
        self.emit(op, Intrinsic.OUTPUT, [name, *self._operands(op)], [], True)
        return []

    def _give(self, op: Op) -> list[Var]:
        given = self._owned(op, op["value"])  # The caller may write to it.
        self.emit(op, Intrinsic.GIVE, [op["name"], given], [], True)
        return [self.emit(op, Intrinsic.FULL, [(), 0, op.result.dtype], self.dense(op.result))]

    def _cotangent(self, op: Op) -> list[Var]:
        args = [op["name"], op.result.local_shape(self.rank), op.result.dtype]
        return [self.emit(op, Intrinsic.COTANGENT, args, self.dense(op.result, Memory(borrowed=True)), True)]

    def _write_state(self, op: Op) -> list[Var]:
        self.emit(
            op, Intrinsic.STORE if op in self._written_in_place else Intrinsic.COPY_INTO, self._operands(op), [], True
        )
        return []

    def _square_sum(self, op: Op) -> list[Var]:
        # Tensors that fill a bucket are summed as one. That does not count as reading them, so an earlier
        # reader, such as the update, would think itself the last and might overwrite them.
        counts = Counter(op.operands)
        sources = dict.fromkeys(value.producer for value in op.operands)
        filled = {
            source: self._buckets[source]
            for source in sources
            if source in self._buckets and all(counts[v] == 1 and v not in self._read for v in source.results)
        }
        rest = [self.var(value, op) for value in op.operands if value.producer not in filled]
        # In the order in which they arrived, so that neighbours in a collective's buffer are summed as one too.
        arrivals = dict.fromkeys(var.call for var in rest if var.call)
        place = {var: i for i, var in enumerate(var for call in arrivals for var in call.made)}
        tensors = [*filled.values(), *sorted(rest, key=lambda var: place.get(var, -1))]
        return [self.emit(op, Intrinsic.SQUARE_SUM, [tensors, op.result.dtype], self.dense(op.result))]

    def _update(self, op: Op) -> list[Var]:
        if any(parameter.producer is not None for parameter in op["parameters"]):
            raise CompileError("The update is given a computed value.\n  It changes states in place; pass those.")
        gradients = [self._owned(op, value) for value in op["gradients"]]
        scale, skip = (op[name] and self.var(op[name], op) for name in ("scale", "skip"))
        if not op.tags.get("update.early"):
            self.emit(op, Intrinsic.UPDATE, [op["names"], gradients, scale, skip], [], True)
        elif scale is None and skip is None:
            self.emit(op, Intrinsic.UPDATE_EARLY, [op["names"], gradients], [], True)
        else:
            raise CompileError("An early update has a scale or a skip.\n  Leave such parameters to the last one.")
        return [
            self.emit(None, Intrinsic.UPDATED, [p.name], self.dense(p, Memory(borrowed=True))) for p in op["parameters"]
        ]

    def _slice(self, op: Op) -> list[Var]:
        (whole,) = self._operands(op)
        cut = self._cut(op.result, op["value"].layout, op.result.layout, op["axis"])
        return [self.emit(op, Intrinsic.SLICE, [self._group(op), whole, cut], self.dense(op.result, whole.memory))]

    def _to_partial(self, op: Op) -> list[Var]:
        (given,), axis, src = self._operands(op), op["axis"], op["value"].layout
        old = src[axis]
        cut = self._cut(op.result, op.result.layout, src, axis) if isinstance(old, Shard) else None
        args = [self._group(op), given, cut, old.op if isinstance(old, Partial) else None, _reduction(op.result, axis)]
        return [self.emit(op, Intrinsic.TO_PARTIAL, args, self.dense(op.result, given.memory))]

    def _take(self, op: Op) -> list[Var]:
        (whole,) = self._operands(op)
        index = self._prepared(op, Intrinsic.INDEX, [op["box"]], "box")
        return [self.emit(op, Intrinsic.TAKE, [whole, index], self.dense(op.result, whole.memory))]

    def _assemble(self, op: Op) -> list[Var]:
        shards, result = self._operands(op), self.dense(op.result)
        if len(shards) == 1:
            return shards
        indices = [self._prepared(op, Intrinsic.INDEX, [box], "box") for box in op["boxes"]]
        return [self.emit(op, Intrinsic.ASSEMBLE, [result.tensor.shape, op.result.dtype, shards, indices], result)]

    def _all_reduce(self, op: Op) -> list[Var]:
        group, reduction = self._group(op), _reduction(op.operands[0], op["axes"][0])
        if op.phase is not Phase.AFTER or sizes_in([value.shape for value in op.operands]):
            return self._start(
                op,
                Intrinsic.ALL_REDUCE,
                [group, [self._owned(op, v) for v in op.operands], reduction, *[None, True] * is_summed_wide(op)],
                True,
            )
        # What is reduced once a step is summed or written straight into a buffer that is kept.
        flat, slots = (
            Var(hint="bucket"),
            [self.dense(value, Memory(borrowed=True, mutated=True)) for value in op.operands],
        )
        sums = [self._accumulations.get(v.producer) if len(v.users) == 1 else None for v in op.operands]  # type: ignore[arg-type]
        self._buckets[op] = flat
        key = (len(self._buckets), *(call and call.args[0] for call in sums))
        shapes = tuple(slot.tensor.shape for slot in slots)
        self.emit(None, Intrinsic.BUCKET, [key, shapes, op.operands[0].dtype], [flat, *slots])
        for value, slot, call in zip(op.operands, slots, sums, strict=True):
            if call is not None:
                call.args[2] = slot
            self.emit(op, Intrinsic.STORE if call else Intrinsic.COPY_INTO, [slot, self.var(value, op)], [], True)
        return self._start(
            op, Intrinsic.ALL_REDUCE, [group, slots, reduction, flat, *[True] * is_summed_wide(op)], True
        )

    def _all_gather(self, op: Op) -> list[Var]:
        cuts = tuple(
            self._cut(a, b.layout, a.layout, op["axes"][0]) for a, b in zip(op.operands, op.results, strict=True)
        )
        writes = [self._arrives_in_state.get(value) for value in op.results]
        into = [write and self.variables[write["state"]] for write in writes] if any(writes) else None
        return self._start(op, Intrinsic.ALL_GATHER, [self._coalesced(op, cuts), self._operands(op), into])

    def _coalesced(self, op: Op, cuts: tuple[Cut, ...]) -> Var:
        return self._prepared(op, Intrinsic.COALESCED, [self._group(op), cuts, op.operands[0].dtype], "coalesced")

    def _prepared(self, op: Op, function: Intrinsic, args: list[Any], hint: str) -> Var:
        """A helper of `op`, which the set-up makes unless it depends on the batch's sizes."""
        made: Var = self.emit(op if sizes_in(args) else None, function, args, Var(hint=hint))
        if (call := self.kernels.calls[-1]).measures:
            call.kwargs[SIZED_BY] = self._operands(op)
        return made

    def _reduce_scatter(self, op: Op) -> list[Var]:
        (axis,) = op["axes"]
        cuts = tuple(self._cut(a, a.layout, b.layout, axis) for a, b in zip(op.operands, op.results, strict=True))
        args = [self._coalesced(op, cuts), self._operands(op), _reduction(op.operands[0], axis)]
        return self._start(op, Intrinsic.REDUCE_SCATTER, [*args, *[True] * is_summed_wide(op)])

    def _all_to_all(self, op: Op) -> list[Var]:
        (axis,), (value,), dst = op["axes"], op.operands, op.result.layout
        cuts = self._cut(value, value.layout, dst, axis), self._cut(value, dst, value.layout, axis)
        return self._start(op, Intrinsic.ALL_TO_ALL, [self._group(op), *self._operands(op), *cuts])

    def _shift(self, op: Op) -> list[Var]:
        return self._start(op, Intrinsic.SHIFT, [self._group(op), *self._operands(op), op["offset"]])

    def _exchange(self, op: Op) -> list[Var]:
        sent, rows = op["value"].shape[0], op.result.shape[0]
        is_alike = not (is_ragged_size(sent) or is_ragged_size(rows))
        args = [self._group(op), *self._operands(op), None if is_ragged_size(rows) else rows, op["returns"], is_alike]
        return self._start(op, Intrinsic.EXCHANGE, args)

    def _broadcast(self, op: Op) -> list[Var]:
        group, shape = self._group(op), op.result.local_shape(self.rank)
        root = self.emit(None, Intrinsic.ROOT, [group, op["source"]], Var(hint="root"))
        return self._start(op, Intrinsic.BROADCAST, [group, self._operands(op), shape, op.result.dtype, root])

    def _send(self, op: Op) -> list[Var]:
        peer = self.emit(None, Intrinsic.PEER, [op.layout.mesh, op["to"]], Var(hint="peer"))
        return self._start(op, Intrinsic.SEND, [*self._operands(op), peer])

    def _recv(self, op: Op) -> list[Var]:
        peer = self.emit(None, Intrinsic.PEER, [op.layout.mesh, op["source"]], Var(hint="peer"))
        return self._start(op, Intrinsic.RECV, [op.result.local_shape(self.rank), op.result.dtype, peer])


def is_summed_wide(op: Op) -> bool:
    """A ring rounds at each member, so past a few of them half-precision terms are summed in float32.

    Activations get more room than gradients, since tensor parallelism sums them in every layer.
    """
    if op.kind not in ("all_reduce", "reduce_scatter") or op.operands[0].dtype not in (torch.bfloat16, torch.float16):
        return False
    is_gradient = op.phase is Phase.AFTER or "gradient.of" in op.tags
    members = math.prod(map(op.layout.mesh.size, op["axes"]))
    return members > (4 if is_gradient else 8) and _reduction(op.operands[0], op["axes"][0]) in ("sum", "avg")


def _reduction(value: Value, axis: str) -> str:
    placement = value.layout[axis]
    if not isinstance(placement, Partial):
        raise CompileError(f"{value} lies as {value.dist}, where it has to be partial along {axis!r}.")
    return placement.op
