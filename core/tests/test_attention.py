"""Masks and repeated heads become `is_causal` and `enable_gqa` where that is the same, and only there."""

import sys

import pytest
import torch
import torch.nn.functional as F
from small_jobs import Custom, sgd
from torch import nn

from meshpass import auto
from meshpass.capture import masks
from meshpass.compiler.grouped_heads import _has_grouped_kernel
from meshpass.testing import assert_equals_reference

ATTENTION = "aten.scaled_dot_product_attention"
LENGTH = 6
DATA = [(torch.randn(4, LENGTH, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)),)]


def distance(x):
    positions = torch.arange(x.shape[1])
    return positions[:, None] - positions


def same_sequence(positions):
    sequence = (positions == 0).cumsum(-1)
    return (sequence[:, :, None] == sequence[:, None, :])[:, None]


def additive(visible, hidden):
    return torch.zeros(visible.shape, dtype=torch.float64).masked_fill(~visible, hidden)


MASKS = {
    "comparison": ("causal", lambda m, x: distance(x) >= 0),
    "triangle": ("causal", lambda m, x: torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()[None, None]),
    "infinities": ("causal", lambda m, x: x.new_full((LENGTH, LENGTH), -torch.inf).triu(1)),
    "lowest number": ("causal", lambda m, x: additive(distance(x) >= 0, torch.finfo(x.dtype).min)),
    "wide window": ("causal", lambda m, x: (distance(x) >= 0) & (distance(x) < LENGTH)),
    "one sequence": ("causal", lambda m, x: (distance(x) >= 0) & same_sequence(torch.arange(LENGTH).expand(4, -1))),
    "all true": ("open", lambda m, x: (torch.arange(LENGTH) >= 0).expand(4, 1, LENGTH, -1)),
    "window that bites": ("kept", lambda m, x: (distance(x) >= 0) & (distance(x) < LENGTH - 1)),
    "one step ahead": ("kept", lambda m, x: torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(1)),
    "prefix": ("kept", lambda m, x: (distance(x) >= 0) | (torch.arange(LENGTH) < 2)),
    "packed": ("kept", lambda m, x: (distance(x) >= 0) & same_sequence(torch.arange(LENGTH)[None] % 4)),
    "last sample differs": ("kept", lambda m, x: distance(x) >= -(torch.arange(4) // 3).view(4, 1, 1, 1)),
    "penalty": ("kept", lambda m, x: additive(distance(x) >= 0, -5.0)),
    "slopes": ("kept", lambda m, x: additive(distance(x) >= 0, -torch.inf) - distance(x)),
    "padding": ("kept", lambda m, x: (distance(x) >= 0) & (x[:, None, None, :, 0] > -100)),
    "buffer": ("kept", lambda m, x: m.triangle),
    "random": ("kept", lambda m, x: (distance(x) >= 0) & (torch.rand(LENGTH, LENGTH) < 2)),
}


def attending(mask=lambda m, x: None, repeat=lambda part, _: part, heads=2, kv_heads=2):
    def forward(model, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 2)).transpose(1, 2) for layer in (model.q, model.k, model.v))
        k, v = (repeat(part, heads // kv_heads) for part in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask(model, x)).sin().mean()

    def make():
        layers = {name: nn.Linear(4, 2 * n) for name, n in zip("qkv", (heads, kv_heads, kv_heads), strict=True)}
        return sgd(Custom(forward, triangle=torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(), **layers))

    return make


def form_of(op):
    return "kept" if op["attn_mask"] is not None else "causal" if op["is_causal"] else "open"


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_goes_only_if_it_is_known_to_be_causal_or_open(name, monkeypatch):
    monkeypatch.setattr(masks, "_BLOCK", 4 * LENGTH)
    expected, mask = MASKS[name]
    (op,) = assert_equals_reference(attending(mask), DATA, ranks=1).global_program.find(ATTENTION)
    assert form_of(op) == expected


def test_a_window_is_judged_anew_for_each_length():
    engine = auto.Engine(*attending(MASKS["wide window"][1])())
    plans = [engine.plan(torch.zeros(2, length, 4, dtype=torch.float64)) for length in (4, 5, 7, 6)]
    assert [form_of(*plan.global_program.find(ATTENTION)) for plan in plans] == ["causal", "causal", "kept", "causal"]


def test_a_mask_too_large_to_hold_is_proved_in_blocks_or_else_kept(monkeypatch):
    monkeypatch.setattr(masks, "_LARGEST_WHOLE", 4 * LENGTH)
    turned = attending(lambda m, x: (distance(x) <= 0).T)
    plans = [auto.Engine(*make()).plan(DATA[0]) for make in (attending(MASKS["one sequence"][1]), turned)]
    assert [form_of(*plan.global_program.find(ATTENTION)) for plan in plans] == ["causal", "kept"]


def keys_and_queries(x):
    positions = torch.arange(x.shape[1])
    return positions, positions[:, None]


BANDS = {
    "up to": ("causal", lambda k, q: k <= q),
    "mirrored": ("causal", lambda k, q: q + 1 > k),
    "before": ("kept", lambda k, q: k < q),
    "from": ("kept", lambda k, q: k >= q),
    "all": ("open", lambda k, q: k < q + LENGTH),
    "wide window": ("causal", lambda k, q: (k <= q) & (k > q - LENGTH)),
    "window": ("kept", lambda k, q: (k <= q) & (k > q - LENGTH + 1)),
    "one document": ("causal", lambda k, q: (k // LENGTH == q // LENGTH).tril()),
    "two documents": ("kept", lambda k, q: (k // 4 == q // 4).tril()),
}


@pytest.mark.parametrize("name", BANDS)
def test_a_comparison_of_positions_is_judged_without_computing_a_row(name, monkeypatch):
    monkeypatch.delattr(masks._Evaluator, "block")
    expected, mask = BANDS[name]
    plan = auto.Engine(*attending(lambda m, x: mask(*keys_and_queries(x)))()).plan(DATA[0])
    assert form_of(*plan.global_program.find(ATTENTION)) == expected


def expanded(part, copies):
    return part[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2)


@pytest.mark.parametrize(
    ("repeat", "kv_heads", "taken"),
    [
        (expanded, 2, 2),
        (expanded, 1, 1),
        (lambda part, copies: part.repeat_interleave(copies, dim=1), 2, 2),
        (lambda part, copies: part.repeat(1, copies, 1, 1), 2, 4),
        (lambda part, copies: part[:, None].expand(-1, copies, -1, -1, -1).flatten(1, 2), 2, 4),
        (lambda part, copies: part[:, :, None].expand(-1, -1, copies, -1, -1).reshape(4, 4, 6, 2) * 2, 2, 4),
    ],
    ids=["expanded", "single", "interleaved", "tiled", "tiled by expanding", "changed afterwards"],
)
def test_heads_are_grouped_only_if_neighbours_share_them(repeat, kv_heads, taken):
    make = attending(MASKS["padding"][1], repeat, 4, kv_heads)
    (op,) = assert_equals_reference(make, DATA, ranks=2).global_program.find(ATTENTION)
    assert (op["key"].shape[1], op["value"].shape[1], op["enable_gqa"]) == (taken, taken, taken < 4)


@pytest.mark.parametrize(("ranks", "heads", "taken"), [(2, 4, 2), (4, 8, 4), (4, 4, 4), (3, 6, 6)])
def test_split_queries_keep_the_fewest_copies_that_leave_them_in_place(ranks, heads, taken):
    strategy = {"mesh": {"mp": ranks}, "annotate": {"q.weight": ["mp", None], "q.bias": ["mp"]}}
    plan = assert_equals_reference(attending(repeat=expanded, heads=heads), DATA, strategy, ranks=ranks)
    (op,) = plan.program(0).find(ATTENTION)
    assert (op["key"].shape[1], op["query"].local_shape(0)[1]) == (taken, heads // ranks)


def test_on_cuda_heads_are_grouped_only_for_flash_attention():
    def grouped(dtype, mask):
        model, loss, optimizer = attending(mask)()
        plan = auto.Engine(model.to(dtype), loss, optimizer).plan(DATA[0][0].to(dtype))
        return _has_grouped_kernel(*plan.global_program.find(ATTENTION), torch.device("cuda"))

    causal, padded = MASKS["comparison"][1], MASKS["padding"][1]
    assert grouped(torch.bfloat16, causal)
    assert not grouped(torch.float32, causal) and not grouped(torch.bfloat16, padded)


def test_a_kernel_that_needs_it_gets_its_gradient_in_the_layout_of_its_result(monkeypatch):
    """cuDNN's is the one. The CPU's stands in for it."""

    def forward(model, x):
        heads = model.a(x).unflatten(-1, (2, 2)).transpose(1, 2)
        return (F.scaled_dot_product_attention(heads, heads, heads).flatten(1).sin()).sum()

    def copies():
        monkeypatch.setattr(tracing, "_traces", type(tracing._traces)())
        plan = assert_equals_reference(lambda: sgd(Custom(forward, a=nn.Linear(4, 4)), None), DATA, ranks=1)
        return plan.source(0).count("copy_(")

    tracing, kernel = sys.modules["meshpass.ops.trace"], torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    before = copies()
    monkeypatch.setattr(tracing, "_ONE_GRADIENT_LAYOUT", {kernel.default})
    assert copies() == before + 1
