"""What torch.export gets wrong in silence, and what has to be refused."""

import contextlib
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from scripts import assert_same_script, train
from small_jobs import Custom, batch, batches, job, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

from meshpass import auto
from meshpass.testing import assert_equals_reference, only_plugins, simulate


def test_a_tensor_passed_twice_stays_two_inputs():
    make = job(lambda m, x, labels: F.mse_loss(m.a(x), labels))
    x, other = batch()[0], batch(seed=1)[0]
    assert_equals_reference(make, [{"x": x, "labels": x}, {"x": x, "labels": other}], ranks=2)


def test_ranks_whose_devices_have_different_numbers_run_one_program():
    def forward(model, x, y):
        device = torch.device("cpu", torch.distributed.get_rank() if torch.distributed.is_initialized() else 0)
        return F.mse_loss(model.b(x) + torch.arange(3, device=device).cpu(), y)

    assert_equals_reference(job(forward), batches(6), ranks=2, real=True)


class ClippedProduct(torch.autograd.Function):
    """Its backward is not the derivative of its forward, nor linear, and it goes through numpy."""

    @staticmethod
    def forward(ctx, x, weight, limit):
        ctx.save_for_backward(x, weight)
        ctx.limit = limit
        return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy()), x.argmax(1)

    @staticmethod
    def backward(ctx, gradient, _):
        x, weight = ctx.saved_tensors
        gradient = gradient.clamp(-ctx.limit, ctx.limit)
        return -gradient @ weight.T, x.T @ gradient, None


clipped_product = ClippedProduct.apply  # Bound before any capture, as libraries do.


def test_an_autograd_function_keeps_its_backward():
    def forward(model, x, y):
        product, top = clipped_product(model.a(x), model.b.weight.T, 0.05)
        return F.mse_loss(product * top[:, None], y)

    plan = assert_equals_reference(job(forward), batches(), ranks=2)
    assert not plan.without_rule and not plan.gathering


class Reversed(torch.autograd.Function):
    """In the style that has a `setup_context`. It returns its input, and has an argument with a default."""

    @staticmethod
    def forward(x, factor=-2.0):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return ctx.factor * gradient, None


def test_a_function_with_a_setup_context_in_either_grad_mode_and_in_a_checkpoint():
    def forward(model, x, y):
        with torch.no_grad():
            target = Reversed.apply(model.b(x))
        hidden, same = checkpoint(lambda h: (Reversed.apply(model.a(h), 3.0), h), model.a(x), use_reentrant=True)
        return F.mse_loss(model.b(Reversed.apply(hidden) + same), target + y)

    assert_equals_reference(job(forward), batches(), ranks=2)


def test_a_function_that_escapes_capture_is_refused(monkeypatch):
    monkeypatch.setattr("meshpass.capture.tracer.intercepted_functions", lambda *_: contextlib.nullcontext())
    make = job(lambda m, x, y: F.mse_loss(Reversed.apply(m.a(x)), y))
    with pytest.raises(auto.CaptureError, match="whose backward cannot be kept on torch"):
        auto.Engine(*make()).step(batch())


