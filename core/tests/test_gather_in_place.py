"""A gather may arrive straight in the state that it is written to, unless the old contents are still needed."""

import pytest
import torch

from meshpass.codegen.in_place import gathered_into_states
from meshpass.ir import Builder, Phase, Program
from meshpass.layout import DistAttr, ProcessMesh, Shard
from meshpass.testing import compile_program, local_shard, only_plugins, run_program, simulate

aten = torch.ops.aten


@pytest.mark.parametrize("old_is_read_late", [False, True])
def test_the_old_contents_survive_for_a_late_reader(old_is_read_late):
    mesh = ProcessMesh.of(x=2)
    whole, rows = DistAttr(mesh), DistAttr(mesh, [Shard(0)])
    old, new = torch.zeros(16, 16), torch.arange(256.0).reshape(16, 16)
    program = Program(mesh)
    builder = Builder(program, phase=Phase.AFTER)
    target, source, backup = (
        program.add_state(name, dist, initial=old) for name, dist in (("target", whole), ("new", rows), ("old", whole))
    )
    view = builder.call(aten.permute.default, target.value, [1, 0], dist=whole)
    gathered = builder.reshard(source.value, whole)
    write = builder.write_state(target, gathered)
    builder.before(write if old_is_read_late else gathered.producer).write_state(backup, view)
    with only_plugins():
        programs = compile_program(program)
    assert bool(gathered_into_states(programs[0])) != old_is_read_late

    def run():
        states = {"target": old.clone(), "new": local_shard(new, rows), "old": old - 1}
        run_program(programs, states)
        return states

    for states in simulate(run, 2):
        assert torch.equal(states["target"], new) and torch.equal(states["old"], old)
