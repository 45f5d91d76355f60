"""Which dtype each op, weight and gradient gets, and that the numbers follow torch.autocast."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from amp_jobs import BF16, FP16, FP32, TOKENS, Net, decoder, dtypes_read, program_of, rows, sgd
from tiny_models import MODELS, batches
from torch import nn

import meshpass_amp
from meshpass import auto
from meshpass.plugin import Phase, Role
from meshpass.testing import only_plugins, received_bytes, simulate

LEVELS = ("o1", "o2", "o3")


@pytest.fixture(autouse=True)
def _alone():
    with only_plugins(amp=meshpass_amp):
        yield


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


def movement(make, batch_list, strategy):
    """The losses, and how far the weights moved."""
    model, loss, optimizer = make()
    start = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
    engine = auto.Engine(model, loss, optimizer, strategy=strategy)
    losses = flat(engine.step(batch) for batch in batch_list)
    return losses, flat(engine.state_dict()[name] - old for name, old in start.items())


def autocast_movement(make, batch_list, dtype):
    model, loss, optimizer = make()
    start, losses = flat(model.parameters()), []
    for batch in batch_list:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not FP32):
            output = loss(model(batch[0]), batch[1]) if loss else model(**batch)
        losses.append(getattr(output, "loss", output))
        losses[-1].backward()
        optimizer.step()
    return flat(losses), flat(model.parameters()) - start


def distance(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def test_o1_is_far_nearer_to_autocast_than_to_float32():
    def make():
        torch.manual_seed(0)
        return sgd(Net())

    ours = movement(make, [rows()], {"amp": {}})
    autocast, full = (autocast_movement(make, [rows()], dtype) for dtype in (BF16, FP32))
    for mine, low, high in zip(ours, autocast, full, strict=True):
        assert distance(mine, low) < 0.05 * distance(mine, high)


@pytest.mark.parametrize("real", [False, True], ids=["simulated", "real"])
def test_every_level_tracks_autocast_on_two_ranks(real):
    def train():
        return [movement(decoder, TOKENS, {"amp": {"level": level}, "accumulate_steps": 3}) for level in LEVELS]

    first, second = (auto.launch if real else simulate)(train, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    losses, moved = autocast_movement(decoder, TOKENS, BF16)
    # Under o3 the weights themselves are rounded, which is large beside three steps.
    for (our_losses, our_moved), limit in zip(first, (0.01, 0.01, 0.25), strict=True):
        assert distance(our_losses, losses) < 2**-8 and distance(our_moved, moved) < limit


@pytest.mark.parametrize(
    "name", [name if name == "gpt2" else pytest.param(name, marks=pytest.mark.sweep) for name in MODELS]
)
@pytest.mark.parametrize("level", ["o1", "o2"])
def test_real_models_are_as_near_to_float32_as_autocast_is(name, level):
    def make():
        torch.manual_seed(0)
        return sgd(MODELS[name]().train(), None, 0.05)

    data = [{k: v.float() if v.is_floating_point() else v for k, v in batches(name, 16)[0].items()}]
    full, autocast = (autocast_movement(make, data, dtype) for dtype in (FP32, BF16))
    losses, moved = simulate(movement, 2, (make, data, {"amp": {"level": level}}))[0]
    assert distance(losses, full[0]) < 2**-8
    assert 0 < distance(moved, full[1]) < 2 * distance(autocast[1], full[1])


@pytest.mark.parametrize("level", LEVELS)
def test_lists_storage_and_the_layout_of_every_cast(level):
    annotate = {"blocks.*.[qkv].weight": ["mp", None], "blocks.*.o.weight": [None, "mp"]}
    program = program_of(
        decoder(), TOKENS[0], {"level": level}, mesh={"dp": 2, "mp": 2}, annotate=annotate, accumulate_steps=2
    )
    for kind in ("linear", "scaled_dot_product_attention", "silu"):
        assert dtypes_read(program, kind) == {BF16}
    assert dtypes_read(program, "rms_norm") == dtypes_read(program, "cross_entropy_loss") == {FP32}

    weight, norm = program.states["blocks.0.q.weight"].value, program.states["norm.weight"].value
    assert (weight.dtype, norm.dtype) == (FP32 if level == "o1" else BF16, FP32)
    (update,) = program.find("update")
    updated = dict(zip(update["names"], update["parameters"], strict=True))
    assert updated["norm.weight"] is norm
    assert updated["blocks.0.q.weight"].dtype is (BF16 if level == "o3" else FP32)
    assert updated["blocks.0.q.weight"].dist == weight.dist and not weight.dist.is_whole
    for op in program.find("accumulate"):
        assert op.result.dtype is (updated[op.tags["gradient.of"]].dtype if "gradient.of" in op.tags else FP32)

    casts = program.find("aten._to_copy")
    assert set(Counter((op["self"], op.result.dtype) for op in casts).values()) == {1}
    for op in casts:
        assert op.dist.operands == op.dist.results == (op["self"].dist,) == (op.result.dist,), op
    # The sum over mp of the attention output moves in low precision.
    moved = [op for op in program.find("reshard") if op.role is Role.FORWARD and op.result.shape]
    assert [op.result.dtype for op in moved] == [BF16]


def test_a_weight_is_cast_once_a_step_even_through_views():
    def forward(m, x):
        first, second = m.a.weight.t().chunk(2, dim=1)
        return m.b(torch.cat([x @ first, x @ second], dim=1)) + m.b(x)

    program = program_of(sgd(Net(forward)), rows(), {}, accumulate_steps=4)
    down = [op for op in program.find("aten._to_copy") if op.result.dtype is BF16 and op.role is Role.FORWARD]
    assert sorted(op["self"].name for op in down if op.phase is Phase.BEFORE) == ["a.weight", "b.bias", "b.weight"]
    assert [op["self"].shape for op in down if op.phase is Phase.MICRO] == [(2, 4)]
    products = [op for op in program.find("backward") if op["of"] in ("aten.linear", "aten.matmul")]
    assert {value.dtype for op in products for value in op.operands} == {BF16, None}


@pytest.mark.parametrize("level", ["o1", "o2"])
def test_micro_batches_are_summed_in_float32(level):
    """In bfloat16, 256 + 1 is 256."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    strategy = {"amp": {"level": level}, "accumulate_steps": 4}
    engine = auto.Engine(*sgd(model, lambda out, _: out.sum(), lr=1), strategy=strategy)
    engine.step((torch.tensor([[256.0], [1], [1], [1]]), torch.zeros(4)))
    assert engine.state_dict()["weight"].item() == -259