@torch.library.custom_op("meshpass_tests::scale", mutates_args=())
def scale(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * weight


scale.register_fake(lambda x, weight: torch.empty_like(x))
scale.register_autograd(
    # `tolist` makes the backward impossible to trace.
    lambda ctx, g: (g * g.new_tensor(ctx.saved_tensors[1].tolist()), (g * ctx.saved_tensors[0]).sum(0)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_a_custom_op_gets_a_whole_weight_and_its_ranks_samples():
    plan = assert_equals_reference(job(lambda m, x, y: F.mse_loss(m.b(scale(m.a(x), m.a.bias)), y)), batches(), ranks=2)
    assert not plan.without_rule and not plan.gathering


def no_grad_teacher(model, x, y):
    with torch.no_grad():
        target = model.b(model.a(x)) + model.b.weight.T[0]
        with torch.enable_grad():
            student = model.b(x)
    return F.mse_loss(student, target) + (model.b(x).data * model.b.bias).sum()


def test_no_gradient_flows_through_no_grad():
    assert_equals_reference(job(no_grad_teacher), batches(), ranks=2)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint_regions_are_tagged_and_say_what_to_install(reentrant):
    make = job(lambda m, x, y: F.mse_loss(checkpoint(lambda h: m.b(h.tanh()), m.a(x), use_reentrant=reentrant), y))
    with only_plugins(), pytest.warns(auto.MeshpassWarning, match="Install meshpass-recompute"):
        plan = assert_equals_reference(make, batches(), ranks=2)
    tagged = [op.kind for op in plan.global_program.ops if "recompute.region" in op.tags and op.target]
    assert tagged == ["aten.tanh", "aten.linear"]


def test_tied_weights_are_one_parameter_even_through_a_closure():
    def make():
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5)).double()
        model[1].weight = model[0].weight
        kept = list(model.parameters())
        return sgd(model, lambda scores, t: F.cross_entropy(scores, t) + sum(p.square().sum() for p in kept))

    tokens = torch.arange(5)
    plan = assert_equals_reference(make, [(tokens, tokens.flip(0))] * 3, ranks=2)
    assert list(plan.global_program.states) == ["0.weight", "1.bias"]


def test_in_place_ops_views_and_rebound_buffers():
    def forward(model, x, y):
        x.mul_(2)
        hidden = model.a(x)
        hidden[:, 1] = 0
        hidden[:, 2:] *= model.memory[:2]
        hidden.relu_()
        model.memory = 0.5 * model.memory + hidden.detach().mean(0)
        return F.mse_loss(model.b(hidden.t().contiguous().t() + x), y)

    assert_equals_reference(job(forward, memory=lambda: torch.ones(4)), batches(), ranks=2)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(layer):
    def forward(model, x, y):
        outputs, last = model.rnn(x[:, None].expand(-1, 2, -1))
        return F.mse_loss(model.b(outputs[:, 0] + (last[1] if layer is nn.LSTM else last)[-1]), y)

    make = job(forward, rnn=lambda: layer(4, 4, batch_first=True))
    assert_equals_reference(make, batches(), ranks=2)


def branches(model, x, y):
    if x.sum() > 0:
        x = -x
    return model.a(x).sum()


def hooks(model, x, y):
    hidden = model.a(x)
    hidden.register_hook(lambda gradient: -gradient)
    return hidden.sum()


def hidden_write(model, x, y):
    hidden = model.a(x)
    hidden.data.clamp_(0, 1)
    return hidden.sum()


def clamps_weights(model, x, y):
    with torch.no_grad():
        model.a.weight.clamp_(0, 1)
    return model.a(x).sum()


def instance_norm(model, x, y):
    return model.norm(model.a(x)[None]).square().sum()


@pytest.mark.filterwarnings("ignore:.*samples of all ranks")
@pytest.mark.parametrize(
    "forward",
    [
        branches,
        lambda m, x, y: m.a(x)[x[:, 0].nonzero()].sum(),
        lambda m, x, y: m.a(x)[x > 0].sum(),
        lambda m, x, y: m.a(x).sum() * x.max().item(),
        hooks,
        hidden_write,
        instance_norm,
    ],
    ids=["if", "nonzero", "mask", "item", "hook", "data", "instance norm"],
)
def test_what_export_would_lose_equals_the_reference(forward):
    make = job(forward, norm=lambda: nn.InstanceNorm1d(6, track_running_stats=True))
    assert_equals_reference(make, batches(), ranks=2)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (clamps_weights, r"in place.* at .*test_capture.py:\d+"),
        (lambda m, x, y: m.a(x).sum().backward(), r"calls backward at .*test_capture.py:\d+"),
        (lambda m, x, y: m.a(x), "not one floating-point number"),
        (lambda m, x, y: m.a(y).sum(), r"could not be captured at .*test_capture.py:\d+"),
    ],
    ids=["weights", "backward", "not a scalar", "user's bug"],
)
def test_every_rank_refuses_naming_the_line_and_the_model_is_unharmed(forward, message):
    def run():
        engine = auto.Engine(*job(forward)())
        before = engine.state_dict()
        with pytest.raises(auto.CaptureError, match=message):
            engine.step(batch())
        torch.testing.assert_close(dict(engine.model.state_dict()), before, rtol=0, atol=0)

    simulate(run, 2)


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda model: model.a.weight.register_hook(lambda gradient: -gradient),
        lambda model: model.b.register_full_backward_hook(lambda _, given, __: (-given[0],)),
    ],
)
def test_backward_hooks_are_called_even_if_added_later(add_hook):
    def script(make_engine):
        engine = make_engine(*job(lambda m, x, y: F.mse_loss(m.b(m.a(x)), y))())
        return train(engine, lambda step: step == 2 and add_hook(engine.model))

    assert_same_script(script, ranks=1)


