"""`sdpa_kernel` decides the kernels of forward and backward. A CPU has two: flash attention and plain math."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from small_jobs import Custom, sgd
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshpass import auto
from meshpass._torch import sdpa_settings
from meshpass.compiler.grouped_heads import _has_grouped_kernel
from meshpass.errors import CompileError
from meshpass.ir.attention import choosing, chosen_backends
from meshpass.testing import assert_equals_reference

MATH, FLASH, EFFICIENT = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
X = torch.randn(2, 2, 5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def attend(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def under(backend, function=attend):
    def call(x):
        with sdpa_kernel(backend):
            return function(x)

    return call


def job(function=attend):
    return lambda: sgd(Custom(lambda model, x: function(model.layer(x)).sin().mean(), layer=nn.Linear(4, 4)))


def flash_calls(action):
    """How often forward and backward of flash attention really run."""
    with torch.profiler.profile() as profiler:
        action()
    names = [event.name for event in profiler.events()]
    return [names.count(f"aten::_scaled_dot_product_flash_attention_for_cpu{part}") for part in ("", "_backward")]


def test_a_choice_around_the_step_counts_and_may_change():
    engine = auto.Engine(*job()())
    for backend, calls in [(None, 1), (MATH, 0), (FLASH, 1), (MATH, 0), (None, 1)]:
        with nullcontext() if backend is None else sdpa_kernel(backend):
            engine.step(X)
            assert flash_calls(lambda: engine.step(X)) == [calls, calls]
    assert engine._stepper.capturer.exports == 3


class Attend(torch.autograd.Function):
    forward = staticmethod(lambda _, x: attend(x))
    backward = staticmethod(lambda _, gradient: gradient)


@pytest.mark.parametrize(
    ("function", "outside", "calls"),
    [
        (lambda x: attend(under(MATH)(x)), None, [1, 1]),
        (lambda x: attend(attend(under(FLASH)(x))), MATH, [1, 1]),
        (under(MATH, auto.per_sample(attend)), None, [0, 0]),
        (under(MATH, Attend.apply), None, [0, 0]),
        pytest.param(
            under(MATH, lambda x: attend(x[:, :, x[0, 0, :, 0] > -9]).sum()), None, [0, 0], marks=pytest.mark.sweep
        ),
    ],
    ids=["one of two", "within another", "island", "autograd.Function", "size from data"],
)
def test_a_choice_inside_forward_counts_for_its_own_ops(function, outside, calls):
    with nullcontext() if outside is None else sdpa_kernel(outside):
        assert_equals_reference(job(function), [(X,)], ranks=1)
        engine = auto.Engine(*job(function)())
        engine.step(X)
        assert flash_calls(lambda: engine.step(X)) == calls


def test_in_the_scripts_own_loop_backward_follows_forward():
    model, _, optimizer = job()()
    model, optimizer = auto.parallelize(model, optimizer)

    def step(backend):
        with sdpa_kernel(backend):
            loss = model(X)
        loss.backward()

    step(FLASH), step(MATH)
    assert [flash_calls(lambda: step(FLASH)), flash_calls(lambda: step(MATH))] == [[1, 1], [0, 0]]


def test_a_choice_that_no_kernel_meets_is_refused_with_its_line():
    engine = auto.Engine(*job()())
    with sdpa_kernel(EFFICIENT), pytest.raises(CompileError, match=r"only EFFICIENT_ATTENTION for .*kernel.py:\d+"):
        engine.step(X)
    assert engine.step(X).isfinite()


def test_a_gpus_choice_can_be_planned_on_a_cpu_and_keeps_repeated_heads_unless_flash_takes_them():
    model = Custom(lambda m, x: attend(m.layer(x)).sum(), layer=nn.Linear(4, 4)).bfloat16()
    engine = auto.Engine(model, None, torch.optim.SGD(model.parameters(), 0.1))
    for backends, groups in ([EFFICIENT], False), ([EFFICIENT, FLASH], False), ([FLASH, EFFICIENT], True):
        with sdpa_kernel(backends, set_priority=True):
            plan = engine.plan(X.bfloat16(), cluster="h100")
        (op,) = plan.global_program.find("aten.scaled_dot_product_attention")
        assert _has_grouped_kernel(op, torch.device("cuda")) == groups and plan.estimate.peak_bytes


def test_choosing_sets_the_order_and_puts_all_back():
    with sdpa_kernel([MATH, FLASH], set_priority=True):
        before = sdpa_settings()
        for backends in (None, ("EFFICIENT_ATTENTION", "MATH"), ("FLASH_ATTENTION",)):
            with choosing(backends):
                assert chosen_backends() == backends
            assert sdpa_settings() == before
