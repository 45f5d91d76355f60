"""The builder, printer and verifier, and the cross-rank check."""

import pytest
import torch

from meshpass.auto import CompileError, PluginError
from meshpass.compiler import check
from meshpass.compiler.symmetry import representatives
from meshpass.distributed import current_world
from meshpass.ir import verify
from meshpass.plugin import (
    Builder,
    DistAttr,
    Exchange,
    Job,
    Partial,
    Phase,
    PostPass,
    ProcessMesh,
    Program,
    RankBuilder,
    Shard,
    hookimpl,
)
from meshpass.testing import compile_program, only_plugins, run_program, simulate, this_rank

aten = torch.ops.aten
PAIR = ProcessMesh([0, 1], ["x"])


def summing():
    program = Program(PAIR)
    builder = Builder(program)
    numbers = program.add_state("numbers", DistAttr(PAIR, [Shard(0)]), initial=torch.arange(10.0))
    builder.output(builder.call(aten.add.Tensor, builder.call(aten.sum.default, numbers.value), 10), "total")
    return program


def test_a_partial_sum_is_reduced_before_a_number_is_added():
    with only_plugins():
        programs = compile_program(summing())
    assert str(programs[1]).splitlines() == [
        "program on x2 [0, 1], rank 0",
        "  extra %numbers: f32[5] {x:Shard(0)}",
        "job forward:",
        "  %1: f32[] {x:Partial(sum)} = aten.sum(%numbers)",
        "  %6: f32[] = all_reduce(values=[%1], axes=[x])",
        "  %2: f32[] = aten.add(%6, other=10)",
        "  %3: f32[] = accumulate(%2, key=total)",
        "job after:",
        "  output(%3, name=total)",
    ]
    outputs = simulate(lambda: run_program(programs, {"numbers": torch.arange(10.0).chunk(2)[this_rank()]}), 2)
    assert outputs == [{"total": 55}] * 2


def use_before_definition(program):
    program.insert(program.ops[1], program.ops[0])


def wrong_shape(program):
    program.ops[0].result.shape = (2,)


def skipped_accumulation(program):
    program.ops[2].phase = Phase.AFTER


def unknown_kind(program):
    program.ops[2].kind = "outptu"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (use_before_definition, "uses %1 before anything defines it"),
        (wrong_shape, "its results say"),
        (skipped_accumulation, "not accumulated"),
        (unknown_kind, "no such kind"),
    ],
)
def test_the_verifier_quotes_the_ops_around_a_fault(damage, message):
    program = summing()
    verify(program)
    damage(program)
    with pytest.raises(CompileError, match=rf"(?s){message}.*\n> "):
        verify(program)


def test_an_op_in_use_cannot_be_erased():
    program = summing()
    with pytest.raises(CompileError, match="still uses %1"):
        program.erase(program.ops[0])


def with_ops(add):
    """Compile two ranks that have programs of their own, and let `add(builder, value, rank)` extend each."""

    class Adding(PostPass):
        name = "adding"

        def apply(self, program, context):
            builder = RankBuilder(program)
            builder.job = "forward"
            add(builder, program.states[f"own{program.rank}"].value, program.rank)

        @hookimpl
        def meshpass_post_passes(self):
            return [self]

    program = Program(PAIR)
    for rank in PAIR.ranks:
        state = program.add_state(f"own{rank}", DistAttr(alone(rank)), initial=torch.zeros(3))
        Builder(program).write_state(state, state.value)
    with only_plugins(mine=Adding()):
        return compile_program(program)


def alone(rank):
    return ProcessMesh([rank], ["x"])


def send_then_receive(builder, value, rank):
    builder.send(value, alone(1 - rank))
    return builder.recv(value, value.dist, alone(1 - rank))


def receive_then_send(builder, value, rank):
    builder.recv(value, value.dist, alone(1 - rank))
    builder.send(value, alone(1 - rank))


