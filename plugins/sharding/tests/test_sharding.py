"""Sharded training equals plain PyTorch, with the core alone."""

import pytest
import torch
import torch.nn.functional as F
from sharding_jobs import DEPTH, WIDTH, awkward, row_batches, stack, token_batches, with_sgd
from torch import nn

import meshpass_sharding
from meshpass import auto
from meshpass.plugin import Phase, Role, Shard, StrategyError
from meshpass.testing import assert_equals_reference, only_plugins, received_bytes, simulate

STAGES = (1, 2, 3)
WEIGHT_BYTES = DEPTH * WIDTH * WIDTH * 8


@pytest.fixture(autouse=True)
def core_alone():
    with only_plugins(sharding=meshpass_sharding):
        yield


def plan_of(make, batch, ranks, **strategy):
    return auto.Engine(*make(), strategy={"mesh": {"dp": ranks}, **strategy}).plan(batch)


@pytest.mark.parametrize("micro_batches", [1, 4])
@pytest.mark.parametrize("stage", STAGES)
def test_clipped_training_equals_the_reference(stage, micro_batches):
    strategy = {"sharding": {"stage": stage}, "accumulate_steps": micro_batches, "max_grad_norm": 0.3}
    plan = assert_equals_reference(awkward, token_batches(16, 16, 16), strategy, ranks=4)
    (update,) = plan.global_program.find("update")
    updated = dict(zip(update["names"], update["parameters"], strict=True))
    assert [updated["five.weight"].local_shape(rank)[0] for rank in range(4)] == [2, 2, 1, 0]
    assert updated["narrow.weight"].layout["dp"] == Shard(1)
    assert updated["temperature"].layout.is_whole


@pytest.mark.parametrize("stage", STAGES)
def test_hybrid_with_uneven_batches_equals_the_reference(stage):
    strategy = {"sharding": {"stage": stage, "degree": 2}, "accumulate_steps": 2, "max_grad_norm": 0.3}
    assert_equals_reference(awkward, token_batches(11, 11, 1), strategy, ranks=4)


@pytest.mark.parametrize("stage", STAGES)
def test_fewer_elements_than_ranks(stage):
    batches = [(x[:, :1], y[:, :1]) for x, y in row_batches(4, 4, 4)]
    strategy = {"sharding": {"stage": stage}}
    assert_equals_reference(lambda: with_sgd(nn.Linear(1, 1), F.mse_loss), batches, strategy, ranks=4)


