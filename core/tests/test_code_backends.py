"""The hook for code back ends, with back ends that only run the graph."""

import time

import pytest
import torch
import torch.nn.functional as F
from small_jobs import Custom, batch, batches, job, regression, sgd
from torch import nn

from meshpass import auto
from meshpass.errors import PluginError, StrategyError
from meshpass.plugin import CodeBackend, hookimpl
from meshpass.testing import assert_equals_reference, only_plugins, simulate, this_rank

aten = torch.ops.aten


class Plain(CodeBackend):
    """Both the plugin and its back end. It checks what the hook promises of a graph's inputs."""

    def __init__(self):
        self.graphs, self.calls = [], 0

    @hookimpl
    def meshpass_code_backends(self):
        return [self]

    def compile(self, graph, examples):
        self.graphs.append(graph)

        def run(inputs):
            self.calls += 1
            before = [tensor.clone() for tensor in inputs]
            for tensor, example in zip(inputs, examples, strict=True):
                assert (tensor.dtype, tensor.squeeze().stride()) == (example.dtype, example.squeeze().stride())
            results = self.results(graph, inputs)
            torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
            return results

        return run

    def results(self, graph, inputs):
        return graph(*inputs)

    def kernels(self):
        return [node.target for graph in self.graphs for node in graph.graph.nodes]


def block():
    return Custom(
        lambda m, x: x + m.b(F.silu(m.a(m.norm(x)))), norm=nn.RMSNorm(4), a=nn.Linear(4, 8), b=nn.Linear(8, 4)
    )


def stack(depth):
    return lambda: sgd(nn.Sequential(*(block() for _ in range(depth)), nn.Linear(4, 3)), F.mse_loss)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]  # Not the derivative, so that a trace of forward would show.


JOBS = {
    "blocks": stack(2),
    "function": job(lambda m, x, y: F.mse_loss(m.b(Cube.apply(m.a(x).tanh().mT).mT.sin()), y)),
    "buffers": job(lambda m, x, y: F.mse_loss(m.b(m.norm(m.a(x)).relu()), y), norm=lambda: nn.BatchNorm1d(4)),
    "views": job(lambda m, x, y: F.mse_loss(m.b(torch.cat(m.a(m.a(x)).exp().chunk(2, 1)[::-1], 1))[:, :2], y[:, 1:])),
    "complex": job(lambda m, x, y: (torch.complex(m.b(x), y).conj().imag * m.a(x)[:, 1:].cos()).square().mean()),
}


@pytest.mark.parametrize("name", JOBS)
def test_equals_the_reference_on_uneven_pieces(name):
    with only_plugins(plain=(backend := Plain())):
        assert_equals_reference(JOBS[name], batches(5, 5), {"max_grad_norm": 0.5}, ranks=2)
    assert backend.calls


def test_a_short_last_micro_batch_and_empty_pieces():
    with only_plugins(plain=Plain()):
        plan = assert_equals_reference(stack(1), batches(5, 5), {"accumulate_steps": 3}, ranks=3)
    assert "plain compiles the compute" in str(plan)


def test_large_products_stay_inside_the_graphs(monkeypatch):
    monkeypatch.setattr("meshpass_cpu.products.pays", lambda *_: torch.backends.mkldnn.is_available())

    def make():
        model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3, bias=False))
        return model, F.mse_loss, torch.optim.SGD(model.parameters(), 0.1)

    with only_plugins(plain=(backend := Plain()), cpu=pytest.importorskip("meshpass_cpu")):
        assert_equals_reference(make, [tuple(t.float() for t in batch())] * 2, ranks=1, tolerance=1e-6)
    assert (torch.ops.meshpass.mm.default in backend.kernels()) == torch.backends.mkldnn.is_available()


def test_repeated_blocks_compile_once():
    counts = []
    for depth in (3, 6):
        with only_plugins(plain=(backend := Plain())):
            auto.Engine(*stack(depth)()).step(batch())
        counts.append((len(backend.graphs), backend.calls))
    assert counts[1] == (counts[0][0], counts[0][1] + 2 * 3)


def test_backward_works_out_cheap_values_again_in_place_of_keeping_them():
    with only_plugins(plain=(backend := Plain())):
        auto.Engine(*job(lambda m, x, y: F.mse_loss(F.silu(m.b(x)) * m.a(x)[:, 1:], y))()).step(batch())
    assert backend.kernels().count(aten.silu.default) == 2


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_so_it_does_for_the_products_that_write_into_buckets_after_it(micro_batches):
    def gated(model, x, y):
        hidden = model.a(x)
        return F.mse_loss(model.b((F.silu(hidden) * hidden.cos()).float().double().view(-1, 1, 4)).squeeze(1), y)

    with only_plugins(plain=(backend := Plain())):
        assert_equals_reference(job(gated), batches(8, 8), {"accumulate_steps": micro_batches}, ranks=2)
    (backward,) = (graph for graph in backend.graphs if "silu_backward" in graph.code)
    assert "aten.silu.default" in backward.code and "aten.cos.default" in backward.code
    # The two casts, and their gradients. So the second layer's operand is not kept.
    assert backward.code.count("aten._to_copy") == 4


