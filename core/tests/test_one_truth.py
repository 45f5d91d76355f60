"""Every way to a weight or to the optimizer behaves as in one process, or raises."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from scripts import assert_same_script, train
from small_jobs import Custom, batch, batches, mlp, regression
from torch import nn, optim

from meshpass import auto
from meshpass.testing import simulate, this_rank

SPLIT = {"mesh": {"mp": 2}, "annotate": {"0.weight": ["mp", None], "2.weight": [None, "mp"]}}
GATHERS = "each step gathers"


def clip_model(model, optimizer):
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 0.1) and None)


def clip_groups(model, optimizer):
    optimizer.register_step_pre_hook(lambda o, *_: nn.utils.clip_grad_norm_(o.param_groups[0]["params"], 0.1) and None)


def normalise(model, optimizer):
    @torch.no_grad()
    def hook(*_):
        for weight in (model[0].weight, optimizer.param_groups[0]["params"][2]):
            weight.div_(weight.norm())

    optimizer.register_step_post_hook(hook)


def drop_a_gradient(model, optimizer):
    optimizer.register_step_pre_hook(lambda *_: setattr(model[0].weight, "grad", None))


def wrap_step(model, optimizer):
    step = optimizer.step

    def wrapped():
        model[2].weight.grad.mul_(model[0].weight.grad.norm())
        step()
        model[0].weight.data.clamp_(-0.3, 0.3)

    optimizer.step = wrapped


HOOKS = [clip_model, clip_groups, normalise, drop_a_gradient, wrap_step]


def with_hook(add):
    def script(make_engine):
        engine = make_engine(*regression())
        return train(engine, lambda step: step == 2 and add(engine.model, engine.optimizer))

    return script


@pytest.mark.parametrize("add", HOOKS)
def test_the_optimizers_hooks_see_whole_tensors(add):
    assert_same_script(with_hook(add), SPLIT, warns=GATHERS)


def test_a_hook_that_touches_no_values_gathers_nothing():
    def counting(model, optimizer):
        optimizer.register_step_post_hook(lambda o, *_: o.param_groups[0].update(lr=1 / model[0].weight.numel()))

    assert_same_script(with_hook(counting), SPLIT)


def test_a_hook_on_one_rank_alone_and_one_that_fails():
    def run():
        torch.manual_seed(0)
        model, loss, optimizer = regression()
        engine, norms = auto.Engine(model, loss, optimizer, strategy=SPLIT), []
        if this_rank() == 1:
            optimizer.register_step_pre_hook(
                lambda *_: norms.append(nn.utils.get_total_norm(p.grad for p in model.parameters())) or None
            )
        engine.step(batch())
        assert this_rank() == 0 or norms == [pytest.approx(engine.logs["grad_norm"])]
        before = engine.state_dict()
        if this_rank() == 0:
            optimizer.register_step_pre_hook(lambda *_: 1 / 0)
        with pytest.raises((ZeroDivisionError, auto.RankError), match="division by zero"):
            engine.step(batch())
        torch.testing.assert_close(engine.state_dict(), before, rtol=0, atol=0)

    auto.launch(run, 2)


def adam():
    model = mlp().double()
    return model, F.mse_loss, optim.Adam(model.parameters(), 0.05, eps=0.1)


def test_the_optimizers_state_dict_is_whole_inside_gathered_and_loads_anywhere():
    def script(make_engine):
        engine = make_engine(*adam())
        train(engine, data=batches(6, 6))
        with engine.gathered(optimizer=True):
            saved = copy.deepcopy(engine.optimizer.state_dict())
            engine.optimizer.state[engine.model[0].weight]["exp_avg"].mul_(3)
        changes = {
            1: lambda: engine.optimizer.load_state_dict(copy.deepcopy(saved)),
            2: lambda: engine.optimizer.state.pop(engine.model[0].weight),
            3: lambda: engine.optimizer.state.clear(),
        }
        return saved["state"], train(engine, lambda step: changes.get(step, lambda: None)())

    assert_same_script(script, SPLIT)


def test_shards_raise_and_name_the_way():
    def run():
        model, loss, optimizer = adam()
        engine = auto.Engine(model, loss, optimizer, strategy=SPLIT)
        train(engine, data=batches(6, 6))
        shard = optimizer.param_groups[0]["params"][0]
        uses = [optimizer.state_dict, shard.norm, lambda: shard.data.zero_(), lambda: torch.save(shard, io.BytesIO())]
        uses += [optimizer.state[key]["exp_avg"].zero_ for key in (shard, model[0].weight)]
        for use in uses:
            with pytest.raises(auto.MeshpassError, match=r"engine.gathered\("):
                use()

    simulate(run, 2)


def test_a_state_dict_that_lacks_other_ranks_parameters_cannot_be_stored_or_loaded():
    def run():
        meshes = [auto.ProcessMesh([rank], ["dp"]) for rank in range(2)]
        model, loss, optimizer = adam()
        for layer, mesh in zip((model[0], model[2]), meshes, strict=True):
            auto.shard_tensor(layer.weight, mesh, [None, None])
        auto.Engine(model, loss, optimizer).step(batch())
        for use in (lambda found: torch.save(found, io.BytesIO()), adam()[2].load_state_dict):
            with pytest.raises(auto.MeshpassError, match="its own parameters only"):
                use(optimizer.state_dict())

    simulate(run, 2)


def test_loaded_state_is_in_the_optimizer_before_the_first_step(tmp_path):
    trained = auto.Engine(*adam())
    train(trained)
    trained.save(tmp_path)
    engines = [auto.Engine(*adam()) for _ in range(3)]
    for engine in engines[:2]:
        engine.load(tmp_path)
    torch.testing.assert_close(engines[0].optimizer.state_dict()["state"], trained.optimizer.state_dict()["state"])
    engines[1].optimizer.state.clear()
    engines[2].load(tmp_path, load_optimizer=False)
    torch.testing.assert_close(train(engines[1]), train(engines[2]))


def test_a_write_through_data_on_one_rank_reaches_all():
    def script(make_engine):
        engine = make_engine(*regression())
        writes = not isinstance(engine, auto.Engine) or this_rank() == 1
        return train(engine, lambda step: step == 2 and writes and engine.model[0].weight.data.zero_())

    assert_same_script(script)


def test_another_optimizer_cannot_step_in_silence():
    model = mlp().double()
    engine = auto.Engine(model, F.mse_loss, optim.SGD(model[0].parameters(), 0.1))
    other = optim.SGD(model[2].parameters(), 0.1)
    engine.step(batch())
    with pytest.raises(auto.MeshpassError, match=r"2.weight is not in the Engine's optimizer.*\n.*in a group"):
        other.step()
    before = model[2].weight.detach().clone()
    model(batch()[0]).sum().backward()
    other.step()
    assert not torch.equal(model[2].weight, before)


def test_all_but_a_spread_tensors_values_can_be_read():
    def facts(model):
        weight = model.table["w"]
        sizes = weight.shape, weight.stride(), weight.is_contiguous(), weight.nbytes, weight.itemsize, len(weight)
        return repr(model), sizes, weight.type(), weight.get_device(), torch.zeros_like(weight).tolist()

    def run():
        model = Custom(lambda m, x: (x @ m.table["w"]).sum(), table=nn.ParameterDict({"w": torch.ones(4, 2)}))
        strategy, before = {"mesh": {"mp": 2}, "annotate": {"table.w": [None, "mp"]}}, facts(model)
        auto.Engine(model, None, optim.SGD(model.parameters(), 0.1), strategy=strategy).step(torch.ones(2, 4))
        assert facts(model)[1:] == before[1:] and "(w): Parameter containing" in repr(model)
        for use in (torch.Tensor.tolist, torch.Tensor.detach, copy.deepcopy, lambda w: w[0], lambda w: f"{w:.1f}"):
            with pytest.raises(auto.MeshpassError, match="table.w is spread"):
                use(model.table["w"])

    simulate(run, 2)
