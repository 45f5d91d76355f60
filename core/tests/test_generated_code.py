"""What the generated code leaves out, and what it must not."""

import re

import pytest
import torch
import torch.nn.functional as F
from small_jobs import Custom, batches, job, sgd
from torch import nn, optim

from meshpass import auto
from meshpass.distributed.buffers import flat_runs
from meshpass.testing import assert_equals_reference, only_plugins


def source_of(make, data=None, strategy=None, ranks=1, **options):
    """The set-up and the jobs of a step that equals the reference."""
    with only_plugins():
        plan = assert_equals_reference(make, data or batches(), strategy, ranks=ranks, **options)
    set_up, _, jobs = plan.source(0).partition("\ndef ")
    return set_up, jobs


def calls(name, text):
    return len(re.findall(rf"[ .]{name}\(", text))


def test_small_constants_are_made_once_and_never_overwritten():
    def forward(model, x, y):
        table = torch.arange(4.0, dtype=x.dtype).cos()
        auto.fetch(table, "table")
        return F.mse_loss(model.b(table * model.a.bias + x), y) + torch.arange(2.0**15, dtype=x.dtype).sin().mean()

    set_up, jobs = source_of(job(forward), strategy={"accumulate_steps": 2}, ranks=2)
    assert (calls("cos", set_up), calls("cos", jobs), calls("sin", set_up)) == (1, 0, 0)


def test_what_depends_on_a_buffer_is_not_folded():
    make = job(lambda model, x, y: F.mse_loss(model.b(x * model.scale.cos()), y), scale=lambda: torch.ones(4))
    model, _, optimizer = make()
    engine = auto.Engine(model, None, optimizer)
    engine.step(batches()[0])
    model.scale.fill_(2)
    expected = model(*batches()[0]).item()
    assert engine.step(batches()[0]).item() == pytest.approx(expected, abs=1e-12)


def test_equal_calls_are_shared_views_collapse_and_unused_gradients_are_left_out():
    def forward(model, x, y):
        hidden = model.a(x.erf()) + x.erf()
        return F.mse_loss(model.b(hidden.view(2, 3, 4).view(3, 2, 4)).view(6, 3), y)

    _, jobs = source_of(job(forward))
    assert calls("erf", jobs) == 1
    assert calls("mm", jobs) == 3  # Two weights' gradients and the hidden one's, but not the batch's.
    assert "(2, 3, 4,)" not in jobs and "(3, 2, 4,)" not in jobs


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_results_overwrite_only_operands_that_nothing_else_needs(micro_batches):
    def forward(model, x, y):
        shift = model.a.weight.sum(0).exp()  # Backward reads it.
        hidden = -(model.a(x + 1) + shift).tanh()
        halves = model.a(hidden)
        return F.mse_loss(model.b(hidden * hidden + halves) + (halves[:, :3] + halves[:, 1:]), y)

    data = batches()
    _, jobs = source_of(job(forward), data, {"accumulate_steps": micro_batches})
    assert calls("tanh_", jobs) == 1 and calls("add_", jobs) >= 2
    assert calls("neg", jobs) >= 1
    torch.testing.assert_close(data, batches(), rtol=0, atol=0)


def test_a_norms_gradient_scales_before_it_broadcasts_and_keeps_every_bit():
    def make():
        model = Custom(lambda m, x, y: m.norm(m.a(x)).sin().sum(), a=nn.Linear(4, 6), norm=nn.RMSNorm(6))
        return sgd(model)

    _, jobs = source_of(make)
    assert calls("expand", jobs) == 0 and "1.0)" not in jobs
    x = torch.randn(5, 6)
    model = Custom(lambda m: (F.rms_norm(m.x, (6,)) * x).sum(), x=nn.Parameter(torch.randn(5, 6)))
    expected = model.x.detach() - torch.autograd.grad(model(), model.x)[0]
    wrapped = Custom(lambda m, _: m.inner(), inner=model)
    auto.Engine(wrapped, None, optim.SGD(model.parameters(), 1)).step(x)
    assert torch.equal(model.x, expected)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("padding", [None, 0])
def test_gradients_are_made_in_their_buckets(tied, padding):
    def make():
        model = nn.Sequential(nn.Embedding(5, 4, padding_idx=padding), nn.Tanh(), nn.Linear(4, 5, bias=False))
        model[2].weight = model[0].weight if tied else model[2].weight
        return sgd(model, F.mse_loss)

    generator = torch.Generator().manual_seed(0)
    data = [(torch.randint(5, (4, 2), generator=generator), torch.ones(4, 2, 5).double()) for _ in range(3)]
    _, jobs = source_of(make, data, ranks=2)
    assert (calls("add_rows", jobs), jobs.count("out=")) == (1, 1) and "embedding_dense_backward" not in jobs


def test_only_neighbours_in_one_storage_are_joined():
    flat, other = torch.arange(12.0), torch.arange(4.0).view(2, 2).t()
    tensors = [flat[:4].view(2, 2), flat[4], flat[5:5], flat[6:9], flat[9:], other, flat[:1]]
    runs = flat_runs(tensors)
    assert torch.equal(torch.cat(runs), torch.cat([tensor.flatten() for tensor in tensors]))
    assert [len(run) for run in runs if len(run)] == [5, 6, 4, 1]
