"""Compiling and running programs that are built by hand."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from meshpass.codegen import Executable, Runtime, generate
from meshpass.compiler.complete import complete
from meshpass.compiler.differentiate import differentiate
from meshpass.compiler.micro_batches import as_one_micro_batch
from meshpass.compiler.partition import groups_of
from meshpass.compiler.pass_runner import Passes, settle
from meshpass.distributed import SimulatedCommunicator, current_world
from meshpass.errors import MeshpassError
from meshpass.hooks import Context, Strategy
from meshpass.ir import Builder, Phase, Program, RankProgram, Role, Value
from meshpass.layout import DistAttr, Placement, ProcessMesh, box_index, held_box


class ProgramBuilder(Builder):
    """A `Builder` with a new `program` of its own, on a mesh such as `ProgramBuilder(dp=2, mp=2)`."""

    def __init__(self, **sizes: int) -> None:
        super().__init__(Program(ProcessMesh.of(**sizes)))

    def layout(self, **placements: Placement) -> DistAttr:
        """A layout on the program's mesh, whole along the axes that are not named."""
        for axis in placements:
            self.program.mesh.axis_index(axis)
        return DistAttr(self.program.mesh, placements)

    def state(self, name: str, like: torch.Tensor, dist: DistAttr | None = None, *, trainable: bool = False) -> Value:
        """Add a state with the shape and dtype of `like`, whole by default. `run_program` takes its shards."""
        state = self.program.add_state(name, dist or self.layout(), initial=like)
        state.trainable = trainable
        return state.value

    def keep(self, value: Value, name: str) -> None:
        """Write `value`, as it lies, to a new state, where a test can read each rank's shard."""
        like = torch.zeros(value.shape, dtype=value.dtype)
        self.write_state(self.program.add_state(name, value.layout, initial=like), value)


def compile_program(program: Program, strategy: Mapping[str, Any] | None = None) -> dict[int, RankProgram]:
    """Complete, partition, run the post passes on and check a program of states and ops. It is changed.

    If a state is `trainable`, the output `loss` is differentiated, and the full gradient of each such
    state becomes the output `gradient:NAME`.
    """
    chosen = Strategy(strategy)
    context = Context(chosen, chosen.registry.rules(), torch.device("cpu"))
    as_one_micro_batch(program)
    complete(program, context.rules)
    if any(state.trainable for state in program.states.values()):
        for name, gradient in differentiate(program, {}).items():
            Builder(program, Role.BACKWARD, Phase.AFTER).output(gradient, f"gradient:{name}")
    settle(program, context)
    return {rank: one.program for one in Passes(context).partition(program) for rank in one.ranks}


def run_program(programs: Mapping[int, RankProgram], states: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Run this rank's program once, inside `simulate` or `launch`, and return its outputs.

    `states` has the rank's local tensors, which `write_state` ops change in place.
    """
    world = current_world("cpu")
    world.prepare(groups_of(programs.values()))
    runtime, program = Runtime(world, 0, lambda *_: None), programs[world.rank]
    runtime.states = states
    executable = Executable(generate(program, True, world.device), program, runtime)
    executable.run({}, [{}], ends_step=True)
    return runtime.finish_step()


def local_shard(whole: torch.Tensor, dist: DistAttr, rank: int | None = None) -> torch.Tensor:
    """A copy of the elements that `rank`, by default this one, holds of `whole`."""
    box = held_box(tuple(whole.shape), dist, this_rank() if rank is None else rank)
    return whole[box_index(box)].clone(memory_format=torch.contiguous_format)


def this_rank() -> int:
    """The rank that is running, inside `simulate` or `launch`."""
    return current_world("cpu").rank


def received_bytes() -> Counter[str]:
    """The bytes that this simulated rank has received so far, by kind of op, as ring algorithms move them."""
    world = current_world("cpu")
    if not isinstance(world, SimulatedCommunicator):
        raise MeshpassError("Only simulated ranks count their bytes.\n  Call this inside simulate.")
    return Counter({kind: count for kind, count in world.received.items() if count})