@pytest.mark.parametrize(("stage", "degree"), [(1, 2), (3, 2), (3, 4)])
def test_parameters_split_over_another_axis(stage, degree):
    strategy = {
        "mesh": {"dp": 4, "mp": 2},
        "annotate": {"0.weight": ["mp", None], "2.weight": [None, "mp"]},
        "sharding": {"stage": stage, "degree": degree},
        "accumulate_steps": 2,
        "max_grad_norm": 0.05,
    }
    plan = assert_equals_reference(stack, row_batches(8, 8, 8), strategy, ranks=8)
    (update,) = plan.global_program.find("update")
    pieces = {name: value.local_shape(0) for name, value in zip(update["names"], update["parameters"], strict=True)}
    assert pieces == {"0.weight": (4 // degree, 8), "2.weight": (8 // degree, 4), "4.weight": (8 // degree, 8)}


@pytest.mark.parametrize(("stage", "reductions", "gathers"), [(1, 3, 3), (2, 12, 3), (3, 12, 20)])
def test_hybrid_sends_only_its_own_shard_across_groups(stage, reductions, gathers):
    def bytes_of_a_step():
        strategy = {"sharding": {"stage": stage, "degree": 4}, "accumulate_steps": 4}
        engine, (batch,) = auto.Engine(*stack(), strategy=strategy), row_batches(32)
        engine.step(batch)
        before = received_bytes()
        engine.step(batch)
        return received_bytes() - before, engine.plan(batch)

    for received, plan in simulate(bytes_of_a_step, 8):
        # A ring of two receives as much as it reduces. The loss and the squared norm add a few bytes.
        assert 0 < received.pop("all_reduce") - WEIGHT_BYTES // 4 <= 32
        one_weight = WEIGHT_BYTES // DEPTH * 3 // 4
        assert received == {"reduce_scatter": reductions * one_weight, "all_gather": gathers * one_weight}
        scatter = plan.program(5).find("reduce_scatter")[0]
        assert scatter.layout.mesh.group(5, scatter["axes"]) == (4, 5, 6, 7)


@pytest.mark.parametrize("stage", STAGES)
def test_what_a_rank_keeps(stage):
    def kept():
        model, loss, optimizer = stack()
        engine = auto.Engine(model, loss, optimizer, strategy={"sharding": {"stage": stage}})
        engine.step(*row_batches(4))
        weights = [*optimizer.param_groups[0]["params"], *(model.parameters() if stage < 3 else ())]
        momenta = [state["momentum_buffer"] for state in optimizer.state.values()]
        storages = ([tensor.untyped_storage() for tensor in tensors] for tensors in (weights, momenta))
        return [sum({storage.data_ptr(): storage.nbytes() for storage in kind}.values()) for kind in storages]

    assert simulate(kept, 4) == [[WEIGHT_BYTES // (4 if stage == 3 else 1), WEIGHT_BYTES // 4]] * 4


@pytest.mark.parametrize(("stage", "rows"), [(1, 8), (2, 2), (3, 2)])
def test_gradients_accumulate_in_shards_from_stage_2(stage, rows):
    plan = plan_of(stack, *row_batches(8), 4, sharding={"stage": stage}, accumulate_steps=2)
    sums = [op.result for op in plan.program(0).find("accumulate") if op["key"].startswith("gradient")]
    assert [value.local_shape(0) for value in sums] == [(rows, WIDTH)] * DEPTH


def test_stage_3_keeps_nothing_gathered_from_forward_to_backward():
    program = plan_of(awkward, *token_batches(8), 4, sharding={"stage": 3}).program(0)
    assert program.states["frozen.weight"].value.local_shape(0) == (2, 8)
    gathered = {op.result for op in program.find("all_gather") if op.role is Role.FORWARD}
    for op in program.ops:
        if op.role is Role.FORWARD and op.operands and gathered.issuperset(op.operands):
            gathered.update(op.results)
    assert len(gathered) > 10
    assert {user.role for value in gathered for user in value.users} == {Role.FORWARD}


class Halving(nn.Module):
    """Keeps float64 weights and computes in float32, as mixed precision does one size down."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randn(WIDTH, WIDTH) / 3) for _ in range(2))

    def forward(self, x):
        return (F.linear(x.float(), self.first.float()).tanh() @ self.second.float().T).double()


@pytest.mark.parametrize(("stage", "degree"), [(1, 4), (2, 2), (3, 4), (3, 2)])
def test_a_shard_is_cast_once_a_step_and_then_gathered(stage, degree):
    strategy = {"sharding": {"stage": stage, "degree": degree}, "accumulate_steps": 2}
    plan = assert_equals_reference(
        lambda: with_sgd(Halving(), F.mse_loss), row_batches(8, 8, 8), strategy, ranks=4, tolerance=1e-5
    )
    gathers = plan.program(0).find("all_gather")
    assert {op.result.dtype for op in gathers} == {torch.float32}
    assert {op.phase for op in gathers} == {Phase.MICRO if stage == 3 else Phase.BEFORE}
    assert [cast.phase for cast in {op.operands[0].producer for op in gathers}] == [Phase.BEFORE] * 2


@pytest.mark.parametrize("stage", [1, 3])
def test_unused_and_frozen_parameters_are_untouched(stage):
    def train():
        torch.manual_seed(0)
        model, loss, _ = awkward()
        start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
        engine = auto.Engine(model, loss, optimizer, strategy={"sharding": {"stage": stage}})
        for batch in token_batches(4, 4):
            engine.step(batch)
        same = {name for name, tensor in engine.state_dict().items() if torch.equal(tensor, start[name])}
        return same, len(start) - len(optimizer.state)

    assert simulate(train, 2)[0] == ({"frozen.weight", "frozen.bias", "unused.weight", "unused.bias"}, 4)


@pytest.mark.parametrize("stage", [1, 3])
def test_what_is_written_to_the_gathered_model_reaches_the_shards(stage):
    def loss_after_zeroing():
        engine, (batch,) = auto.Engine(*stack(), strategy={"sharding": {"stage": stage}}), row_batches(4)
        engine.step(batch)
        with engine.gathered() as model:
            nn.init.zeros_(model[4].weight)
        engine.optimizer.param_groups[0]["lr"] = 0.0
        engine.step(batch)
        return engine.step(batch), batch[1].square().mean()

    for loss, expected in simulate(loss_after_zeroing, 2):
        torch.testing.assert_close(loss, expected)


def test_a_degree_that_does_not_divide_is_refused():
    with pytest.raises(StrategyError, match=r"degree is 3, which does not divide .* 4\.\n  Use 2 or 4, or leave"):
        plan_of(stack, *row_batches(4), 4, sharding={"degree": 3})


@pytest.mark.parametrize("section", [{"stage": 0}, {"stage": 4}, {"degree": 0}, {"degree": 1.5}])
def test_bad_keys_are_refused(section):
    with pytest.raises(StrategyError, match=f"sharding.{next(iter(section))} is"):
        auto.Strategy({"sharding": section})


def test_an_optimizer_that_may_need_all_tensors_is_refused():
    class Unknown(torch.optim.Adafactor):
        def step(self, closure=None):
            return super().step(closure)

    def make():
        model, loss, _ = stack()
        return model, loss, Unknown(model.parameters())

    with pytest.raises(StrategyError, match="not known to be element-wise"):
        plan_of(make, *row_batches(4), 2, sharding={"stage": 1})


def test_one_rank_needs_no_change_of_strategy():
    plan = assert_equals_reference(stack, row_batches(4, 4), {"sharding": {"stage": 3}}, ranks=1)
    assert "sharding has nothing to do" in str(plan)


@pytest.mark.parametrize(("stage", "degree"), [(1, 4), (2, 2), (3, 4)])
def test_real_ranks(stage, degree):
    strategy = {"sharding": {"stage": stage, "degree": degree}, "accumulate_steps": 2, "max_grad_norm": 0.3}
    assert_equals_reference(awkward, token_batches(8, 8, 8), strategy, ranks=4, real=True)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return 2 * weight

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class OddReads(nn.Module):
    """Gradients that arrive whole, split, or partly both, and a weight that the loss reads twice over."""

    def __init__(self):
        super().__init__()
        self.per_sample, self.only_decayed, self.custom, self.shared = (
            nn.Parameter(torch.randn(rows, WIDTH) / 3) for rows in (6, 3, WIDTH, WIDTH)
        )

    def forward(self, x, target):
        x = (x + self.per_sample) @ Doubled.apply(self.custom)
        x = (x @ self.shared).tanh() @ self.shared.T.detach() + self.shared[0]
        return F.mse_loss(x, target) + self.only_decayed.square().sum() + self.shared.abs().sum()


@pytest.mark.parametrize(("stage", "degree"), [(1, 4), (2, 2), (3, 4), (3, 2)])
def test_unusual_reads_of_a_weight(stage, degree):
    strategy = {"sharding": {"stage": stage, "degree": degree}, "max_grad_norm": 1.0}
    assert_equals_reference(lambda: with_sgd(OddReads(), None), row_batches(6, 6, 6), strategy, ranks=4)


@pytest.mark.parametrize("stage", [1, 3])
def test_evaluating_and_unfreezing_between_steps(stage):
    def train(strategy):
        torch.manual_seed(0)
        model, loss, optimizer = awkward()
        engine, losses = auto.Engine(model, loss, optimizer, strategy=strategy), []
        for step, batch in enumerate(token_batches(4, 4, 4)):
            model.frozen.requires_grad_(step > 0)
            engine.step(batch)
            losses.append(engine.evaluate(torch.utils.data.TensorDataset(*batch), batch_size=4)["loss"])
        return losses, engine.state_dict()

    sharded = simulate(train, 2, ({"sharding": {"stage": stage}},))[0]
    torch.testing.assert_close(sharded, train({}), rtol=1e-9, atol=1e-9)


def test_a_shard_of_a_split_weight_takes_no_memory_of_its_own():
    def memory_behind_each_shard():
        strategy = {"mesh": {"dp": 2, "mp": 2}, "annotate": {"0.weight": ["mp", None], "2.weight": [None, "mp"]}}
        engine = auto.Engine(*stack(), strategy={**strategy, "sharding": {"stage": 1}})
        engine.step(*row_batches(4))
        return [
            shard.untyped_storage().nbytes() // shard.nbytes for shard in engine.optimizer.param_groups[0]["params"]
        ]

    assert simulate(memory_behind_each_shard, 4) == [[2] * DEPTH] * 4


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("degree", [None, 2])
def test_each_weight_is_sharded_over_the_axes_that_replicate_it(stage, degree):
    def make():
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).double()
        return model, F.mse_loss, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    sharding = {"stage": stage, "axes": ["dp", "x"], "degree": degree}
    strategy = {"mesh": {"x": 2, "dp": 2}, "annotate": {"0.weight": ["x", None]}, "sharding": sharding}
    data = [tuple(torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(n)).double()) for n in range(3)]
    plan = assert_equals_reference(make, data, strategy | {"accumulate_steps": 2, "max_grad_norm": 0.1}, ranks=4)
    (update,) = plan.global_program.find("update")
    held = {
        name: torch.Size(v.local_shape(0)).numel()
        for name, v in zip(update["names"], update["parameters"], strict=True)
    }
    assert held["0.weight"] == 16 and held["2.bias"] == 8 // (degree or 4)


def test_an_axis_that_the_mesh_lacks_is_an_error():
    with pytest.raises(StrategyError, match="sharding.axes has 'pd'"):
        plan_of(awkward, token_batches(4)[0], 2, sharding={"axes": ["pd"]})