def reduction(builder, size):
    builder.all_reduce(builder.full((size,), 1.0, torch.float32, DistAttr(PAIR, [Partial()])), ["x"])


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (send_then_receive, r"rank 0: send of %own0.* to rank 1\n  rank 1: send of %own1.* to rank 0"),
        (receive_then_send, r"rank 0: recv .* from rank 1\n  rank 1: recv .* from rank 0"),
        (lambda builder, _, rank: reduction(builder, 3 + rank), r"(?s)different operations.*\(3,\).*\(4,\)"),
        (lambda builder, _, rank: rank and reduction(builder, 3), r"never meet.*\n  rank 1: all_reduce"),
    ],
    ids=["both send", "both receive", "other shapes", "one stays away"],
)
def test_ranks_that_would_hang_or_mismatch_are_refused_before_launch(add, message):
    with pytest.raises(PluginError, match=message) as caught:
        with_ops(add)
    assert "'mine' failed while running the pass 'adding'" in str(caught.value)


def test_opposite_transfers_pass_as_one_exchange():
    def swap(builder, value, rank):
        builder.job = "swap"
        received = send_then_receive(builder, value, rank)
        builder.job = "backward"
        builder.write_state(builder.program.states[value.name], received)
        builder.program.schedule.insert(2, Exchange((Job("swap", 0),)))

    programs = with_ops(swap)

    def run():
        own = torch.full((3,), float(this_rank()))
        run_program(programs, {f"own{this_rank()}": own})
        return own.tolist()

    assert simulate(run, 2) == [[1, 1, 1], [0, 0, 0]]


def test_the_simulator_turns_a_hang_into_an_error():
    def run():
        if this_rank() == 0:
            current_world().all_reduce((0, 1), torch.ones(1), "sum").wait()

    with pytest.raises(CompileError, match="rank 0: all_reduce"):
        simulate(run, 2)


GRID = ProcessMesh.of(x=6, y=5)


def on_grid(add, rows):
    """Compile a program with a state of `rows` rows split over x, and let a post pass `add` ops to each class."""

    class Adding(PostPass):
        name = "adding"

        def apply(self, program, context):
            builder = RankBuilder(program)
            builder.job = "backward"
            add(builder, program.states["rows"].value.local_shape(program.rank)[0])

        @hookimpl
        def meshpass_post_passes(self):
            return [self]

    program = Program(GRID)
    state = program.add_state("rows", DistAttr(GRID, {"x": Shard(0)}), initial=torch.zeros(rows))
    Builder(program).write_state(state, state.value)
    with only_plugins(mine=Adding()):
        return compile_program(program)


def reduce_along(builder, *axes, mesh=GRID):
    builder.all_reduce(builder.full((2,), 1.0, torch.float32, DistAttr(mesh, dict.fromkeys(axes, Partial()))), axes)


def test_the_check_plays_two_of_each_kind_of_position(monkeypatch):
    played = []
    monkeypatch.setattr(check, "representatives", lambda classes: played.append(representatives(classes)) or played[-1])
    on_grid(lambda builder, _: reduce_along(builder, "x", "y"), 11)
    assert played[-1] == {0, 1, 5, 6, 25, 26}
    backwards = ProcessMesh([row[::-1] for row in GRID.ids], ["x", "y"])
    on_grid(lambda builder, _: reduce_along(builder, "x", "y", mesh=backwards), 12)
    assert played[-1] == set(range(10))


def test_a_fault_at_the_far_end_of_a_large_mesh_is_found():
    with pytest.raises(PluginError, match="never meet"):
        on_grid(lambda builder, rows: rows == 2 and reduce_along(builder, "x"), 11)


def test_groups_that_differ_in_one_axis_stay_apart_in_the_check():
    def in_either_order(builder, rows):
        groups = [("x",), ("x", "y")][:: 1 if rows == 2 else -1]
        for axes in groups:
            reduce_along(builder, *axes)

    # NCCL asks for one order over all communicators. Taken for one group, these would "meet with different operations".
    with pytest.raises(PluginError, match="never meet"):
        on_grid(in_either_order, 11)
