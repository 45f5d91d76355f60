"""Attention over spread positions computes what one process does, for each mode, mask and form."""

import pytest
import torch
from context_models import (
    MASKS,
    additive,
    alibi,
    batches,
    by_baddbmm,
    by_einsum,
    by_products,
    capped,
    causal,
    each_token,
    filled,
    in_groups,
    job,
    left_padded,
    local_shapes,
    notes,
    packed,
    padded,
    repeated,
    spelled_out,
    strategy,
    unmasked,
    with_a_sink,
    without_heads,
)

from meshpass import auto
from meshpass.plugin import Role
from meshpass.testing import assert_equals_reference, simulate, this_rank
from meshpass_context import blocks

MODES = ("heads", "gather", "ring")
DATA = batches(13, 13)


def in_each_mode(cases, quick):
    """Each case in each mode. The default suite has a case in the mode that `quick` gives it."""
    return [
        pytest.param(case, mode, marks=() if quick.get(case) == mode else pytest.mark.sweep)
        for case in cases
        for mode in MODES
    ]


def plan_of(make, length, settings):
    return auto.Engine(*make(), strategy=settings).plan(batches(length)[0])


QUICK = {causal: "ring", padded: "heads", packed: "gather", additive: "ring"}


@pytest.mark.parametrize(("mask", "mode"), in_each_mode(MASKS, QUICK))
def test_masks_with_grouped_heads_and_a_length_that_the_ranks_do_not_divide(mask, mode):
    plan = assert_equals_reference(job(mask, key_heads=2, loss=each_token), DATA, strategy(mode, 3), ranks=3)
    assert f"by {'gather, with' if mask is by_products else mode}" in notes(plan)


FORMS = {
    "repeated heads": job(attend=repeated, key_heads=2),
    "no dim of heads": job(attend=without_heads),
    "one head": job(padded, heads=1),
    "one key head": job(key_heads=1),
    "wider values": job(additive, value_width=6, loss=each_token),
    "spelled out": job(attend=spelled_out, key_heads=2),
    "added to masked rows": job(additive, attend=spelled_out, loss=each_token),
    "filled rows": job(left_padded, attend=filled, loss=each_token),
    "einsum": job(packed, attend=by_einsum),
    "baddbmm": job(alibi, attend=by_baddbmm),
    "a dim of groups": job(padded, attend=in_groups, key_heads=2),
}
QUICK_FORMS = {"added to masked rows": "ring", "filled rows": "gather", "einsum": "heads"}


@pytest.mark.parametrize(("form", "mode"), in_each_mode(FORMS, QUICK_FORMS))
def test_forms_of_attention(form, mode):
    plan = assert_equals_reference(FORMS[form], DATA, strategy(mode), ranks=2)
    assert f"by {mode}" in notes(plan) and "scores" not in notes(plan)


@pytest.mark.parametrize("attend", [pytest.param(capped, marks=pytest.mark.sweep), with_a_sink])
def test_scores_that_the_model_changes_are_split_by_rows(attend):
    plan = assert_equals_reference(job(padded, attend=attend), DATA, strategy("ring"), ranks=2)
    assert "a rank's rows" in notes(plan) and not any(shape.count(13) > 1 for shape in local_shapes(plan))


@pytest.mark.parametrize(("source", "mode"), in_each_mode([2, 21], {}))
def test_cross_attention_with_more_ranks_than_heads(source, mode):
    assert_equals_reference(job(unmasked, heads=2), batches(5, 5, source=source), strategy(mode, 4), ranks=4)


@pytest.mark.parametrize(("mask", "mode"), in_each_mode([causal, padded], {}))
def test_a_new_length_in_every_batch(mask, mode):
    assert_equals_reference(job(mask, key_heads=2), batches(13, 8, 9, 10), strategy(mode), ranks=2)


@pytest.mark.sweep
@pytest.mark.parametrize("mode", MODES)
def test_ranks_without_a_position(mode):
    assert_equals_reference(job(loss=each_token), batches(13, 3, 5, 2, 1, 6), strategy(mode, 4), ranks=4)


@pytest.mark.parametrize(("mask", "mode"), in_each_mode([packed, additive], {packed: "ring"}))
def test_many_blocks(mask, mode, monkeypatch):
    monkeypatch.setattr(blocks, "TILE", (2, 3))
    assert_equals_reference(job(mask, loss=each_token), DATA, strategy(mode), ranks=2)


@pytest.mark.sweep
@pytest.mark.parametrize("mode", MODES)
def test_real_ranks(mode):
    make = job(packed, key_heads=2, layers=2)
    assert_equals_reference(make, batches(13, 8, 11), strategy(mode, 3), ranks=3, real=True)


@pytest.mark.parametrize("mode", MODES)
def test_a_rank_holds_no_square_and_keeps_no_whole_sequence(mode):
    """Only ids, flags and position numbers have the whole length, and under `heads` a rank's own heads."""
    program = plan_of(job(packed, layers=2), 37, strategy(mode, 4)).program(0)
    values = [value for op in program.ops for value in op.results if value.dtype is not None]
    assert not any(value.local_shape(0).count(37) > 1 for value in values if not value.producer.record.is_view)
    kept = [v for v in values if v.producer.role is Role.FORWARD and any(u.role is Role.BACKWARD for u in v.users)]
    assert max(torch.Size(value.local_shape(0)).numel() for value in kept) == 2 * 10 * 16


@pytest.mark.parametrize("mode", [pytest.param("gather", marks=pytest.mark.sweep), "ring"])
def test_causal_work_is_balanced(mode, monkeypatch):

    pairs, forward = [0] * 4, blocks.Block.forward

    def counting(block):
        rows, columns = block.query.shape[2], block.key.shape[2]
        pairs[this_rank()] += rows * (rows + 1) // 2 if block.is_causal else rows * columns
        return forward(block)

    monkeypatch.setattr(blocks.Block, "forward", counting)
    simulate(lambda: auto.Engine(*job()(), strategy=strategy(mode, 4)).step(batches(32)[0]), 4)
    assert pairs == [32 * 33 // 2 // 4] * 4


@pytest.mark.parametrize(("heads", "key_heads", "expected"), [(8, 8, "heads"), (1, 1, "gather")])
def test_auto_takes_heads_only_if_there_are_enough(heads, key_heads, expected):
    with torch.device("meta"):
        model, _, optimizer = job(heads=heads, key_heads=key_heads, positions=4096)()
    plan = auto.Engine(model, None, optimizer, strategy=strategy("auto", 4)).plan(batches(4096)[0])
    assert f"by {expected}" in notes(plan)
