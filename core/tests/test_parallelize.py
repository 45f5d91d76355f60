"""A DDP script with one line changed gives what it gave under DDP."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import adam, assert_same_loop, mlp, samples, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

from meshpass import auto
from meshpass.distributed import simulate

STAGE_1, STAGE_3 = {"sharding": {"stage": 1}}, {"sharding": {"stage": 3}}
both = pytest.mark.parametrize("strategy", [None, STAGE_3], ids=["dp", "stage 3"])


def loop(wrap, rank, model, step, steps=3, optimizer=adam):
    model, optimizer = wrap(model, optimizer(model))
    seen = []
    for number in range(steps):
        seen.append(step(model, *samples(rank(), number)))
        optimizer.step()
        optimizer.zero_grad()
    return seen, weights(model)


def classify(model, x, y):
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    return loss.detach()


def usual(wrap, rank):
    model = mlp()
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    model, optimizer = wrap(model, optimizer)
    seen = []
    for step in range(4):
        with model.no_sync():
            seen.append(classify(model, *samples(rank(), step, rows=3 + rank())))
        seen.append(classify(model, *samples(rank(), step + 9, rows=1 + step)))
        seen.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
    model.eval()
    with torch.no_grad():
        seen.append(model(samples(rank(), 20)[0]))
    return seen, weights(model), optimizer.state_dict()["state"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("strategy", [None, STAGE_1, STAGE_3], ids=["dp", "stage 1", "stage 3"])
def test_the_usual_habits(strategy):
    assert_same_loop(usual, strategy)


def test_on_one_rank():
    assert_same_loop(usual, ranks=1)


def beside_ddp():
    def on_rank_0_alone(model):
        with pytest.raises(auto.RankError, match="only rank 0 does"):
            model.module.state_dict()

    expected = usual(lambda model, optimizer: (nn.parallel.DistributedDataParallel(model), optimizer), dist.get_rank)
    for strategy in (None, STAGE_3):
        found = usual(lambda model, optimizer, s=strategy: auto.parallelize(model, optimizer, s), dist.get_rank)
        torch.testing.assert_close(found, expected)
    model, _ = auto.parallelize(mlp(), None, STAGE_3 | {"timeout": 4})
    model(samples(0, 0)[0])
    if dist.get_rank() == 0:
        on_rank_0_alone(model)
    dist.barrier()
    return len(model.state_dict())


def test_beside_ddp_on_real_ranks():
    assert auto.launch(beside_ddp, 2) == [4, 4]


@both
def test_two_forwards_before_one_backward(strategy):
    def step(model, x, y):
        first, second = model(x), model(x.flip(1))
        second /= 2
        (F.cross_entropy(first, y) + (first - second).square().mean()).backward()

    assert_same_loop(lambda wrap, rank: loop(wrap, rank, mlp(), step), strategy)


def test_gradients_that_the_script_keeps_stay_as_they_were():
    def step(model, x, y):
        classify(model, x, y)
        return model.module[0].weight.grad[1:]

    assert_same_loop(lambda wrap, rank: loop(wrap, rank, mlp(), step))


def test_backward_for_some_parameters_only():
    def step(model, x, y):
        F.cross_entropy(model(x), y).backward(inputs=list(model.module[2].parameters()))

    assert_same_loop(lambda wrap, rank: loop(wrap, rank, mlp(), step))


def test_backward_twice_through_one_forward():
    def step(model, x, y):
        output = model(x)
        output.square().mean().backward(retain_graph=True)
        model.eval()
        F.cross_entropy(output, y).backward()
        model.train()

    assert_same_loop(lambda wrap, rank: loop(wrap, rank, mlp(nn.BatchNorm1d(16)), step))


@both
def test_batch_norm_sees_a_ranks_own_samples(strategy):
    assert_same_loop(lambda wrap, rank: loop(wrap, rank, mlp(nn.BatchNorm1d(16)), classify), strategy)


def test_sync_batch_norm_sees_all_samples():
    def train(model, optimizer, rank):
        for step in range(2):
            shares = [samples(r, step, rows=3 + r) for r in range(2)]
            if rank is None:
                outputs = model(torch.cat([x for x, _ in shares])).split([3, 4])
                (sum(F.cross_entropy(out, y) for out, (_, y) in zip(outputs, shares, strict=True)) / 2).backward()
            else:
                classify(model, *shares[rank])
            optimizer.step()
            optimizer.zero_grad()
        return list(model.state_dict().values())

    def compiled():
        model = nn.SyncBatchNorm.convert_sync_batchnorm(mlp(nn.BatchNorm1d(16)))
        model, optimizer = auto.parallelize(model, adam(model))
        return train(model, optimizer, auto.engine_of(model).data_rank)

    plain = mlp(nn.BatchNorm1d(16))
    torch.testing.assert_close(simulate(compiled, 2)[1], train(plain, adam(plain), None))


@both
def test_gradients_of_arguments(strategy):
    def step(model, x, y):
        x.requires_grad_()
        (attack,) = torch.autograd.grad(F.cross_entropy(model(x), y), x)
        assert all(parameter.grad is None for parameter in model.parameters())
        classify(model, x + attack.sign() / 10, y)
        return attack, x.grad

    assert_same_loop(lambda wrap, rank: loop(wrap, rank, mlp(), step), strategy)


@both
def test_a_gan_of_two_wrapped_models(strategy):
    def script(wrap, rank):
        made, judge = mlp(), nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
        (made, first), (judge, second) = wrap(made, adam(made)), wrap(judge, adam(judge))
        for step in range(2):
            noise, real = samples(rank(), step)[0], samples(rank(), step + 5, width=4)[0]
            fake = made(noise)
            (judge(fake.detach()).mean() - judge(real).mean()).backward()
            second.step()
            second.zero_grad()
            judge.requires_grad_(False)
            (-judge(fake).mean()).backward()
            judge.requires_grad_(True)
            first.step()
            first.zero_grad()
        return weights(made), weights(judge)

    assert_same_loop(script, strategy)


@pytest.mark.parametrize("strategy", [None, STAGE_1], ids=["dp", "stage 1"])
def test_a_parameter_in_the_scripts_own_loss(strategy):
    def step(model, x, y):
        penalty = (x @ model.module[0].weight.T).square().mean()
        (F.cross_entropy(model(x), y) + penalty).backward()

    assert_same_loop(lambda wrap, rank: loop(wrap, rank, mlp(), step), strategy)


@both
def test_any_use_of_a_gradient(strategy):
    def step(model, x, y):
        classify(model, x, y)
        first, bias, last, _ = model.parameters()
        norms = [parameter.grad.data.norm(2) for parameter in model.parameters()]
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.2)
        largest = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type="inf")
        first.grad[3:].zero_()
        bias.grad = None
        last.grad *= 2
        classify(model, x, y.flip(0))
        return norms, largest, last.grad.clone()

    assert_same_loop(lambda wrap, rank: loop(wrap, rank, mlp(), step), strategy)


@both
@pytest.mark.parametrize("unscales", [False, True])
def test_autocast_with_a_grad_scaler(strategy, unscales):
    def script(wrap, rank):
        model = mlp()
        model, optimizer = wrap(model, torch.optim.Adam(model.parameters(), 0.01, eps=0.1, fused=not unscales))
        scaler, seen = torch.amp.GradScaler("cpu", 2.0**20, backoff_factor=2**-7), []
        for step in range(6):
            x, y = samples(rank(), step)
            with torch.autocast("cpu", torch.float16):
                output = model(x)
                loss = F.cross_entropy(output, y)
            assert output.dtype is torch.float16
            scaler.scale(loss).backward()
            if unscales:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            seen.append(scaler.get_scale())
        assert seen[0] == seen[-1] == 2.0**13
        return seen, weights(model)

    assert_same_loop(script, strategy, atol=2e-4, rtol=1e-3)  # One rounding of float16.


@both
def test_resuming_from_the_state_dicts(strategy):
    def script(wrap, rank):
        def train(model, optimizer, steps):
            for step in steps:
                classify(model, *samples(rank(), step))
                optimizer.step()
                optimizer.zero_grad()

        model = mlp()
        model, optimizer = wrap(model, adam(model))
        train(model, optimizer, range(2))
        saved = copy.deepcopy((model.module.state_dict(), optimizer.state_dict()))
        train(model, optimizer, range(5, 7))
        model.module.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        train(model, optimizer, range(2, 4))
        return saved[0], weights(model)

    assert_same_loop(script, strategy)


@dataclasses.dataclass
class Heads:
    loss: torch.Tensor
    scores: torch.Tensor
    extra: torch.Tensor
    rows: int
    note: str = "text"


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = mlp(), nn.Linear(4, 64)

    def forward(self, x, *, labels):
        scores = self.body(x)
        return Heads(F.cross_entropy(scores, labels), scores, self.extra(scores), len(x))


@both
def test_outputs_that_the_loss_uses_only_later(strategy):
    def script(wrap, rank):
        steps = iter(range(99))

        def step(model, x, y):
            output, number = model(x, labels=y), next(steps)
            assert (output.rows, output.note, output.extra.shape) == (4, "text", (4, 64))
            loss = output.loss + (output.scores.mean() if number == 2 else 0)
            (loss + Reversed.apply(output.extra).square().mean() if number == 5 else loss).backward()
            assert (model.module.extra.weight.grad is None) == (number != 5)
            return output.scores.detach()

        return loop(wrap, rank, TwoHeads(), step, steps=7)

    assert_same_loop(script, strategy)


def test_an_output_that_is_never_read_is_not_computed():
    model = TwoHeads()
    model, optimizer = auto.parallelize(model, adam(model))
    x, y = samples(0, 0)
    for _ in range(5):
        with torch.profiler.profile(record_shapes=True) as profile:
            output = model(x, labels=y)
        output.loss.backward()
        optimizer.step()
    products = [event.input_shapes for event in profile.events() if "mm" in event.name or "linear" in event.name]
    assert products and not any(64 in shape for shapes in products for shape in shapes)
    assert output.scores.isfinite().all()
    with pytest.raises(auto.MeshpassError, match=r"output\.extra was not read in the first 3 calls"):
        output.extra.sum()


def test_activations_that_a_hook_keeps_are_differentiable():
    def script(wrap, rank):
        model, kept = mlp(), {}
        model[0].register_forward_hook(lambda _, __, output: kept.update(hidden=output))

        def step(model, x, y):
            (F.cross_entropy(model(x), y) + kept["hidden"].square().mean()).backward()

        return loop(wrap, rank, model, step)

    assert_same_loop(script)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scale = mlp(), 1.0

    def forward(self, x):
        output = self.body(x) * self.scale
        return output.sin() if x.sum() > 0 else output.cos()


def test_a_branch_goes_each_ranks_own_way():
    assert_same_loop(lambda wrap, rank: loop(wrap, rank, Gated(), classify, steps=6), STAGE_3)


def test_a_number_that_changes_between_two_forwards():
    def step(model, x, y):
        outputs = []
        for _ in range(2):
            model.module.scale *= 1.3
            outputs.append(model(x.abs()))
        F.cross_entropy(sum(outputs), y).backward()

    assert_same_loop(lambda wrap, rank: loop(wrap, rank, Gated(), step))


class Memory:
    length = 3


class Remembering(nn.Linear):
    def forward(self, x, memory=None):
        return super().forward(x) + (0 if memory is None else memory.length), Memory()


def test_a_cache_that_was_left_out_raises_when_it_is_used():
    def script():
        model, x = auto.parallelize(Remembering(8, 2), None)[0], torch.ones(2, 8)
        _, memory = model(x)
        assert not hasattr(memory, "to")
        for use in (lambda: model(x, memory), lambda: memory.length):
            with pytest.raises(auto.MeshpassError, match="does not keep the Memory"):
                use()

    simulate(script, 2)


def test_a_write_to_a_sharded_models_state_dict_is_loaded_or_raises():
    def script():
        model, x = auto.parallelize(nn.Linear(8, 2, bias=False), None, {"sharding": {"stage": 3}})[0], torch.ones(2, 8)
        model(x)
        kept = model.state_dict()
        with auto.engine_of(model).gathered(), torch.no_grad():
            model.module.weight.fill_(1)
        assert model(x).eq(8).all()
        kept["module.weight"].fill_(2)
        model.state_dict()
        with pytest.raises(auto.MeshpassError, match=r"module\.weight was written to in a state_dict"):
            model(x)
        (again := model.state_dict())["module.weight"].mul_(3)
        model.load_state_dict(again)
        assert model(x).eq(24).all()

    simulate(script, 2)


class Filtering(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(nn.BatchNorm1d(16))

    def forward(self, x):
        return self.body(x)[x[:, 0] > 0]


def test_an_output_whose_size_depends_on_data_runs_eagerly():
    with pytest.warns(auto.MeshpassWarning, match="runs eagerly, as under DDP"):
        assert_same_loop(
            lambda wrap, rank: loop(wrap, rank, Filtering(), lambda model, x, _: model(x).square().sum().backward())
        )


class Writing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, state, sink=None):
        output = self.body(x) + state
        state.copy_(output.detach())
        if sink is not None:
            sink.append(output.square().mean())
        return torch.distributions.Categorical(logits=output) if len(x) == 3 else output


@pytest.mark.filterwarnings("ignore:The model runs eagerly")
@pytest.mark.parametrize(("rows", "has_sink"), [(4, False), (4, True), (3, False)], ids=["tensor", "list", "object"])
def test_what_forward_writes_to_its_arguments_reaches_the_script(rows, has_sink):
    def script(wrap, rank):
        state = torch.zeros(rows, 4)

        def step(model, x, y):
            output = model(x[:rows], state, sink := [] if has_sink else None)
            (F.cross_entropy(getattr(output, "logits", output), y[:rows]) + sum(sink or ())).backward()

        return loop(wrap, rank, Writing(), step), state

    assert_same_loop(script)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model_repeats_its_dropout(reentrant):
    model, _ = auto.parallelize(nn.Sequential(nn.Linear(8, 8, bias=False), nn.Dropout()), None)
    x = torch.ones(4, 8, requires_grad=True)
    loss = checkpoint(lambda x: model(x).square(), x, use_reentrant=reentrant).sum()
    loss.backward()
    torch.testing.assert_close((x * x.grad).sum() / 2, loss)  # Euler's theorem, for a loss of degree two.


@both
def test_a_tensor_from_outside_the_model_in_the_optimizer(strategy):
    def script(wrap, rank):
        scale = nn.Parameter(torch.ones(4))

        def step(model, x, y):
            F.cross_entropy(model(x) * scale, y).backward()

        return loop(
            wrap, rank, mlp(), step, optimizer=lambda m: torch.optim.Adam([*m.parameters(), scale], eps=0.1)
        ), scale

    assert_same_loop(script, strategy)


def test_a_tensor_attribute_is_each_ranks_own():
    def script(wrap, rank):
        model = mlp()
        model.seen = torch.zeros(())
        return loop(wrap, rank, model, lambda model, x, y: model.module.seen.add_(classify(model, x, y)).clone())

    assert_same_loop(script, STAGE_1)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 1)
    backward = staticmethod(lambda _, gradient: -gradient)


def test_a_state_that_passes_from_call_to_call():
    def script(wrap, rank):
        def step(model, x, _):
            _, state = model(x[None])
            model(x[None].flip(2), state)[0].square().mean().backward()

        torch.manual_seed(0)
        return loop(wrap, rank, nn.LSTM(8, 4), step, steps=2)

    assert_same_loop(script, STAGE_3)


def test_each_call_and_rank_draws_its_own_dropout():
    def masks():
        model, _ = auto.parallelize(nn.Sequential(nn.Linear(8, 64), nn.Dropout()), None)
        return [model(torch.ones(2, 8)) == 0 for _ in range(2)]

    drawn = [mask for rank in simulate(masks, 2) for mask in rank]
    assert len({str(mask.tolist()) for mask in drawn}) == 4


@both
def test_optimizers_with_hooks_and_a_closure(strategy):
    def script(wrap, rank):
        model = mlp()
        first, second = adam(model[0]), torch.optim.SGD(model[2].parameters(), 0.1)
        second.register_step_pre_hook(lambda *_: (model.module[2].weight.grad.mul_(0.1), None)[1])
        model, (first, second) = wrap(model, [first, second])
        for step in range(3):
            loss = first.step(lambda step=step: classify(model, *samples(rank(), step)))
            if step:
                second.step()
                model.zero_grad()
        return loss, weights(model)

    assert_same_loop(script, strategy)


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, y):
        scores = self.body(x)
        return {"loss": F.cross_entropy(scores, y), "size": scores.square().mean(), "scores": scores}


@pytest.mark.filterwarnings("ignore:The ranks weigh")
@pytest.mark.parametrize("weighing", ["alike", "by rank", "two losses"])
def test_micro_batches_run_ahead_of_the_script(weighing):
    def script(wrap, rank):
        def step(model, x, y):
            output = model(x, y)
            loss = output["loss"] * (1 + rank() if weighing == "by rank" else 0.5)
            (loss + output["size"] / 4 if weighing == "two losses" else loss).backward()
            return output["loss"].detach(), output["scores"].detach()

        return loop(wrap, rank, WithLoss(), step)

    assert_same_loop(script, STAGE_1 | {"accumulate_steps": 2})


def test_checkpoints_through_the_engine(tmp_path):
    def script(strategy, loads):
        model = mlp()
        model, optimizer = auto.parallelize(model, adam(model), strategy)
        engine = auto.engine_of(model)
        if loads:
            engine.load(tmp_path)
        for step in range(2 * loads, 4):
            classify(model, *samples(engine.data_rank, step))
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                engine.save(tmp_path)
        assert "stage" in str(engine.plan(torch.ones(4, 8)))
        return engine.state_dict()

    torch.testing.assert_close(simulate(script, 2, (STAGE_3, False)), simulate(script, 2, (STAGE_1, True)))


def stepping_between(model, optimizer, x):
    model(x).sum().backward()
    output = model(x)
    optimizer.step()
    output.sum().backward()


@pytest.mark.parametrize(
    ("habit", "strategy", "message"),
    [
        (stepping_between, None, "between a forward and its backward"),
        (lambda m, _, x: torch.autograd.grad(m(x).sum(), [*m.parameters()]), None, "Call backward, and read .grad"),
        (lambda m, _, x: torch.autograd.grad(m(x.requires_grad_()).sum(), x, create_graph=True), None, "inside the"),
        (lambda m, _, x: m(x), {"accumulate_steps": 2}, "Wrap a module that returns the loss"),
        (lambda m, _, x: (m(x), m.module(x)), STAGE_3, "gathered"),
        (lambda m, _, x: m(x.numpy() if auto.engine_of(m).data_rank else x), None, "from_numpy"),
        (lambda m, _, x: auto.engine_of(m).step(x), None, "knows no loss"),
        (lambda m, _, x: copy.deepcopy(m), None, r"Use its \.module"),
    ],
)
def test_what_cannot_work_is_refused_on_every_rank(habit, strategy, message):
    def script():
        model = mlp()
        with pytest.raises(auto.MeshpassError, match=message):
            habit(*auto.parallelize(model, adam(model), strategy), torch.ones(4, 8))

    simulate(script, 2)
