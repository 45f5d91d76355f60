"""The tensor memory of a rank at each call of a step.

Generated code frees a tensor at its last use, so a block of memory lives from the call that makes it to the
last call that reads any view of it. Communication keeps its buffers until it is waited for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from meshpass.codegen.calls import ACCUMULATIONS, Call, Intrinsic, Var
from meshpass.cost.cluster import Cluster
from meshpass.cost.kernels import tensor_bytes
from meshpass.cost.kinds import KINDS, Kinds, local_bytes, state_bytes
from meshpass.cost.optimizer import OptimizerCost
from meshpass.cost.transfers import staging
from meshpass.cost.unrolled import Positions, Unrolled
from meshpass.ir import Op, Phase


@dataclass(eq=False)
class _Block:
    """One allocation in each run of `maker`."""

    kind: str
    nbytes: int
    maker: Call
    readers: list[Call] = field(default_factory=list)


def memory_over_step(segments: Sequence[Unrolled], optimizer: OptimizerCost, cluster: Cluster) -> NDArray[np.int64]:
    """The bytes held during each call, with a row for each of `KINDS`. The last column is between two steps."""
    end = segments[-1].stop
    changes = np.zeros((len(KINDS), end + 1), np.int64)
    program = segments[-1].program
    for kind, nbytes in state_bytes(program, optimizer.masters_at_home(program)):
        changes[KINDS.index(kind), 0] += nbytes
    for update in program.find("update") if optimizer.home is None else ():
        changes[KINDS.index("optimizer"), 0] += optimizer.state_bytes(update, program.rank)
    for segment in segments:
        blocks = _Blocks(segment, optimizer, cluster)
        for kind, nbytes in blocks.lasting if segment.ends_step else ():
            changes[KINDS.index(kind), 0] += nbytes
        inputs = sum(
            tensor_bytes(var.tensor) * (segment.program.micro_batches if phase is Phase.MICRO else 1)
            for var, phase in segment.inputs.items()
        )
        changes[KINDS.index("activations"), [segment.start, segment.stop]] += [inputs, -inputs]
        for block in blocks.passing:
            births = segment.positions(block.maker)
            _hold(changes, block, births, _deaths(segment, block, births))
        for block in blocks.sums.values():
            birth = np.array([segment.start or segment.positions(block.maker).min()])
            _hold(changes, block, birth, _deaths(segment, block, birth) if segment.ends_step else [segment.stop - 1])
    return changes.cumsum(1)


def _deaths(segment: Unrolled, block: _Block, births: Positions) -> Positions:
    deaths = births.copy()
    last_in_job = {(call.op.job, call.op.phase): call for call in block.readers if call.op}
    for call in last_in_job.values():
        reads = segment.positions(call)
        if len(reads) == len(deaths):
            deaths = np.maximum(deaths, reads)
        elif len(reads) and len(deaths):
            deaths[-1] = max(deaths[-1], reads.max())
    return deaths


def _hold(changes: NDArray[np.int64], block: _Block, births: Positions, deaths: Positions | list[int]) -> None:
    row = changes[KINDS.index(block.kind)]
    np.add.at(row, births, block.nbytes)
    np.subtract.at(row, np.add(deaths, 1), block.nbytes)


class _Blocks:
    """The allocations of a segment's calls.

    Attributes:
        lasting: the kind and size of what the set-up makes, such as gradient buckets.
        sums: the sums over micro-batches that have no place in a bucket, by key.
    """

    def __init__(self, segment: Unrolled, optimizer: OptimizerCost, cluster: Cluster) -> None:
        self.lasting: list[tuple[str, int]] = []
        self.passing: list[_Block] = []
        self.sums: dict[str, _Block] = {}
        self._cluster, self._rank, self._kinds = cluster, segment.program.rank, Kinds(segment.program)
        self._accumulations = {op["key"]: op for op in segment.program.find("accumulate")}
        self._held: dict[Var, list[_Block]] = {}
        self._arriving: dict[Call, list[list[_Block]]] = {}
        early: list[list[_Block]] = []
        for call in segment.calls:
            read = call.read
            for var in read:
                for block in self._held.get(var, ()):
                    block.readers.append(call)
            if call.op is None:
                self._set_up(call)
            elif call in segment.starts:
                self._start(call, call.op, segment.starts[call][0])
            elif call.function == Intrinsic.WAIT:
                arrived = zip(call.made, self._arriving[call.args[0].call], strict=False)
                self._held.update(arrived)
            elif call.function == Intrinsic.TOTAL:
                self._held[call.made[0]] = [self.sums[key]] if (key := call.args[0]) in self.sums else []
            elif call.function in ACCUMULATIONS:
                self._accumulate(call, read)
            elif call.function == Intrinsic.UPDATE:
                self._new("optimizer", optimizer.scratch_bytes(call.op, segment.program, cluster), call)
                self._finish(early, call)
            elif call.function == Intrinsic.UPDATE_EARLY:
                early.append([block for var in read for block in self._held.get(var, ())])
                if optimizer.in_parts:  # Each may still be under way when the next starts.
                    early[-1].append(
                        self._new("optimizer", optimizer.scratch_bytes(call.op, segment.program, cluster), call)
                    )
                    self._finish(early[-2:-1], call)
                    del early[:-1]
            else:
                self._compute(call, call.op, read)

    def _new(self, kind: str, nbytes: int, maker: Call) -> _Block:
        self.passing.append(block := _Block(kind, nbytes, maker))
        return block

    @staticmethod
    def _finish(updates: list[list[_Block]], call: Call) -> None:
        """Keep the gradients and temporaries of early updates until `call`."""
        for block in (block for blocks in updates for block in blocks):
            block.readers.append(call)

    def _set_up(self, call: Call) -> None:
        if call.function not in (Intrinsic.STATE, Intrinsic.UPDATED):
            shared = {var.memory for var in call.read}
            nbytes = sum(tensor_bytes(var.tensor) for var in call.made if var.meta and var.memory not in shared)
            self.lasting.append(("gradients" if call.function == Intrinsic.BUCKET else "activations", nbytes))

    def _compute(self, call: Call, op: Op, read: list[Var]) -> None:
        by_memory = {} if _copies(call) else {var.memory: self._held.get(var, []) for var in read}
        for var in call.made:
            if var.meta and var.memory not in by_memory:
                kind = self._kinds.of(op, math.prod(var.meta.shape))
                by_memory[var.memory] = [self._new(kind, tensor_bytes(var.meta), call)]
            self._held[var] = by_memory.get(var.memory, [])
        for var in call.made:
            if var.meta is None:  # An autograd graph, which may keep any operand or result.
                self._held[var] = [block for blocks in by_memory.values() for block in blocks]

    def _accumulate(self, call: Call, read: list[Var]) -> None:
        if not any(var.call and var.call.function == Intrinsic.BUCKET for var in read):
            op = self._accumulations[call.args[0]]
            self.sums[op["key"]] = _Block(self._kinds.of(op, 0), local_bytes(op.result, self._rank), call)

    def _start(self, call: Call, op: Op, wait: Call) -> None:
        tensors = [var for var in call.read if var.meta]
        operands, into = tensors[: len(op.operands)], tensors[len(op.operands) :]
        staged = staging(op, self._rank, self._cluster)
        in_flight = [block for var in operands for block in self._held.get(var, ())]
        in_flight.append(self._new("communication", staged.nbytes, call))
        if op.kind == "all_reduce" and not staged.nbytes:
            results = [self._held.get(var, []) for var in operands]
        else:
            places = call.args[-1] if into else [None] * len(op.results)
            kind = self._kinds.of(op, 0)
            results = [
                [] if place else [self._new(kind, local_bytes(value, self._rank), wait if late else call)]
                for value, place, late in zip(op.results, places, staged.unpacked, strict=True)
            ]
        for block in in_flight:
            block.readers.append(wait)
        self._arriving[call] = results
        self._held[call.made[0]] = [block for blocks in results for block in blocks]


def _copies(call: Call) -> bool:
    """Whether a call that may give a view makes a tensor of its own here."""
    if call.function == Intrinsic.SLICE:
        return bool(call.args[2].lead > 1 or not call.args[1].tensor.is_contiguous)
    return call.function == Intrinsic.TO_PARTIAL and call.args[2] is not None
