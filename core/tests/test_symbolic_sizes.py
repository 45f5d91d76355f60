"""One program for every size, once a size has varied."""

import gc
import sys
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scripts import assert_trains_alike
from small_jobs import Custom, job, sgd
from torch import nn

from meshpass import auto
from meshpass.layout.symbolic import Symbols, at, common_divisor
from meshpass.plugin import PrePass, hookimpl, typical
from meshpass.testing import only_plugins


def sequences(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        tuple(torch.randn(*shape, width, dtype=torch.float64, generator=generator) for width in (4, 3))
        for shape in shapes
    ]


def attends(self, x, y):
    length = x.shape[1]
    hidden = self.a(x) + torch.arange(length, dtype=x.dtype)[:, None] / length
    heads = hidden.unflatten(2, (2, 2)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, torch.ones(length, length, dtype=torch.bool).tril())
    return F.mse_loss(self.b(mixed.transpose(1, 2).flatten(2))[:, :-1].flatten(0, 1), y[:, 1:].flatten(0, 1))


@given(st.integers(1, 40), st.integers(1, 40))
def test_formulas_compute_what_ints_do(rows, length):
    symbols = Symbols()
    b, n = symbols.new("b", 6), symbols.new("n", 9)

    def formulas(b, n):
        return [b * n // n, (b * n - b) // b, (n + 3) // 2, b * n % 4, 12 * n // (3 * n), -(-b // 2), b / n, 2.5 * n]

    assert at(formulas(b, n), {"b": rows, "n": length}) == pytest.approx(formulas(rows, length))
    assert symbols.hold({"b": rows, "n": length}) and common_divisor(6 * b * n, 4 * b * (n + 1)) is 2 * b


def test_ordering_a_size_or_taking_its_value_limits_the_program():
    symbols = Symbols()
    n = symbols.new("n", 9)
    assert typical(2 * n) == 18 and n != 9 and symbols.hold({"n": 100})
    assert n < 20 and symbols.hold({"n": 19}) and not symbols.hold({"n": 20})
    assert len(range(n)) == 9 and symbols.pinned == {"n"} and not symbols.hold({"n": 10})


@pytest.mark.parametrize("strategy", [{}, {"accumulate_steps": 2}])
def test_new_lengths_and_batch_sizes_compile_nothing(strategy):
    data = sequences((6, 5), (8, 7), (5, 4), (9, 11), (4, 3), (7, 30))
    stepper = assert_trains_alike(job(attends), data, strategy)
    assert len(stepper.plans) == 2
    assert "is_causal=True" in str(stepper._adopted.plan.global_program)


def test_new_lengths_on_real_ranks():
    assert_trains_alike(job(attends), sequences((6, 5), (3, 7), (5, 4)), real=True)


def test_a_rank_with_no_sample_gets_a_static_program():
    data = sequences((8, 5), (12, 7), (2, 4), (1, 3), (8, 9))
    assert len(assert_trains_alike(job(attends), data, ranks=4).plans) == 4


def test_a_short_last_batch_stays_static():
    stepper = assert_trains_alike(job(attends), sequences((6, 5), (3, 5)))
    assert not stepper._adopted.plan.compiled.form.is_symbolic


def test_new_image_sizes_compile_nothing():
    def forward(self, x, y):
        down = self.norm(self.down(x)).relu()
        return F.cross_entropy(self.head((down + F.max_pool2d(self.skip(x), 3, 2, 1)).mean((2, 3))), y)

    def make():
        layers = {"down": nn.Conv2d(2, 3, 3, 2, 1), "skip": nn.Conv2d(2, 3, 1), "norm": nn.BatchNorm2d(3)}
        return sgd(Custom(forward, head=nn.Linear(3, 3), **layers))

    sizes = [(8, 8), (11, 9), (6, 14), (13, 13)]
    data = [(torch.randn(4, 2, *size, dtype=torch.float64), torch.tensor([0, 1, 2, 0])) for size in sizes]
    assert len(assert_trains_alike(make, data).plans) == 2


def test_python_that_compares_a_size_gets_a_program_for_each_side():
    def forward(self, x, y):
        return F.mse_loss(self.b(self.a(x) * (2 if x.shape[1] > 6 else 1)), y)

    assert len(assert_trains_alike(job(forward), sequences((4, 3), (4, 4), (4, 9), (4, 5), (4, 20))).plans) == 3


def test_a_loop_over_the_length_stays_static():
    def forward(self, x, y):
        state = x[:, 0]
        for step in range(1, x.shape[1]):
            state = self.a(state + x[:, step]).tanh()
        return F.mse_loss(self.b(state), y[:, 0])

    stepper = assert_trains_alike(job(forward), sequences((4, 3), (4, 4), (4, 5), (4, 3)))
    assert len(stepper.plans) == 3 and "loop" in stepper._maker.why_static


def test_a_mask_that_is_causal_only_when_short_is_looked_at_again():
    def forward(self, x, y):
        hidden, ones = self.a(x)[:, None], torch.ones(x.shape[1], x.shape[1], dtype=torch.bool)
        return F.mse_loss(
            self.b(F.scaled_dot_product_attention(hidden, hidden, hidden, ones.tril() & ones.triu(-5))[:, 0]), y
        )

    assert_trains_alike(job(forward), sequences((4, 3), (4, 5), (4, 12), (4, 4), (4, 9)))


def test_averaged_micro_batches_take_new_sizes():
    def forward(self, x, y):
        hidden = self.a(x)
        return F.mse_loss(self.b(hidden - hidden.mean((0, 1))), y)

    data = sequences((6, 3), (8, 5), (7, 4), (10, 6))
    torch.manual_seed(0)
    model, _, optimizer = job(forward)()
    torch.manual_seed(0)
    engine = auto.Engine(*job(forward)(), strategy={"accumulate_steps": 2})
    with pytest.warns(auto.MeshpassWarning, match="mixes the samples"):
        found = [engine.step(batch) for batch in data]
    for (x, y), loss in zip(data, found, strict=True):
        expected = sum(model(a, b) * len(a) / len(x) for a, b in zip(x.chunk(2), y.chunk(2), strict=True))
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        torch.testing.assert_close(loss, expected.detach())
    assert len(engine._stepper.plans) == 2


def test_a_pass_that_has_not_opted_in_sees_only_ints():
    seen = []

    class Look(PrePass):
        name = "look"

        def apply(self, program, context):
            seen.extend(size for op in program.ops for value in op.results for size in value.shape)

    class Plugin:
        @hookimpl
        def meshpass_pre_passes(self):
            return [Look()]

    with only_plugins(look=Plugin()):
        stepper = assert_trains_alike(job(attends), sequences((4, 3), (4, 5), (4, 6)), ranks=1)
    assert set(map(type, seen)) == {int} and "Look" in stepper._maker.why_static


def test_memory_does_not_grow_with_the_shapes_seen():
    def forward(self, x, y):
        return F.mse_loss(self.b(self.a(x)), y)

    engine = auto.Engine(*job(forward)())

    def run(lengths):
        for batch in sequences(*((2, length) for length in lengths)):
            engine.step(batch)
        sys._clear_type_cache()  # It keeps a few thousand attribute names alive.
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    run(range(2, 6))
    tracemalloc.start()
    try:
        before, after = run(range(6, 46)), run(range(46, 146))
    finally:
        tracemalloc.stop()
    assert after - before < 20_000 and len(engine._stepper.plans) == 2


def test_a_function_that_works_in_chunks_is_not_run_through_a_huge_size():
    chunks = []

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            parts = [chunks.append(None) or x[start : start + 2] * 2 for start in range(0, len(x), 2)]
            return torch.cat(parts)

        backward = staticmethod(lambda _, gradient: gradient * 2)

    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    engine = auto.Engine(model, optimizer=optimizer, objective=lambda model, x: Doubled.apply(model(x)).sum())
    for rows in (4, 6, 8, 10):
        x = torch.ones(rows, 3)
        torch.testing.assert_close(engine.step(x), 2 * model(x).sum())
    assert engine.parts.stepper.last_plan.compiled.form.is_symbolic and len(chunks) < 2000
