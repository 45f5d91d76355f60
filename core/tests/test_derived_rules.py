"""Rules that nobody wrote: for ATen's other ops, Functions, custom ops, loops over samples, and sorted experts."""

import pytest
import torch
import torch.nn.functional as F
from scripts import assert_trains_alike
from small_jobs import batches, job
from torch import nn

from meshpass.ops import routed
from meshpass.testing import check_rules

DATA = batches(6, 6)
ACCUMULATING = {"accumulate_steps": 2}


def definite(x):
    return x @ x.mT + torch.eye(x.shape[-1], dtype=x.dtype)


FAMILIES = {
    "fft_rfft": lambda x: torch.fft.rfft(x).abs(),
    "fft_fft2": lambda x: torch.fft.fft2(x).real,
    "linalg_cholesky": lambda x: torch.linalg.cholesky(definite(x)),
    "linalg_solve": lambda x: torch.linalg.solve(definite(x), x),
    "linalg_eigvalsh": lambda x: torch.linalg.eigvalsh(definite(x)),
    "grid_sampler": lambda x: F.grid_sample(x[:, None], x[:, None, :, :2].tanh(), align_corners=True),
    "cdist": lambda x: torch.cdist(x, x + 1),
    "tile": lambda x: x.tile(2, 1, 2),
    "unfold": lambda x: x.unfold(2, 2, 1),
    "diff": lambda x: x.diff(dim=1),
    "polar": lambda x: torch.polar(x.abs(), x).imag,
    "diag_embed": torch.diag_embed,
    "nansum": torch.nansum,
    "scatter_reduce": lambda x: x.scatter_reduce(2, (x > 0).long(), x * 2, "prod"),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_every_split_of_a_derived_rule_equals_pytorch(name):
    x = torch.randn(5, 3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert f"aten.{name}" in check_rules(FAMILIES[name], x, ranks=2)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_both_kernels_of_a_routed_product_equal_one_product_for_each_row(is_grouped, monkeypatch):
    monkeypatch.setattr(routed, "_has_grouped_kernel", lambda *_: is_grouped)
    generator, choices = torch.Generator().manual_seed(0), torch.tensor([3, 0, 0, 1, 3, 1, 0, 0])
    rows, weights, seed = (torch.randn(shape, generator=generator) for shape in ((8, 8), (4, 8, 16), (8, 16)))
    expected = (rows[:, None] @ weights.requires_grad_()[choices])[:, 0]
    torch.testing.assert_close(torch.ops.meshpass.routed_product(rows, weights.detach(), choices), expected)
    gradient = torch.ops.meshpass.routed_outer(rows, seed, choices, weights.detach())
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, weights, seed)[0])


def through(middle):
    return job(lambda self, x, y: F.mse_loss(self.b(middle(self.a(x))), y))


class Gelu(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight.T * 0.5, x.T @ gradient


class ClipsByNorm(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, gradient: gradient / gradient.norm().clamp(min=10))


class Rescales(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x / 2 if x.device.type == "cpu" and x.abs().max() > 1e3 else x * 1)
    backward = staticmethod(lambda context, gradient: gradient)


@torch.library.custom_op("derived::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda context, gradient: 3 * context.saved_tensors[0] ** 2 * gradient,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

ALONE = {
    "custom op": cube,
    "triu": torch.triu,
    "two views": lambda x: (lambda both: both[: len(x)] * both[len(x) :])(torch.cat([x, x * 2]).tanh()),
    "stack of a loop": lambda x: torch.stack([row.log_softmax(-1) * row.sum() for row in x]),
    "loop by index": lambda x: torch.cat([x[i : i + 1].tanh() + (x * 2)[i] for i in range(len(x))]),
    "learned token": lambda x: x + x.new_ones(1, 4).repeat(len(x), 1),
}


@pytest.mark.parametrize("name", ALONE)
def test_code_that_treats_samples_alone_gathers_nothing_and_accumulates_exactly(name):
    assert_trains_alike(through(ALONE[name]), DATA, ACCUMULATING)


def test_a_sum_of_losses_from_a_loop_gathers_nothing():
    def forward(self, x, y):
        return sum(F.mse_loss(self.b(row), target) for row, target in zip(self.a(x), y, strict=True)) / len(x)

    assert_trains_alike(job(forward), DATA, ACCUMULATING)


def test_a_function_with_a_weight_stays_on_its_ranks_samples_at_any_size():
    def forward(self, x, y):
        return F.mse_loss(self.b(Gelu.apply(self.a(x), self.a.weight)), y)

    assert len(assert_trains_alike(job(forward), batches(6, 8, 7, 10, 12), ACCUMULATING).plans) == 3


MIXING = {
    "backward": ClipsByNorm.apply,
    "only large values": Rescales.apply,
    "fft along samples": lambda x: torch.fft.fft(x, dim=0).real,
    "loop by number": lambda x: torch.stack([row * i for i, row in enumerate(x)]),
    "loop in reverse": lambda x: torch.stack([row.tanh() for row in x.unbind()[::-1]]),
}


@pytest.mark.parametrize("name", MIXING)
def test_code_that_mixes_samples_is_gathered_and_the_warning_gives_its_share(name):
    assert_trains_alike(through(MIXING[name]), DATA, warns="of a step's time, and")


@torch.library.custom_op("derived::grouped_mm", mutates_args=())
def grouped_mm(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return torch.cat([part @ weight for part, weight in zip(rows.tensor_split(ends[:-1].long()), weights, strict=True)])


grouped_mm.register_fake(lambda rows, weights, ends: rows.new_empty(rows.shape[0], weights.shape[2]))


@pytest.mark.parametrize("unsort", ["index_copy", "argsort", "index_add"])
def test_experts_on_sorted_tokens_gather_nothing(unsort):
    def forward(self, x, y):
        gates, choices = self.b(x).softmax(-1).topk(2)
        keys, order = choices.flatten().sort()
        rows = self.a(x)[order // 2]
        if torch.compiler.is_compiling():
            rows = grouped_mm(rows, self.experts, torch.histc(keys.double(), 3, 0, 2).cumsum(0))
        else:
            rows = (rows[:, None] @ self.experts[keys])[:, 0]
        rows = rows.tanh() * gates.flatten()[order, None]
        if unsort == "index_add":
            return F.mse_loss(self.b(torch.zeros_like(x).index_add(0, order // 2, rows)), y)
        rows = rows[order.argsort()] if unsort == "argsort" else torch.empty_like(rows).index_copy_(0, order, rows)
        return F.mse_loss(self.b(rows.view(-1, 2, 4).sum(1)), y)

    assert_trains_alike(job(forward, experts=lambda: nn.Parameter(torch.randn(3, 4, 4))), DATA, ACCUMULATING)


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_recurrent_layers_gather_nothing(layer):
    def forward(self, x, y):
        return F.mse_loss(self.b(self.rnn(torch.stack([x, self.a(x)]))[0][-1]), y)

    assert_trains_alike(job(forward, rnn=lambda: layer(4, 4, 2)), DATA, ACCUMULATING)


class PadsToEight(torch.autograd.Function):
    forward = staticmethod(lambda context, x: F.pad(x, (0, 0, 0, -x.shape[1] % 8))[:, :16])
    backward = staticmethod(lambda context, gradient: None)


def test_a_function_whose_sizes_jump_stays_static():
    data = [(torch.randn(2, length, 4, dtype=torch.float64),) for length in (2, 3, 11, 30)]
    assert_trains_alike(job(lambda self, x: self.a(PadsToEight.apply(x)).square().mean()), data)
