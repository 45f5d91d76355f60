"""Steps that turn out to need another program: a branch went the other way, or an island gave other shapes.

Such a step runs on without its update. The buffers that it wrote are then put back, and it is made again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from itertools import compress

import torch

from meshpass.capture.islands import Island, Streams
from meshpass.capture.paths import CHECK, Paths, Trouble, troubles
from meshpass.compiler import Compiled
from meshpass.distributed import Communicator
from meshpass.distributed.consistency import digest
from meshpass.errors import CompileError, MeshpassError, RankError
from meshpass.ir import Phase, Program, Role

Outputs = Mapping[str, torch.Tensor]


class Checks:
    """The outputs of a program whose first element is zero if it was the right one for the batch."""

    def __init__(self, compiled: Compiled, rank: int) -> None:
        program = compiled.segments[-1].program
        reports = [op for op in program.find("output") if op["name"].startswith(CHECK)]
        self.recording = compiled.captures[-1].export.recording
        self.names = sorted((op["name"] for op in reports), key=self.recording.position_of)
        self._early = [op["name"] for op in reports if op.phase is Phase.BEFORE]
        self._island_meshes = {op.layout.mesh for op in program.find("island")}
        self._troubles: list[Trouble] = []
        self.islands: list[Island] = [op["call"].body for op in program.find("island")]
        self._island_checks = {op["call"].check for op in program.find("island")}
        self._reached = lru_cache(64)(partial(_reached_by_gradients, program))
        self._written: list[str] = []
        if self.names:
            own = compiled.segments[-1].rank_program(rank)
            updated = own.downstream([value for op in own.find("update") for value in op.results])
            self._written = [op["state"].name for op in own.find("write_state") if op["value"] not in updated]

    def fail_early(self, outputs: Outputs) -> bool:
        """Whether one that follows from the batch alone has failed. Every rank finds that in the same job."""
        return bool(self._early) and all(n in outputs for n in self._early) and bool(_failed(self._early, outputs))

    def to_update(self, names: Sequence[str], outputs: Outputs) -> list[bool] | None:
        """Which parameters have a gradient: an island may not have used some. None if the step is dropped."""
        if missing := [name for name in self.names if name not in outputs]:
            raise CompileError(f"A pass has moved the output {missing[0]} after the update, which depends on it.")
        if _failed(self.names, outputs):
            return None
        reports = {name: outputs[name].tolist()[1:] for name in self.names if name in self._island_checks}
        if all(map(all, reports.values())):
            return [True] * len(names)
        reached = self._reached(tuple((name, tuple(map(bool, used))) for name, used in reports.items()))
        return [name in reached for name in names]

    @contextmanager
    def attempt(self, world: Communicator, tensors: Outputs, outputs: dict[str, torch.Tensor]) -> Iterator[None]:
        """Run the step inside, and put its outputs in `outputs`. If a check fails, it leaves no trace."""
        saved = {name: tensors[name].clone() for name in self._written if name in tensors}
        self._troubles.clear()
        with self._streams(world) as streams, ExitStack() as stack:
            stack.callback(troubles.reset, troubles.set(self._troubles))
            yield
            if _failed(self.names, outputs):
                for name, before in saved.items():
                    tensors[name].copy_(before)
            elif streams is not None:
                streams.keep()

    @contextmanager
    def _streams(self, world: Communicator) -> Iterator[Streams | None]:
        if not self.islands:
            yield None
            return
        streams = Streams(world.device, [one for island in self.islands for one in island.generators])
        table = world.gather_numbers([digest(*part) for part in streams.states()])
        if any(len({table[rank][1] for rank in mesh.ranks}) > 1 for mesh in self._island_meshes):
            raise RankError(
                "The model draws from a generator of its own, which is in another state on each rank.\n"
                "  Give it the same seed on every rank."
            )
        (mesh, *others) = self._island_meshes
        with streams.in_use(are_shared=not others and len({table[rank][0] for rank in mesh.ranks}) == 1):
            yield streams

    def learn(self, world: Communicator, outputs: Outputs, paths: Paths, turned: set[object]) -> bool:
        """Whether the step has to be made again. `turned` has the branches that it has already taken both ways."""
        failed = _failed(self.names, outputs)
        if not failed:
            return False
        first = self.recording.checks.get(failed[0])
        if first is not None and not isinstance(first, Island):
            branches = [one for one in map(self.recording.checks.get, failed) if one and not isinstance(one, Island)]
            paths.turn(branches, turned)
            return True
        own = [trouble for trouble in self._troubles if trouble.check == failed[0]]
        everyone: list[list[Trouble]] = world.gather_objects([trouble._replace(error=None) for trouble in own[:1]])
        rank, trouble = next((rank, found[0]) for rank, found in enumerate(everyone) if found)
        if first is not None and trouble.kind != "error":
            paths.mend(first, trouble)
            return True
        if own and own[0].error is not None:
            raise own[0].error
        raise (MeshpassError if world.size == 1 else RankError)(f"Rank {rank} failed: {trouble.text}")


def _reached_by_gradients(program: Program, reports: tuple[tuple[str, tuple[bool, ...]], ...]) -> set[str | None]:
    """The model's tensors that backward reaches, if each island uses only these of its operands."""
    used, reached = dict(reports), {program.outputs["loss"]}
    for op in reversed(program.ops):
        if op.role is Role.FORWARD and op.kind != "aten.detach" and not reached.isdisjoint(op.results):
            reached.update(compress(op.operands, used[op["call"].check]) if op.kind == "island" else op.operands)
    return {state.source for state in program.states.values() if state.value in reached}


def _failed(names: Sequence[str], outputs: Outputs) -> list[str]:
    present = [name for name in names if name in outputs]
    flags = torch.stack([outputs[name].reshape(-1)[0] for name in present]).tolist() if present else []
    return [name for name, flag in zip(present, flags, strict=True) if flag]