def test_a_hook_on_an_accumulated_gradient_is_refused():
    engine = auto.Engine(*job(lambda m, x, y: m.a(x).sum())())
    engine.step(batch())
    engine.model.a.weight.register_post_accumulate_grad_hook(lambda parameter: None)
    with pytest.raises(auto.CaptureError, match="a.weight has a hook on its accumulated gradient"):
        engine.step(batch())


def test_changed_settings_select_another_program():
    factor = 1.0
    model = Custom(
        lambda m, x: F.dropout(x * m.one * m.gain, 1.0, m.training) + 1,
        one=nn.Parameter(torch.ones(())),
        gain=2.0,
    )
    engine = auto.Engine(model, lambda output, _: output.sum() * factor, torch.optim.SGD(model.parameters(), 0))
    ones = (torch.ones(1), torch.ones(1))
    assert engine.step(ones) == 1
    model.eval()
    assert engine.step(ones) == 3
    model.gain = 4.0
    assert engine.step(ones) == 5
    factor = 2.0
    assert engine.step(ones) == 10


def test_settings_inside_containers_and_tensors_outside_the_model_are_followed():
    outside = torch.ones(2, 2).T
    model = Custom(
        lambda m, x: (x * m.one * outside).mean() * m.gains["a"][0] * m.config.k, one=nn.Parameter(torch.ones(()))
    )
    model.gains, model.config = {"a": [1.0]}, SimpleNamespace(k=1)
    engine, ones = auto.Engine(model, None, torch.optim.SGD(model.parameters(), 0)), torch.ones(2, 2)
    changes = [
        lambda: model.gains["a"].__setitem__(0, 2.0),
        lambda: setattr(model.config, "k", 3),
        lambda: setattr(model, "config", SimpleNamespace(k=5)),
        lambda: outside.mul_(7),
        lambda: setattr(outside, "data", torch.full((2, 2), 11.0)),
    ]
    assert engine.step(ones) == 1
    for change, expected in zip(changes, [2, 6, 10, 70, 110], strict=True):
        change()
        assert engine.step(ones) == expected


def test_a_generator_of_the_models_own_must_be_seeded_alike_on_all_ranks():
    def run():
        with pytest.raises(auto.RankError, match="generator of its own"):
            auto.Engine(*job(lambda m, x, y: m.a(x).sum() * m.dice.random(), dice=random.Random)()).step(batch())

    with pytest.warns(auto.MeshpassWarning, match="samples of all ranks"):
        simulate(run, 2)


def test_hidden_ties_are_refused():
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4))
    model[1].weight = nn.Parameter(model[0].weight.t())
    with pytest.raises(auto.CaptureError, match="0.weight and 1.weight are different tensors that share memory"):
        auto.Engine(model)


def test_complex_numbers():
    assert_equals_reference(job(lambda m, x, y: (m.a(x) * 1j + 2).abs().sum()), batches(), ranks=2)
