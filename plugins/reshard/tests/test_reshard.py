"""Any layout to any layout: values, gradients, the ops inserted and the bytes moved."""

import math
import random
from collections import Counter
from functools import reduce

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import meshpass_reshard
from meshpass import auto
from meshpass.plugin import (
    COMMUNICATION,
    DistAttr,
    Partial,
    ProcessMesh,
    RankBuilder,
    RankProgram,
    Replicate,
    Shard,
    box_shape,
    held_box,
    overlap,
)
from meshpass.testing import (
    ProgramBuilder,
    assert_ir,
    compile_program,
    local_shard,
    only_plugins,
    received_bytes,
    run_program,
    simulate,
    this_rank,
)

aten = torch.ops.aten
R, P = Replicate(), Partial()
ITEM = 8


def mesh(ids):
    return ProcessMesh(ids, ["x", "y", "z"][: torch.tensor(ids).ndim])


def whole(shape):
    return torch.arange(1.0, math.prod(shape) + 1, dtype=torch.float64).reshape(shape).cos()


def term(shape, dist, rank):
    """This rank's local tensor of `whole(shape)`. Partial terms differ from rank to rank."""
    tensor = whole(shape)
    for axis in dist.partial_axes:
        index, size, op = dist.mesh.index(rank, axis), dist.mesh.size(axis), dist[axis].op
        if op in ("sum", "avg"):
            tensor = tensor / (size if op == "sum" else 1) + index - (size - 1) / 2
        else:
            holder = torch.arange(tensor.numel()).reshape(shape) % size
            tensor = tensor + (holder != index) * (1 if op == "min" else -1)
    return local_shard(tensor, dist, rank)


def reduced(pieces, dist, rank):
    """What the ranks' terms amount to, for the piece that `rank` holds."""
    terms = [pieces[member] for member in dist.mesh.group(rank, dist.partial_axes)]
    ops = {dist[axis].op for axis in dist.partial_axes}
    combine = torch.maximum if "max" in ops else torch.minimum if "min" in ops else torch.add
    return reduce(combine, terms) / math.prod(dist.mesh.size(a) for a in dist.partial_axes if dist[a].op == "avg")


def compiled(shape, src, dst, ranks, plugins):
    builder = ProgramBuilder(all=ranks)
    builder.keep(builder.reshard(builder.state("src", whole(shape), src), dst), "dst")
    with only_plugins(**plugins):
        return compile_program(builder.program)


def run_here(programs, shape, src, dst, rank):
    states = {"src": term(shape, src, rank)} if rank in src.mesh else {}
    if rank in dst.mesh:
        states["dst"] = torch.full_like(local_shard(whole(shape), dst, rank), torch.nan)
    run_program(programs, states)
    if rank in src.mesh:
        assert torch.equal(states["src"], term(shape, src, rank))
    return states.get("dst")


def assert_arrived(pieces, shape, dst):
    for rank in dst.mesh.ranks:
        torch.testing.assert_close(reduced(pieces, dst, rank), local_shard(whole(shape), dst, rank))


def move(shape, src, dst, ranks=None, plugins=None):
    """Reshard on simulated ranks and check the values. Returns the programs and each rank's received bytes."""
    ranks = ranks or max(*src.mesh.ranks, *dst.mesh.ranks) + 1
    programs = compiled(shape, src, dst, ranks, {"reshard": meshpass_reshard} if plugins is None else plugins)
    assert all(program.find("reshard") == [] for program in programs.values())
    results = simulate(lambda: (run_here(programs, shape, src, dst, this_rank()), received_bytes()), ranks)
    assert_arrived([piece for piece, _ in results], shape, dst)
    return programs, [received for _, received in results]


def moves(program):
    return [op.kind for op in program.ops if op.kind not in ("alias", "write_state")]


LINE = mesh([0, 1, 2, 3])


@pytest.mark.parametrize(
    ("src", "dst", "expected"),
    [
        (R, Shard(0), ["slice"]),
        (Shard(1), R, ["all_gather"]),
        (Shard(0), Shard(1), ["all_to_all"]),
        (Shard(1, outer=3), Shard(1, inner=2), ["all_to_all"]),
        (Shard(1), Shard(1, outer=2), ["all_gather", "slice"]),
        (P, Partial("avg"), ["to_partial"]),
        (Partial("max"), P, ["all_reduce", "to_partial"]),
        *((Partial(op), R, ["all_reduce"]) for op in ("sum", "max", "min", "avg")),
        *((Partial(op), Shard(0), ["reduce_scatter"]) for op in ("sum", "max", "min", "avg")),
        *((src, Partial(op), ["to_partial"]) for op in ("sum", "max", "min", "avg") for src in (R, Shard(0))),
    ],
    ids=str,
)
def test_each_direction_takes_its_cheapest_collective(src, dst, expected):
    programs, _ = move((5, 6), DistAttr(LINE, [src]), DistAttr(LINE, [dst]))
    assert [moves(program) for program in programs.values()] == [expected] * 4


def test_layouts_that_differ_only_in_text_move_nothing():
    programs, _ = move((8,), DistAttr(LINE, [Shard(0)]), DistAttr(LINE, [Shard(0, inner=2)]))
    assert moves(programs[0]) == []