@pytest.mark.parametrize(("level", "expected"), [("o1", 1 - 2**-7), ("o2", 1 - 2**-7), ("o3", 1.0)])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_masters_keep_steps_that_are_too_small_for_the_weights(level, expected, dtype):
    model = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-11)
    engine = auto.Engine(model, lambda out, _: out.sum(), optimizer, strategy={"amp": {"level": level}})
    losses = [engine.step((torch.ones(1, 1, dtype=dtype), torch.zeros(1))).item() for _ in range(16)]
    stays = level == "o3" or (level, dtype) == ("o1", BF16)
    assert engine.state_dict()["weight"].dtype is dtype
    assert engine.state_dict()["weight"].item() == (1 if stays else expected)
    assert (losses[-1] == 1) == stays


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("steps", [1, 2])
def test_gradients_travel_in_low_precision_unless_asked(level, steps):
    def received(section):
        engine = auto.Engine(*sgd(Net()), strategy={"amp": section, "accumulate_steps": steps})
        engine.step(rows())
        before = received_bytes()
        engine.step(rows())
        return (received_bytes() - before)["all_reduce"]

    low, wide = (simulate(received, 2, ({"level": level, "use_master_grad": on},))[0] for on in (False, True))
    assert wide - low == 2 * sum(parameter.numel() for parameter in Net().parameters())


@pytest.mark.parametrize("level", LEVELS)
def test_rotary_angles_at_position_4095_stay_exact(level):
    def forward(m, x):
        angles = torch.arange(4088, 4096).float()[:, None] @ m.frequencies[None, :]
        return m.a(x) * auto.fetch(angles, "angles").cos()

    frequencies = 10000 ** -torch.linspace(0, 1, 4)
    engine = auto.Engine(*sgd(Net(forward, frequencies=frequencies.clone())), strategy={"amp": {"level": level}})
    engine.step(rows())
    assert torch.equal(engine.logs["angles"][-1], 4095 * frequencies)


def test_rotary_tables_of_llama_stay_float32():
    program = program_of(sgd(MODELS["llama"](), None), batches("llama")[0], {"level": "o3"})
    made = {v.dtype for op in program.ops if op.origin.module == "model.rotary_emb" for v in op.results}
    assert FP32 in made and BF16 not in made


@pytest.mark.parametrize("section", [{"level": "o2"}, {"level": "o3"}, {"custom_white_list": ["batch_norm"]}])
def test_batch_norm_buffers_stay_float32(section):
    model = Net(lambda m, x: m.norm(m.a(x)), norm=nn.BatchNorm1d(4))
    model.norm.running_mean.fill_(1001)
    expected = 0.9 * 1001 + 0.1 * model.a(rows()[0]).mean(0).detach()
    auto.Engine(*sgd(model), strategy={"amp": section}).step(rows())
    torch.testing.assert_close(model.norm.running_mean, expected, rtol=0, atol=2e-3)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def without_autocast(m, x):
    hidden = m.a(x)
    with torch.autocast("cpu", enabled=False):
        return m.b(hidden.float())


@pytest.mark.parametrize(
    ("forward", "section"),
    [(without_autocast, {}), (lambda m, x: m.b(m.a(x)), {"custom_black_modules": ["[b-z]"]})],
)
def test_regions_that_stay_float32_keep_their_weights_so(forward, section):
    program = program_of(sgd(Net(forward)), rows(), {"level": "o2", **section})
    assert (dtypes_read(program, "linear", "a"), dtypes_read(program, "linear", "b")) == ({BF16}, {FP32})
    assert {name for name in program.states if name.startswith("master:")} == {"master:a.bias", "master:a.weight"}
    assert program.states["b.weight"].value.dtype is FP32


