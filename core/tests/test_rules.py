"""Every rule, under every split it allows, forward and backward, on four ranks with short and empty pieces."""

import pytest
import torch
import torch.nn.functional as F

from meshpass.ops import BUILTIN_RECORDS
from meshpass.plugin import Rule, hookimpl
from meshpass.testing import check_rules, only_plugins

aten = torch.ops.aten
generator = torch.Generator().manual_seed(0)


def x(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def ids(high, *shape):
    return torch.randint(high, shape, generator=generator)


def mask(*shape):
    return ids(2, *shape).bool()


def each(*functions):
    return lambda *tensors: [function(*tensors) for function in functions]


def spatial(dims):
    """The pooling and resampling ops over `dims` trailing dims."""

    def op(name):
        return getattr(F, f"{name}{dims}d")

    modes = ["nearest", ["linear", "bilinear", "trilinear"][dims - 1], *["bicubic"] * (dims == 2)]
    pools = f"max_pool{dims}d max_pool{dims}d_with_indices avg_pool{dims}d adaptive_avg_pool{dims}d adaptive_max_pool{dims}d"
    return (
        pools + "".join(f" upsample_{mode}{dims}d" for mode in modes),
        each(
            *(
                lambda a, name=name: op(name)(a, 2)
                for name in ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")
            ),
            lambda a: op("max_pool")(a, 2, return_indices=True),
            *(lambda a, mode=mode: F.interpolate(a, scale_factor=2, mode=mode) for mode in modes),
        ),
        x(5, 3, *[4] * dims),
    )


def convolutions(dims):
    forward, transposed = getattr(F, f"conv{dims}d"), getattr(F, f"conv_transpose{dims}d")
    return (
        f"conv{dims}d conv_transpose{dims}d",
        lambda a, w, b: [forward(a, w, b, padding=1), transposed(a, w.transpose(0, 1), b)],
        *(x(5, 3, *[3] * dims), x(5, 3, *[2] * dims), x(5)),
    )


ACTIVATIONS = "relu6 selu celu elu mish hardswish hardsigmoid hardtanh softplus leaky_relu gelu silu"
sdpa = F.scaled_dot_product_attention

# The op kinds that a case must split, the function, and its arguments.
CASES = [
    ("add sub rsub mul div true_divide", each(torch.add, torch.sub, torch.rsub, torch.mul, torch.div, torch.true_divide), x(5, 3), x(3)),
    ("add mul div rsub", lambda a: [a + 10, a * 3, a / 2, 1 - a, torch.div(a, 0.3, rounding_mode="floor")], x(5, 3)),
    ("neg detach _to_copy", lambda a: [-a, a.detach() * a, a.long(), a.long().double()], 3 * x(5, 3)),
    ("relu abs clamp clip square exp pow", each(torch.relu, torch.abs, lambda a: a.clamp(0, 1), lambda a: a.clip(0, 1), torch.square, torch.exp, lambda a: a**3), x(5, 3)),
    (ACTIVATIONS + " log_sigmoid threshold", each(*(getattr(F, name) for name in ACTIVATIONS.split()), F.logsigmoid, lambda a: F.threshold(a, 0.1, 2)), x(5)),
    ("where masked_fill", lambda a, b, m: [torch.where(m, a, b), a.masked_fill(m, 2)], x(5, 3), x(5, 1), mask(3)),
    ("__and__ __or__ __xor__ floor_divide", lambda m, n, i: [m & n, m | n, m ^ n, i // 2], mask(5, 3), mask(3), ids(9, 5)),
    ("isclose isfinite", lambda a, b: [torch.isclose(a, b, atol=1), a.isfinite()], x(5, 3), x(3)),
    ("full", lambda a: a + torch.full((5, 3), 2.0, dtype=a.dtype), x(3)),
    ("prelu", F.prelu, x(5, 3, 2), x(3)),
    ("linear", F.linear, x(5, 2, 6), x(3, 6), x(3)),
    ("linear", F.linear, x(5), x(3, 5)),
    ("matmul", torch.matmul, x(5, 1, 3, 2), x(3, 2, 5)),
    ("matmul", lambda a, v, w: [a @ v, w @ a, v @ v], x(2, 5, 3), x(3), x(5)),
    ("mm mv dot bmm", lambda a, b, v: [a[0].mm(b[0]), a[0].mv(v), v.dot(v), a.bmm(b)], x(3, 2, 5), x(3, 5, 3), x(5)),
    ("addmm baddbmm", lambda c, a, b: [torch.addmm(c[0, 0], a[0], b[0], beta=2), torch.baddbmm(c, a, b)], x(1, 2, 3), x(3, 2, 5), x(3, 5, 3)),
    ("einsum", lambda a, b: [torch.einsum("bik,bkj->bij", a, b), torch.einsum("...k,...kj->j", a[:, 0], b)], x(3, 2, 5), x(3, 5, 3)),
    *(convolutions(dims) for dims in (1, 2, 3)),
    ("conv2d", lambda a, w: F.conv2d(a, w, groups=2), x(5, 4, 3, 3), x(6, 2, 2, 2)),
    ("convolution", lambda a, w, b: torch.convolution(a, w, b, [1], [0], [1], False, [0], 1), x(5, 3, 4), x(2, 3, 2), x(2)),
    ("scaled_dot_product_attention", lambda q, k, v: sdpa(q, k, v, is_causal=True), x(5, 3, 4, 2), x(5, 3, 4, 2), x(5, 3, 4, 2)),
    ("scaled_dot_product_attention", sdpa, x(2, 3, 5, 2), x(2, 3, 4, 2), x(2, 3, 4, 2), x(1, 3, 5, 4)),
    ("scaled_dot_product_attention", lambda q, k, v: sdpa(q, k, v, enable_gqa=True), x(2, 6, 3, 2), x(2, 2, 3, 2), x(2, 2, 3, 2)),
    ("sum", lambda a: [a.sum(), a.sum(1), a.sum((0, 2), keepdim=True), (a > 0).sum(0), a.mean(-1)], x(5, 3, 2)),
    ("amax amin max min", lambda a, b: [a.detach().amax(0), a.detach().amin(), a.detach().max(), a.min(1), torch.max(a, b)], x(5, 3), x(3)),
    ("amax amin any all", lambda i, m: [i.amax(0), (-i).amin(0), m.any(0), m.all(0), m.any()], ids(9, 5, 3) - 20, mask(5, 3)),
    ("argmax argmin logsumexp prod", each(*(lambda a, f=f: f(a, 1) for f in (torch.argmax, torch.argmin, torch.logsumexp, torch.prod))), x(5, 3)),
    ("var std var_mean std_mean", each(*(lambda a, f=f: f(a, 1, keepdim=True) for f in (torch.var, torch.std, torch.var_mean, torch.std_mean))), x(5, 3)),
    ("linalg_vector_norm norm cosine_similarity", lambda a, b: [F.normalize(a), aten.norm(a, 2, [1]), F.cosine_similarity(a, b)], x(5, 3), x(5, 3)),
    *(
        (name, lambda a, b, name=name: [getattr(F, name)(a.sigmoid(), b.detach().sigmoid(), reduction=r) for r in ("sum", "none")], x(5, 3), x(5, 3))
        for name in "mse_loss l1_loss smooth_l1_loss huber_loss kl_div soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits".split()
    ),
    ("cross_entropy_loss", lambda a, t, w: F.cross_entropy(a, t, w.detach().exp(), ignore_index=1, label_smoothing=0.1), x(5, 3), ids(3, 5), x(3)),
    ("cross_entropy_loss", lambda a, t, p: [F.cross_entropy(a, t, reduction="none"), F.cross_entropy(a, p.softmax(1))], x(5, 4, 3), ids(4, 5, 3), x(5, 4, 3)),
    ("nll_loss_nd nll_loss nll_loss2d", lambda a, t: [F.nll_loss(a, t), aten.nll_loss(a[..., 0, 0], t[:, 0, 0]), aten.nll_loss2d(a, t)], x(5, 4, 3, 2), ids(4, 5, 3, 2)),
    ("softmax log_softmax _softmax _log_softmax _safe_softmax", lambda a: [aten._safe_softmax(a, 1), a.softmax(1), a.log_softmax(0), aten._softmax(a, 1, False), aten._log_softmax(a, 1, False)], x(5, 3)),
    ("cumsum cumprod logcumsumexp glu", lambda a: [a.cumsum(1), a.cumprod(1), a.logcumsumexp(1), F.glu(a, 1)], x(5, 4)),
    ("sort argsort topk", lambda a: [a.sort(1), a.argsort(0), a.topk(2)], x(5, 3)),
    ("layer_norm rms_norm", lambda a, w, b: [F.layer_norm(a, [4], w, b), F.rms_norm(a, [4], w)], x(5, 3, 4), x(4), x(4)),
    ("group_norm instance_norm", lambda a, w: [F.group_norm(a.transpose(1, 2), 2, w), F.instance_norm(a)], x(5, 3, 4), x(4)),
    *(spatial(dims) for dims in (1, 2, 3)),
    ("tril triu pixel_shuffle pixel_unshuffle", lambda a: [a.tril(), a.triu(1), F.pixel_shuffle(a, 2), F.pixel_unshuffle(a, 2)], x(5, 4, 2, 2)),
    ("reshape", lambda a: [a.reshape(30, 4), a.reshape(5, 2, 3, 1, 4), a.reshape(10, 12), a.reshape(5, 4, 6), a.reshape(3, 40)], x(5, 6, 4)),
    ("permute expand", lambda a: [a.permute(2, 0, 1), a.expand(2, 5, 6, 3)], x(5, 1, 3)),
    ("repeat repeat_interleave", lambda a: [a.repeat(2, 1, 3), a.repeat_interleave(2, 0)], x(5, 3)),
    ("slice select unbind split split_with_sizes", lambda a: [a[:, 1::2], a[2], a.chunk(2, 1), a.split(3, 1), a.split([1, 4])], x(5, 4)),
    ("cat stack", lambda a, b: [torch.cat([a, b, a], 1), torch.stack([a, b], 1)], x(5, 3), x(5, 3)),
    ("slice_scatter select_scatter", lambda a, b: [a.slice_scatter(b, 1, 1, 3), a.select_scatter(b[:, 0], 1, 2)], x(5, 3), x(5, 2)),
    ("pad constant_pad_nd", lambda a: [F.pad(a, (1, 0), value=3), F.pad(a, (1, 1), "reflect"), aten.constant_pad_nd(a, [0, 0, 1, 1])], x(5, 3, 3)),
    ("flip roll", lambda a: [a.flip(0), a.roll(1, 1)], x(5, 3)),
    ("embedding one_hot", lambda w, i: [F.embedding(i, w, padding_idx=0), F.one_hot(i, 7)], x(7, 5), ids(7, 5, 3)),
    ("gather scatter scatter_add", lambda a, i, b: [a.gather(1, i), a.scatter(1, i[:, :1], b[:, :1]), a.scatter_add(1, i, b), a.gather(1, i[:2])], x(5, 3), ids(3, 5, 2), x(5, 2)),
    ("index_select index_add index_copy", lambda a, i, b: [a.index_select(1, i), a.index_add(1, i, b), a.index_copy(1, i, b)], x(5, 4), torch.tensor([3, 0, 1]), x(5, 3)),
    ("index", lambda a, i, j: [a[:, i], a[i, :, j], a[:, i, j]], x(5, 3, 3), ids(3, 5, 1), ids(3, 2)),
    ("gather", lambda a, j: [a[torch.arange(5), j], a[torch.arange(5)[:, None], j[None, :2]]], x(5, 3, 2), ids(6, 5) - 3),
    ("gru rnn_tanh rnn_relu", lambda a, h, *w: [torch.gru(a, h, w, False, 1, 0.0, True, False, False)[0], *(step(a, h, [one[:2] for one in w], False, 1, 0.0, True, False, False)[0] for step in (torch.rnn_tanh, torch.rnn_relu))], x(2, 5, 3), x(1, 5, 2), x(6, 3), x(6, 2)),
    ("lstm", lambda a, h, c, *w: torch.lstm(a, (h, c), w, False, 1, 0.0, True, False, True), x(5, 2, 3), x(1, 5, 2), x(1, 5, 2), x(8, 3), x(8, 2)),
]  # fmt: skip

# These draw random numbers (test_randomness.py), or only the compiler inserts them.
TESTED_ELSEWHERE = "native_dropout bernoulli uniform normal_functional exponential rand_like randn_like randint_like rand randn randint clone"


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case[0].split()[0], marks=[pytest.mark.sweep] * (i % 3 > 0))
        for i, case in enumerate(CASES)
    ],
)
def test_every_split_equals_pytorch(case):
    kinds, function, *tensors = case
    assert check_rules(function, *tensors) >= {f"aten.{kind}" for kind in kinds.split()}


def test_no_rule_goes_untested():
    tested = {f"aten.{kind}" for kinds in (TESTED_ELSEWHERE, *(case[0] for case in CASES)) for kind in kinds.split()}
    assert {
        kind for kind, record in BUILTIN_RECORDS.records.items() if record.rule and kind.startswith("aten.")
    } <= tested


@pytest.mark.parametrize(
    ("kind", "function", "linear"),
    [("aten.softmax", lambda a: a.softmax(1), []), ("aten.relu", torch.relu, [[0]])],
    ids=["splits a dim that must stay whole", "calls a non-linear op linear"],
)
def test_the_checker_catches_a_wrong_rule(kind, function, linear):
    class Wrong:
        @hookimpl
        def meshpass_sharding_rules(self):
            return {kind: lambda op: Rule.of(op, ["ab"], ["ab"], linear=linear)}

    with only_plugins(wrong=Wrong()), pytest.raises(AssertionError, match=kind):
        check_rules(function, x(5, 3))
