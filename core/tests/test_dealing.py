"""Dealing samples by their work."""

from itertools import accumulate, pairwise

from hypothesis import given
from hypothesis import strategies as st

from meshpass.engine.dealing import deal


def loads(order, work, sizes):
    return [sum(work[i] for i in order[a:b]) for a, b in pairwise(accumulate(sizes, initial=0))]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6).filter(any), st.randoms(use_true_random=False))
def test_every_sample_is_dealt_once(sizes, draw):
    work = [draw.randint(0, 99) for _ in range(sum(sizes))]
    assert sorted(deal(work, sizes)) == list(range(len(work)))


def test_a_swap_mends_what_dealing_the_heaviest_first_leaves():
    work = [8, 7, 6, 5, 4, 0]
    assert loads(deal(work, [3, 3]), work, [3, 3]) == [15, 15]