def test_draws_and_evaluation_are_as_without_a_back_end():
    def run():
        torch.manual_seed(0)
        engine = auto.Engine(*sgd(nn.Sequential(block(), nn.Dropout(0.5), block(), nn.Linear(4, 3)), F.mse_loss))
        return (
            [engine.step(one) for one in batches(6, 6)],
            engine.evaluate(iter(batches(6)))["loss"],
            engine.state_dict(),
        )

    with only_plugins(plain=(backend := Plain())):
        found = run()
    torch.testing.assert_close(found, run(), rtol=1e-12, atol=1e-12)
    assert not any(torch.Tag.nondeterministic_seeded in getattr(kernel, "tags", ()) for kernel in backend.kernels())


def test_the_norm_and_the_clipping_factor_are_left_to_torchs_kernels():
    with only_plugins(plain=(backend := Plain())):
        plan = assert_equals_reference(regression, batches(6), {"max_grad_norm": 0.1}, ranks=2)
    assert backend.calls and aten.sqrt.default not in backend.kernels() and "sqrt(" in plan.source(0)


def test_a_refused_kernel_runs_between_graphs():
    class Picky(Plain):
        def takes(self, kernel):
            return kernel is not aten.silu.default

    with only_plugins(picky=(backend := Picky())):
        assert_equals_reference(stack(1), batches(6), ranks=1)
    assert aten.silu.default not in backend.kernels() and aten.silu_backward.default in backend.kernels()


def test_results_with_other_strides_or_shared_memory_are_mended():
    class Careless(Plain):
        def results(self, graph, inputs):
            results = [one.mT.contiguous().mT if one.ndim == 2 and len(one) > 3 else one for one in graph(*inputs)]
            return [next(t for t in (*inputs, *results) if t.dtype == one.dtype and t.equal(one)) for one in results]

    # The clone is reduced in place, which must not reach the tensor that it equals.
    def forward(model, x, y):
        sums = model.b(x).sum(0)
        return sums.clone().sin().sum() + (sums * 1).cos().sum() + model.a(x).tanh().mT.exp().sum()

    with only_plugins(careless=Careless()):
        assert_equals_reference(job(forward), batches(6, 6), ranks=2)
        assert_equals_reference(stack(1), batches(6, 6), ranks=1)


def test_a_wrong_result_is_blamed_on_the_plugin():
    class Narrowing(Plain):
        def results(self, graph, inputs):
            return [result.float() for result in graph(*inputs)]

    with only_plugins(narrow=Narrowing()), pytest.raises(PluginError, match="'narrow' failed while running.*float32"):
        auto.Engine(*regression()).step(batch())


def test_a_failed_compile_stops_every_rank_and_loses_nothing():
    class Failing(Plain):
        failures = 1

        def compile(self, graph, examples):
            if self.failures:
                self.failures -= 1
                raise OSError("disk full")
            return super().compile(graph, examples)

    def run():
        torch.manual_seed(0)
        engine = auto.Engine(*regression())
        with pytest.raises(PluginError, match="'failing' failed while compiling the .*ward graph.*disk full"):
            engine.step(batch())
        return engine.step(batch())

    with only_plugins(failing=Failing()):
        losses = simulate(run, 2)
    torch.manual_seed(0)
    model, loss, _ = regression()
    torch.testing.assert_close(losses, [loss(model(batch()[0]), batch()[1])] * 2)


def test_only_one_back_end_may_be_on():
    with only_plugins(a=Plain(), b=Plain()), pytest.raises(StrategyError, match="'a' and 'b' both offer"):
        auto.Engine(*regression()).step(batch())


def test_real_ranks_wait_for_a_compile_that_outlasts_their_timeout():
    def run():
        class Slow(CodeBackend):
            seconds = 9

            def compile(self, graph, examples):
                if this_rank() == 1:
                    time.sleep(self.seconds)
                self.seconds = 0
                return lambda inputs: graph(*inputs)

        model, given = nn.Linear(4, 3), (torch.ones(2, 4), torch.ones(2, 3))
        with only_plugins(slow=type("Plugin", (), {"meshpass_code_backends": hookimpl(lambda self: [Slow()])})()):
            engine = auto.Engine(model, F.mse_loss, torch.optim.SGD(model.parameters(), 0), strategy={"timeout": 8})
        engine.plan(given)
        torch.distributed.barrier()
        return engine.step(given), F.mse_loss(model(given[0]), given[1]).detach()

    torch.testing.assert_close(*auto.launch(run, 2)[0])
