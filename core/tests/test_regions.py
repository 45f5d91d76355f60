"""Per-rank regions. Each model here computes the same on any number of ranks, so plain PyTorch is its reference."""

import pytest
import torch
import torch.nn.functional as F
from small_jobs import Custom, batches, sgd
from torch import nn

from meshpass import auto
from meshpass.plugin import (
    Partial,
    Replicate,
    Shard,
    all_gather,
    all_reduce,
    all_to_all,
    axis_index,
    axis_size,
    per_rank,
    reduce_scatter,
    shift,
    uneven_all_to_all,
)
from meshpass.testing import assert_equals_reference, simulate

COLUMNS, ROWS = {"x": Shard(1)}, {"x": Shard(0)}


def normalised(h):
    return h / all_reduce(h.square().sum(1, keepdim=True), "x").sqrt()


def gathered(h):
    return h * all_gather(h, "x", 1).cumsum(1).mean(1, keepdim=True)


def scattered(h):
    return reduce_scatter(h.sin().sum(1, keepdim=True) * torch.arange(12), "x", 1)


def by_position(h):
    width = h.shape[1]
    return h * (axis_index("x") * width + torch.arange(width))


def rolled(h):
    return torch.cat([shift(h[:, -1:], "x"), h[:, :-1]], 1)


def transposed(h):
    return all_to_all(all_to_all(h, "x", 0, 1).softmax(1), "x", 1, 0)


def there_and_back(h):
    return all_to_all(all_to_all(h, "x", 0, 0).tanh(), "x", 0, 0)


def job_with(local):
    def forward(self, x):
        return self.b(per_rank(local, [COLUMNS], COLUMNS)(self.a(x)))

    return lambda: sgd(Custom(forward, a=nn.Linear(4, 12), b=nn.Linear(12, 3)), F.mse_loss)


LOCALS = [normalised, gathered, scattered, by_position, rolled, transposed, there_and_back]


@pytest.mark.parametrize("local", LOCALS)
@pytest.mark.parametrize("mesh", [{"x": 3}, {"x": 2, "dp": 2}])
def test_each_collective_and_its_gradient(local, mesh):
    assert_equals_reference(job_with(local), batches(6, 6), {"mesh": mesh}, ranks=mesh["x"] * mesh.get("dp", 1))


@pytest.mark.parametrize("local", [normalised, rolled])
def test_micro_batches_stay_exact_and_a_region_adds_no_gather(local):
    strategy = {"mesh": {"dp": 2, "x": 2}, "accumulate_steps": 2}
    plan = assert_equals_reference(job_with(local), batches(7, 7), strategy, ranks=4)
    assert plan.compiled.mixing_op is None
    assert not [op for op in plan.program(0).find("all_gather") if op["axes"] == ("dp",)]


def test_two_axes_a_closure_and_a_partial_result():
    def forward(self, x):
        def local(h, weight):
            return (h * self.gain) @ weight.T

        specs = [{"x": Shard(1), "y": Shard(0)}, {"x": Shard(1), "y": Replicate()}]
        return per_rank(local, specs, {"x": Partial(), "y": Shard(0)})(self.a(x), self.b.weight)

    def make():
        model = Custom(forward, a=nn.Linear(4, 12), b=nn.Linear(12, 3, bias=False))
        model.gain = nn.Parameter(torch.tensor(0.5))
        return sgd(model, F.mse_loss)

    assert_equals_reference(make, batches(6, 6), {"mesh": {"x": 2, "y": 2}}, ranks=4)


