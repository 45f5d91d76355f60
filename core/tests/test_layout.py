import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from meshpass.auto import LayoutError, Partial, ProcessMesh, Replicate, Shard
from meshpass.layout import DistAttr, equivalent, local_shape, parse_placement, resolve_spec
from meshpass.testing import local_shard

GRID = ProcessMesh([[3, 1], [0, 2]], ["dp", "mp"])


def pieces(size, dist):
    return [local_shard(torch.arange(size), dist, rank).tolist() for rank in dist.mesh.ranks]


def test_pieces_follow_mesh_position_and_may_be_short_or_empty():
    dist = DistAttr(ProcessMesh([3, 1, 0, 2], ["x"]), [Shard(0)])
    assert pieces(5, dist) == [[0, 1], [2, 3], [4], []]
    assert local_shape((5,), dist, 2) == (0,)


def test_a_shard_cuts_one_factor():
    line = ProcessMesh([0, 1], ["x"])
    assert pieces(6, DistAttr(line, [Shard(0, outer=3)])) == [[0, 2, 4], [1, 3, 5]]
    assert pieces(6, DistAttr(line, [Shard(0, inner=2)])) == [[0, 1, 2, 3], [4, 5]]


def test_shards_of_one_factor_cut_in_order():
    assert pieces(6, DistAttr(GRID, [Shard(0)] * 2)) == [[0, 1], [2], [3, 4], [5]]
    assert pieces(6, DistAttr(GRID, [Shard(0)] * 2, order=["mp", "dp"])) == [[0, 1], [3, 4], [2], [5]]


SHARDS = [Shard(0, outer, inner) for outer in (1, 2, 3) for inner in (1, 2, 3, 6)]


@given(st.sampled_from([6, 12, 18, 36]), st.data())
def test_each_element_is_held_once_and_equivalence_is_by_elements(size, data):
    valid = [dist for a in SHARDS for b in SHARDS if not (dist := DistAttr(GRID, [a, b])).problem((size,))]
    first, second = data.draw(st.sampled_from(valid)), data.draw(st.sampled_from(valid))
    held = pieces(size, first)
    assert sorted(index for piece in held for index in piece) == list(range(size))
    assert [local_shape((size,), first, rank) for rank in GRID.ranks] == [(len(piece),) for piece in held]
    assert equivalent((size,), first, second) == (held == pieces(size, second))


@pytest.mark.parametrize(
    "placement", [Replicate(), Partial(), Partial("max"), Shard(-1), Shard(1, 3, 8), Shard(0, inner=2)]
)
def test_placements_have_a_text_form(placement):
    assert parse_placement(str(placement)) == placement


def test_meshes_have_a_text_form_groups_and_parts():
    assert ProcessMesh.parse(repr(GRID)) == pickle.loads(pickle.dumps(GRID)) == GRID
    assert (GRID.group(2, ["dp"]), GRID.groups(["mp"])) == ((1, 2), [(3, 1), (0, 2)])
    assert GRID.narrowed_axes(GRID.select("dp", 1)) == GRID.narrowed_axes(ProcessMesh([0, 2], ["mp"])) == ("dp",)
    assert GRID.narrowed_axes(ProcessMesh([2, 0], ["mp"])) is None


@pytest.mark.parametrize("spec", [[None, "mp"], [Replicate(), Shard(-1)], ["Replicate()", "Shard(1)"]])
def test_the_spellings_of_a_spec_agree(spec):
    assert resolve_spec(spec, GRID, (4, 4)) == {"dp": Replicate(), "mp": Shard(1)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ProcessMesh([[0, 1], [2]], ["a", "b"]), "ragged"),
        (lambda: ProcessMesh([0, 0], ["a"]), "repeats a rank"),
        (lambda: ProcessMesh([0, -1], ["a"]), "not a grid of ranks"),
        (lambda: ProcessMesh([[0, 1]], ["a", "a"]), "one name of its own"),
        (lambda: Partial("mean"), "no reduction 'mean'"),
        (lambda: Shard(0, outer=0), "at least 1"),
        (lambda: resolve_spec(["mp", "mp"], GRID, (4, 4)), "twice"),
        (lambda: resolve_spec([Shard(2), Replicate()], GRID, (4, 4)), "lacks"),
        (lambda: resolve_spec([Shard(0, outer=3), Replicate()], GRID, (4,)), "does not divide"),
        (lambda: resolve_spec([Shard(0), Shard(0, inner=2)], GRID, (8,)), "overlap"),
        (lambda: resolve_spec([Partial(), Partial("max")], GRID, (8,)), "do not commute"),
    ],
)
def test_bad_layouts_are_refused(make, message):
    with pytest.raises(LayoutError, match=message):
        make()
