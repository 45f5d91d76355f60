"""Strides, the order of arguments and torch's own checks survive capture, and failures say whose they are."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from scripts import assert_same_script, train
from small_jobs import batch, batches, job, mlp, sgd
from torch import nn
from torch.export import ExportedProgram

from meshpass import auto
from meshpass.testing import assert_equals_reference, only_plugins, simulate, this_rank


def in_memory_order(x):
    """What a kernel that takes a pointer would see."""
    raw = (ctypes.c_double * x.numel()).from_address(x.data_ptr())
    return torch.frombuffer(raw, dtype=torch.float64).clone().view(x.shape)


class Walks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return in_memory_order(x if not x.is_meta else None)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@torch.library.custom_op("meshpass_tests::walks", mutates_args=())
def walks(x: torch.Tensor) -> torch.Tensor:
    return in_memory_order(x)


walks.register_fake(lambda x: x.new_empty(x.shape))
walks.register_autograd(lambda ctx, gradient: gradient)


@pytest.mark.parametrize("kernel", [Walks.apply, walks], ids=["function", "custom op"])
@pytest.mark.parametrize("lay_out", [torch.Tensor.contiguous, lambda x: x], ids=["contiguous", "transposed"])
def test_a_foreign_kernel_gets_plain_pytorchs_strides(kernel, lay_out):
    def forward(model, x, y):
        return F.mse_loss(model.b(kernel(lay_out(model.a(x).view(-1, 2, 2).transpose(1, 2))).flatten(1)), y)

    assert_equals_reference(job(forward), batches(), ranks=2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_sample_that_passes_for_channels_last(ranks):
    def forward(model, x, y):
        return (model.norm(model.a(x).transpose(1, 2).reshape(len(x), 4, 2, 3)).square() * y).sum()

    data = [(torch.randn(ranks, 6, 4).double(), torch.randn(ranks, 4, 2, 3).double())] * 3
    assert_equals_reference(job(forward, norm=lambda: nn.GroupNorm(2, 4)), data, ranks=ranks)


def test_the_keys_of_a_batch_keep_their_order():
    def script(make_engine):
        engine = make_engine(*job(lambda m, **d: m.a(torch.cat(list(d.values()), 1)).square().mean())())
        pairs = [(x[:, :1], x[:, 1:]) for x, _ in batches()]
        return train(engine, data=[{"z": z, "a": a} for z, a in pairs] + [{"a": a, "z": z} for z, a in pairs])

    assert_same_script(script)


def asserts(model, x, labels):
    torch._assert_async((labels < 3).all(), "Class values must be smaller")
    return model.b(x).square().sum()


def factorises(model, x, labels):
    return model.b(x).sum() * torch.linalg.cholesky(torch.diag(3 - labels.double())).sum()


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x, labels: (m.b(x) * F.one_hot(labels, 3)).sum(), "Class values must be smaller"),
        (asserts, "Class values must be smaller"),
        (factorises, "not positive-definite"),
    ],
    ids=["one_hot", "assert", "cholesky"],
)
def test_torchs_checks_of_values_still_raise(forward, message, micro_batches):
    def run(top):
        engine = auto.Engine(*job(forward)(), strategy={"accumulate_steps": micro_batches})
        return engine.step((batch(4)[0], torch.tensor([0, 1, 2, top])))

    assert simulate(run, 2, [2])[0].isfinite()
    with pytest.raises(RuntimeError, match=message):
        simulate(run, 2, [3])


@pytest.mark.parametrize("writes", [False, True])
def test_a_fresh_constant_and_uneven_chunks_need_no_second_trace(writes, monkeypatch):
    class Cached(nn.Linear):
        def forward(self, x):
            first, *_, last = torch.cat([torch.tensor([]), super().forward(x)], 0).chunk(3, dim=-1)
            shift = torch.tensor([1.0, 2.0, 3.0])
            return first * last + (shift.mul_(2) if writes else shift)

    def make():
        model = Cached(4, 7).double()
        return model, F.mse_loss, torch.optim.SGD(model.parameters(), 0.1)

    traces, trace = [], ExportedProgram.run_decompositions
    monkeypatch.setattr(ExportedProgram, "run_decompositions", lambda *args: traces.append(1) or trace(*args))
    data = [(torch.randn(rows, 4).double(), torch.randn(rows, 3).double()) for rows in (4, 6, 8)]
    assert_equals_reference(make, data, ranks=2)
    assert bool(traces) == writes


def test_byte_labels():
    data = [(x, torch.tensor([0, 1, 2, 2, 1, 0], dtype=torch.uint8)) for x, _ in batches()]
    assert_equals_reference(lambda: sgd(mlp(), nn.CrossEntropyLoss()), data, ranks=2)


@pytest.mark.parametrize("ranks", [8, 128])
def test_the_error_of_a_half_precision_sum_does_not_grow_with_the_ranks(ranks):
    x = (1 + torch.rand(ranks, 4, generator=torch.Generator().manual_seed(0))).bfloat16()

    def run():
        model = nn.Linear(4, 1, bias=False).bfloat16()
        nn.init.zeros_(model.weight)
        auto.Engine(model, lambda out, _: out.sum(), torch.optim.SGD(model.parameters(), 1)).step((x, x))
        return model.weight.detach()[0]

    assert torch.equal(simulate(run, ranks)[0], -x.float().sum(0).bfloat16())


def test_the_gradient_norm_has_the_same_bits_on_ranks_that_round_differently():
    def run():
        torch.set_num_threads(1 + this_rank())
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(33, 777), nn.Linear(777, 251))
        engine = auto.Engine(model, F.mse_loss, torch.optim.SGD(model.parameters(), 0.1))
        data = [(torch.randn(8, 33), torch.randn(8, 251)) for _ in range(12)]
        return [(engine.step(one), engine.logs["grad_norm"].item())[1] for one in data]

    with only_plugins():
        first, second = auto.launch(run, 2)
    assert first == second


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (torch.zeros(6), "expected .*Long"),
        (torch.zeros(5, dtype=torch.int64), r"batch_size \(6\) to match target batch_size \(5\)"),
        (torch.zeros(6, 2, dtype=torch.int64), "multi-target not supported"),
    ],
    ids=["dtype", "length", "rank"],
)
@pytest.mark.parametrize("loss", [F.cross_entropy, nn.CrossEntropyLoss()], ids=["function", "module"])
def test_wrong_labels_get_torchs_error_and_the_loss_is_named(labels, message, loss):
    with pytest.raises(
        auto.CaptureError, match=rf"^\w+Error: .*{message}.*\n.*in the loss [cC]ross_?[eE]ntropy"
    ) as caught:
        auto.Engine(*sgd(mlp(), loss)).step((batch()[0], labels))
    assert "<string>" not in str(caught.value) and "Function" not in str(caught.value)


@pytest.mark.parametrize(
    ("forward", "start"),
    [
        (lambda m, x: x, "TypeError: .*takes 2 positional arguments"),
        (lambda m, x, y: m.missing, "AttributeError: .*missing"),
        (lambda m, x, y: m.a(y), "RuntimeError: mat1 and mat2 shapes cannot be multiplied"),
    ],
    ids=["arguments", "attribute", "shapes"],
)
def test_the_users_error_comes_first_and_without_advice(forward, start):
    with pytest.raises(auto.CaptureError, match=f"^{start}") as caught:
        auto.Engine(*job(forward)()).step(batch())
    assert "autograd.Function" not in str(caught.value) and "per_sample" not in str(caught.value)


def test_code_that_reads_raw_memory_runs_on_real_tensors():
    assert_equals_reference(job(lambda m, x, y: (m.a(x) * in_memory_order(x).sum()).sum()), batches(), ranks=1)