SQUARE = mesh([[0, 1], [2, 3]])


def test_on_two_axes_the_slice_comes_before_the_reduction():
    src, dst = DistAttr(SQUARE, [P, R]), DistAttr(SQUARE, [R, Shard(1)])
    programs, received = move((4, 6), src, dst)
    sliced, summed = programs[3].find("slice", "all_reduce")
    halfway = DistAttr(SQUARE, [P, Shard(1)])
    assert (sliced.dist.mesh, sliced.dist.operands, sliced.dist.results) == (SQUARE, (src,), (halfway,))
    assert (summed.dist.mesh, summed.dist.operands, summed.dist.results) == (SQUARE, (halfway,), (dst,))
    assert received == [{"all_reduce": 12 * ITEM}] * 4


def test_two_partial_axes_are_reduced_together():
    programs, _ = move((3,), DistAttr(SQUARE, [P, P]), DistAttr(SQUARE))
    assert [set(op["axes"]) for op in programs[0].find("all_reduce")] == [{"x", "y"}]


@pytest.mark.parametrize("placement", [R, Shard(0), P, Partial("max")], ids=str)
def test_the_same_layout_on_another_mesh_is_one_send_and_one_receive(placement):
    src, dst = DistAttr(mesh([1, 0]), [placement]), DistAttr(mesh([2, 3]), [placement])
    programs, _ = move((4, 3), src, dst)
    assert programs[0] is programs[1] and programs[2] is programs[3]
    assert (moves(programs[0]), moves(programs[2])) == (["send"], ["recv"])
    (send,), (recv,) = programs[0].find("send"), programs[2].find("recv")
    assert (send.dist.mesh, send.dist.operands, send["to"]) == (src.mesh, (src,), dst.mesh)
    assert (recv.dist.mesh, recv.dist.operands, recv.dist.results, recv["source"]) == (dst.mesh, (), (dst,), src.mesh)


def test_a_function_only_inserts_and_returns_none_where_it_only_sends():
    src, dst = DistAttr(mesh([0, 1]), [Shard(0)]), DistAttr(mesh([2, 3]), [Shard(0)])
    suitable = [f for f in meshpass_reshard.meshpass_reshard_functions() if f.is_suitable(src, dst)]
    assert [function.name for function in suitable] == ["same_layout", "pieces"]
    for function in suitable:
        for rank in range(4):
            program = RankProgram(LINE, rank)
            builder = RankBuilder(program)
            value = (
                builder.full((4,), 1.0, torch.float64, src) if rank < 2 else program.new_value((4,), torch.float64, src)
            )
            before = program.ops
            result = function.reshard(builder, src, dst, value)
            assert program.ops[: len(before)] == before and len(program.ops) > len(before)
            assert result is None if rank < 2 else result.dist == dst


def test_a_mesh_to_its_part_and_back():
    part = SQUARE.select("x", 1)
    programs, received = move((4, 6), DistAttr(SQUARE, [R, Shard(0)]), DistAttr(part, [R, Shard(1)]))
    assert [moves(programs[rank]) for rank in (0, 2)] == [[], ["all_to_all"]]
    programs, received = move((4, 6), DistAttr(part, [R, Shard(1)]), DistAttr(SQUARE, [R, Shard(1)]))
    assert received == [{"broadcast": 12 * ITEM}] * 2 + [{}] * 2
    _, received = move((4, 6), DistAttr(part, [R, Shard(1)]), DistAttr(SQUARE, [P, Shard(1)]))
    assert received == [{}] * 4


def test_replicate_to_shard_across_meshes_moves_the_tensor_once_and_senders_share_it():
    src, dst = DistAttr(mesh([0, 1])), DistAttr(mesh([2, 3, 4, 5]), [Shard(0)])
    programs, received = move((8, 3), src, dst)
    assert received == [{}] * 2 + [{"recv": 6 * ITEM}] * 4
    for rank, receivers in ((0, (2, 4)), (1, (3, 5))):
        alone = DistAttr(ProcessMesh([rank], ["rank"]))
        takes, sends = programs[rank].find("take"), programs[rank].find("send")
        assert [(op.dist.mesh, op.dist.operands, op.dist.results) for op in takes] == [
            (alone.mesh, (src,), (alone,))
        ] * 2
        assert [(op.dist.mesh, op.dist.operands, op["to"].ranks) for op in sends] == [
            (alone.mesh, (alone,), (r,)) for r in receivers
        ]
        for receiver in receivers:
            recv, assemble = programs[receiver].find("recv", "assemble")
            there = DistAttr(ProcessMesh([receiver], ["rank"]))
            assert (recv.dist.mesh, recv.dist.results, recv["source"], recv.result.shape) == (
                there.mesh,
                (there,),
                alone.mesh,
                (2, 3),
            )
            assert (assemble.dist.mesh, assemble.dist.operands, assemble.dist.results) == (dst.mesh, (there,), (dst,))