def experts(capacity=None, axis="dp"):
    """Each row goes to the rank that holds its expert, of six, and comes back."""

    def local(h, choice, gains):
        held, order = len(gains), choice.argsort(stable=True)
        counts = F.one_hot(choice // held, axis_size(axis)).sum(0)
        rows, arrived = uneven_all_to_all(h[order], counts, axis, capacity)
        which, _ = uneven_all_to_all(choice[order], counts, axis, capacity)
        back, _ = uneven_all_to_all((rows * gains[which % held]).tanh(), arrived, axis, len(h))
        return back[order.argsort()]

    def forward(self, x):
        rows = {axis: Shard(0)}
        h = self.a(x)
        return self.b(per_rank(local, [rows] * 3, rows)(h, h.argmax(1), self.gains.weight))

    return lambda: sgd(Custom(forward, a=nn.Linear(4, 6), b=nn.Linear(6, 3), gains=nn.Embedding(6, 6)), F.mse_loss)


@pytest.mark.parametrize(("ranks", "real"), [(1, False), (3, False), (2, True)])
def test_rows_travel_to_their_experts_in_uneven_numbers(ranks, real):
    assert_equals_reference(experts(), batches(12, 12, 6), ranks=ranks, real=real)


def test_members_need_not_be_in_the_order_of_their_ranks():
    backwards = auto.ProcessMesh([2, 0, 1], ["dp"])

    def make():
        model, *rest = experts()()
        model.forward = auto.shard_op(model.forward, backwards)
        return model, *rest

    assert_equals_reference(make, batches(12), ranks=3)


def test_exceeding_the_capacity_raises_on_every_rank():
    def run():
        torch.manual_seed(0)
        with pytest.raises(auto.MeshpassError, match="but its capacity is 1"):
            auto.Engine(*experts(capacity=1)()).step(batches(12)[0])

    simulate(run, 2)


class Summed(torch.autograd.Function):
    forward = staticmethod(lambda _, h: h.clone())
    backward = staticmethod(lambda _, gradient: all_reduce(gradient, "x"))


def test_a_collective_in_a_functions_backward_raises():
    def run():
        with pytest.raises(auto.LayoutError, match="cannot communicate"):
            auto.Engine(*job_with(Summed.apply)(), strategy={"mesh": {"x": 2}}).step(batches(6)[0])

    simulate(run, 2)


def test_a_collectives_result_is_a_copy_on_one_rank_too():
    job = job_with(lambda h: h * all_reduce(total := h.sum(1, keepdim=True), "x").mul_(2) / all_reduce(total, "x"))
    assert_equals_reference(job, batches(6), {"mesh": {"x": 2}}, ranks=2)


def leaks(self, x):
    kept = []
    out = per_rank(lambda h: kept.append(h) or h, [COLUMNS], COLUMNS)(self.a(x))
    return self.b(out) + kept[0].sum()


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: self.b(shift(self.a(x), "x")), "outside a per-rank region"),
        (lambda self, x: per_rank(torch.sin, [COLUMNS], COLUMNS)(self.b(self.a(x))), "Pad it to a multiple of 2"),
        (lambda self, x: self.b(per_rank(torch.sin, [COLUMNS], {})(self.a(x))), "lies as Replicate"),
        (lambda self, x: self.b(per_rank(torch.sin, [COLUMNS] * 2, COLUMNS)(self.a(x))), "2 specs for 1 arguments"),
        (lambda self, x: self.b(per_rank(torch.sin_, [COLUMNS], COLUMNS)(self.a(x))), "an argument in place"),
        (lambda self, x: self.b(per_rank(torch.sin, [{"x": "Shard(1)"}], COLUMNS)(self.a(x))), "Give Shard"),
        (leaks, "did not return"),
    ],
)
def test_mistakes_are_named(forward, message):
    job = sgd(Custom(forward, a=nn.Linear(4, 12), b=nn.Linear(12, 3)), F.mse_loss)
    with pytest.raises(auto.MeshpassError, match=message):
        auto.Engine(*job, strategy={"mesh": {"x": 2}}).plan(batches(6)[0])


def test_verify_explain_and_the_estimate_see_inside():
    strategy = {"mesh": {"x": 2}}
    model, loss, optimizer = job_with(rolled)()
    assert auto.verify(model, loss, optimizer, batches(6)[0], strategy=strategy).ok
    plan = auto.Engine(model, loss, optimizer, strategy=strategy).plan(batches(6)[0])
    assert "2 x shift over x" in str(plan) and "shift" in plan.explain()
    assert "shift(" in str(plan.kernels())