def test_custom_lists_override_the_defaults():
    section = {"custom_white_list": ["softmax"], "custom_black_list": ["aten.tanh", "matmul"]}
    program = program_of(sgd(Net(lambda m, x: m.a(x).tanh().softmax(-1) @ m.b.weight)), rows(), section)
    found = [dtypes_read(program, kind) for kind in ("linear", "tanh", "softmax", "matmul")]
    assert found == [{BF16}, {FP32}, {BF16}, {FP32}]


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(x).masked_fill(x > 1, torch.finfo(x.dtype).min).softmax(-1),
        lambda m, x: torch.where(x > 1, -1e9, m.a(x)).softmax(-1),
        lambda m, x: (wide := (m.a(x) * 1000).float()) * wide / 1e6,
        lambda m, x: Square.apply(m.a(x) * 1000) / 1e6,
        lambda m, x: torch.view_as_real(torch.view_as_complex(m.a(x).view(-1, 2, 2)).exp()).flatten(1),
        lambda m, x: torch.fft.fft(m.a(x)).real,
        lambda m, x: m.b(m.a(x).double().sin().float()),
        lambda m, x: m.a(x) + m.a.weight.square().sum(),
        lambda m, x: torch.lerp(m.a(x), x, m.b(x).sigmoid()),
        lambda m, x: F.conv1d(m.a(x)[:, None], m.b.weight[:1, None, :3], padding=1)[:, 0],
    ],
    ids="finfo where float function complex fft double penalty mixed conv".split(),
)
def test_awkward_ops_track_float32(forward):
    def make():
        torch.manual_seed(0)
        return sgd(Net(forward))

    ours = movement(make, [rows()], {"amp": {"dtype": "fp16", "level": "o2", "init_loss_scaling": 1024}})
    for mine, full in zip(ours, autocast_movement(make, [rows()], FP32), strict=True):
        assert distance(mine, full) < 2**-8


def test_frozen_tied_and_unused_weights_on_two_meshes():
    def forward(m, x):
        first, second = (auto.ProcessMesh([rank], ["dp"]) for rank in range(2))
        return auto.shard_op(lambda h: m.a(m.b(h)), second)(auto.shard_op(m.a, first)(x))

    def make():
        torch.manual_seed(0)
        model = Net(forward, unused=nn.Linear(2, 2))
        model.b.bias.requires_grad_(False).data.fill_(0.5)
        return sgd(model)

    data = [rows(0), rows(1)]
    for level in ("o1", "o2"):
        ours = simulate(movement, 2, (make, data, {"amp": {"level": level}, "accumulate_steps": 2}))[0]
        assert distance(ours[1], autocast_movement(make, data, FP32)[1]) < 0.01


def test_an_optimizer_that_needs_whole_weights_gets_whole_masters():
    def make():
        torch.manual_seed(0)
        model = Net()
        return model, F.mse_loss, torch.optim.Adafactor(model.parameters(), lr=0.1)

    strategy = {"mesh": {"mp": 2}, "annotate": {"a.weight": ["mp", None]}, "amp": {"level": "o2"}}
    ours = simulate(movement, 2, (make, [rows(0), rows(1)], strategy))[0]
    assert distance(ours[1], autocast_movement(make, [rows(0), rows(1)], FP32)[1]) < 0.02


def test_evaluating_first_costs_the_masters_no_precision():
    model = Net(lambda m, x: m.b(m.a(x)))
    optimizer = torch.optim.SGD([model.a.weight, *model.b.parameters()], lr=0)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    engine = auto.Engine(model, F.mse_loss, optimizer, strategy={"amp": {"level": "o2"}})
    loss = engine.evaluate(torch.utils.data.TensorDataset(*rows()), batch_size=8)["loss"]
    assert engine.step(rows()).item() == loss
    weights["a.bias"] = weights["a.bias"].bfloat16().float()
    torch.testing.assert_close(engine.state_dict(), weights, rtol=0, atol=0)
    assert "amp stores 1 untrained weights" in str(engine.plan(rows()))


def test_spellings():
    strategy = auto.Strategy({"amp": {"dtype": "FP16", "level": "O2"}})
    assert (strategy.amp.low, strategy.amp.level) == (FP16, "o2")
    strategy.amp.dtype = torch.bfloat16
    assert auto.Strategy(strategy).amp.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"custom_white_list": ["exp"], "custom_black_list": ["aten.exp"]}, "'exp' is in amp.custom_white_list too"),
        ({"custom_black_list": ["sofmax"]}, "no op named 'sofmax'. Did you mean 'softmax'"),
        ({"custom_black_modules": ["aa"]}, "'aa' matches no module.*\n.*Did you mean 'a'"),
        ({"dtype": "float8"}, "amp.dtype"),
        ({"level": "o4"}, "amp.level"),
        ({"init_loss_scaling": float("inf")}, "amp.init_loss_scaling"),
        ({"decr_ratio": 1.5}, "amp.decr_ratio"),
    ],
)
def test_bad_settings_are_refused(section, message):
    with pytest.raises(auto.StrategyError, match=message):
        program_of(sgd(Net()), rows(), section)