@pytest.mark.parametrize("plugins", [None, {}], ids=["plugin", "core alone"])
def test_meshes_without_rank_0_reversed_or_overlapping(plugins):
    move((3,), DistAttr(mesh([2, 1])), DistAttr(mesh([2, 1]), [P]), plugins=plugins)
    move((5,), DistAttr(mesh([0, 1]), [Shard(0)]), DistAttr(mesh([1, 0]), [Shard(0)]), plugins=plugins)
    move((5, 2), DistAttr(mesh([0, 1]), [Shard(0)]), DistAttr(mesh([1, 2]), [Shard(1)]), plugins=plugins)


def random_case(seed, ranks):
    """A shape and two layouts, on one mesh, a mesh and its part, or unrelated meshes."""
    draw = random.Random(seed)
    shape = tuple(draw.choice([1, 2, 3, 5, 6, 12]) for _ in range(draw.choice([0, 1, 2, 2, 3])))

    def random_mesh():
        sizes = draw.choice(
            [s for s in ([1], [2], [3], [4], [2, 2], [2, 3], [3, 2], [2, 1, 2]) if math.prod(s) <= ranks]
        )
        return mesh(torch.tensor(draw.sample(range(ranks), math.prod(sizes))).reshape(sizes).tolist())

    def placement():
        if shape and draw.random() < 0.55:
            return Shard(draw.randrange(len(shape)), draw.choice([1, 1, 2, 3]), draw.choice([1, 1, 2]))
        return draw.choice([R, R, R, P, P, Partial("avg"), Partial("max"), Partial("min")])

    def layout(on):
        while (dist := DistAttr(on, [placement() for _ in on.shape], draw.sample(on.dim_names, len(on.shape)))).problem(
            shape
        ):
            pass
        return dist

    first = random_mesh()
    meshes = [first, draw.choice([first, first, first.select("x", -1), random_mesh(), random_mesh()])]
    draw.shuffle(meshes)
    return shape, *map(layout, meshes)


def lacking_bytes(shape, src, dst, rank):
    wanted = held_box(shape, dst, rank)
    kept = overlap(wanted, held_box(shape, src, rank)) if rank in src.mesh else None
    return (math.prod(box_shape(wanted)) - (math.prod(box_shape(kept[0])) if kept else 0)) * ITEM


def check_gradient(shape, src, dst, ranks):
    builder = ProgramBuilder(all=ranks)
    value = builder.state("weight", whole(shape), trainable=True)
    for dist in (src, dst):
        value = builder.annotate(value, dist.mesh, dict(dist.items()))
    builder.output(builder.call(aten.sum.default, builder.call(aten.sin.default, value)), "loss")
    with only_plugins(reshard=meshpass_reshard):
        programs = compile_program(builder.program)
    expected = {"loss": whole(shape).sin().sum(), "gradient:weight": whole(shape).cos()}
    torch.testing.assert_close(
        simulate(lambda: run_program(programs, {"weight": whole(shape)}), ranks), [expected] * ranks
    )


def check_random_case(seed):
    shape, src, dst = random_case(seed, 6)
    programs, received = move(shape, src, dst, 6)
    _, naive = move(shape, src, dst, 6, plugins={})
    check_gradient(shape, src, dst, 6)
    if src.mesh == dst.mesh:
        assert max(map(Counter.total, received)) <= max(map(Counter.total, naive))
    elif not src.partial_axes and not dst.partial_axes:
        for rank in range(6):
            lacking = lacking_bytes(shape, src, dst, rank) if rank in dst.mesh else 0
            assert received[rank]["recv"] <= (
                math.prod(box_shape(held_box(shape, dst, rank))) * ITEM if rank in dst.mesh else 0
            )
            if programs[rank].find("assemble"):
                assert received[rank].total() == lacking
    for rank, program in programs.items():
        if rank not in src.mesh and rank not in dst.mesh:
            assert program.find(*COMMUNICATION) == []


@settings(max_examples=120)
@given(st.integers(0, 2**32))
def test_random_layouts(seed):
    check_random_case(seed)


@pytest.mark.sweep
def test_many_random_layouts():
    for seed in range(3000):
        check_random_case(seed)


def test_random_layouts_on_real_ranks():
    cases = [random_case(seed, 4) for seed in range(60)]

    def run():
        rank = torch.distributed.get_rank()
        return [run_here(compiled(*case, 4, {"reshard": meshpass_reshard}), *case, rank) for case in cases]

    for (shape, _, dst), *pieces in zip(cases, *auto.launch(run, 4), strict=True):
        assert_arrived(pieces, shape, dst)


def test_terms_are_scattered_before_what_is_left_is_summed():
    builder = ProgramBuilder(x=2, y=2)
    terms = builder.state("terms", whole((8, 3)), builder.layout(x=P, y=P))
    builder.keep(builder.reshard(terms, builder.layout(y=Shard(0))), "rows")
    with only_plugins(reshard=meshpass_reshard):
        program = compile_program(builder.program)[0]
    expected = """
        %half: f64[4, 3] ... = reduce_scatter(values=[%terms], axes=[y])
        %sum: f64[4, 3] {y:Shard(0)} = all_reduce(values=[%half], axes=[x])
        write_state(state=%rows, %sum)
    """
    assert_ir(program, expected)
