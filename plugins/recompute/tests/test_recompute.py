"""Recomputation gives the same numbers from fewer kept values."""

import pytest
import torch
import torch.nn.functional as F
from decoder import Decoder, Workload, make_batch, token_loss
from tiny_models import MODELS, batches
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshpass_recompute
from meshpass import auto
from meshpass.plugin import Phase, Role
from meshpass.testing import assert_equals_reference, only_plugins, simulate

SHAPE = Workload(width=16, depth=3, heads=2, vocab=11, seq=8, batch=6)
TOKENS = [make_batch(SHAPE, seed) for seed in range(2)]
TENSOR_PARALLEL = {"blocks.*.[qkv].weight": ["mp", None], "blocks.*.o.weight": [None, "mp"]} | {
    "blocks.*.gate.weight": ["mp", None],
    "blocks.*.up.weight": ["mp", None],
    "blocks.*.down.weight": [None, "mp"],
}


@pytest.fixture(autouse=True)
def _alone():
    with only_plugins(recompute=meshpass_recompute):
        yield


def sgd(model, loss):
    model = model.double()
    return model, loss, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def decoder():
    return sgd(Decoder(SHAPE), token_loss)


def plan_of(job, batch, strategy):
    return auto.Engine(*job, strategy=strategy).plan(batch)


def copies(program):
    return [op for op in program.ops if "recompute.copy" in op.tags]


def kept(program):
    """The activations that forward hands to backward."""
    read = {value for op in program.ops if op.role is Role.BACKWARD for value in op.operands if value.dtype}
    return {v for v in read if v.producer and v.producer.role is Role.FORWARD and v.producer.phase is Phase.MICRO}


def peak_bytes(program):
    """The most that the micro-batch's values hold at once, each living from its op to its last use."""
    last_use = {value: op for op in program.ops for value in op.operands}
    live, peak = set(), 0
    for op in program.ops:
        live |= {value for value in op.results if value in last_use and "gradient.of_weights" not in op.tags}
        peak = max(peak, sum(value.nbytes for value in live if value.producer.kind != "accumulate"))
        live -= {value for value in op.operands if last_use[value] is op}
    return peak


def regions(program):
    """The deepest module that holds the whole of each region."""
    calls = {}
    for op in program.ops:
        if "recompute.region" in op.tags and op.role is Role.FORWARD:
            own = op.tags["module.calls"]
            calls[op.tags["recompute.region"]] = [c for c in calls.get(op.tags["recompute.region"], own) if c in own]
    return [shared[-1].path for shared in calls.values()]


@pytest.mark.parametrize(("mode", "steps"), [("full", 1), ("selective", 1), ("full", 4)])
def test_equals_the_reference_with_the_originals_layouts(mode, steps):
    strategy = {"recompute": {"mode": mode}, "accumulate_steps": steps, "max_grad_norm": 0.5}
    program = assert_equals_reference(decoder, TOKENS, strategy, ranks=2).global_program
    assert regions(program) == ["blocks.0", "blocks.1", "blocks.2"]
    originals = {(op.kind, op.origin, op.dist, op.phase) for op in program.ops if op.role is Role.FORWARD}
    assert len(copies(program)) > 20
    for op in copies(program):
        assert op.role is Role.BACKWARD and (op.kind, op.origin, op.dist, op.phase) in originals
        assert tuple(value.dist for value in op.operands) == op.dist.operands


def test_on_real_ranks():
    assert_equals_reference(decoder, TOKENS, {"recompute": {}, "accumulate_steps": 2}, ranks=2, real=True)


@pytest.mark.parametrize(("mode", "again"), [("full", 1), ("selective", 0)])
def test_repeats_only_the_reductions_that_backward_needs(mode, again):
    strategy = {"mesh": {"mp": 2}, "annotate": TENSOR_PARALLEL, "recompute": {"mode": mode}}
    plan = assert_equals_reference(decoder, TOKENS, strategy, ranks=2)
    assert [op.kind for op in copies(plan.program(0))].count("all_reduce") == again * SHAPE.depth


def test_keeps_only_the_inputs_of_blocks_or_also_matmul_results():
    plain, full, selective = (
        plan_of(decoder(), TOKENS[0], strategy)
        for strategy in ({}, {"recompute": {}}, {"recompute": {"mode": "selective"}})
    )

    def kinds_kept(plan):
        return [v.producer.kind for v in kept(plan.global_program) if v.producer.origin.module.startswith("blocks")]

    assert kinds_kept(full) == ["aten.add"] * SHAPE.depth
    costly = {"aten.linear", "aten.scaled_dot_product_attention"}
    assert set(kinds_kept(selective)) == {"aten.add", *costly}
    assert costly.isdisjoint(op.kind for op in copies(selective.global_program))
    peaks = [peak_bytes(plan.global_program) for plan in (full, selective, plain)]
    assert peaks[0] < peaks[1] < peaks[2] and peaks[0] < 0.5 * peaks[2]


def test_generated_code_hands_backward_nothing_hidden_either():
    def handed_over(depth, strategy):
        job = sgd(Decoder(Workload(16, depth, 2, 11, 8, 6)), token_loss)
        source = plan_of(job, TOKENS[0], {**strategy, "accumulate_steps": 2}).source()
        return sum(line.lstrip().startswith("frame[") for line in source.splitlines())

    assert handed_over(3, {"recompute": {}}) - handed_over(2, {"recompute": {}}) == 1
    assert handed_over(3, {}) - handed_over(2, {}) > 10


class Stateful(nn.Module):
    """Reads a buffer that it also changes, and drops attention weights."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Dropout(0.5)
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x):
        x = torch.tanh(self.drop(self.norm(self.conv(x))) * self.gain)
        self.gain = self.gain + 0.5
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)


@pytest.mark.filterwarnings("ignore:.*mixes the samples")
@pytest.mark.parametrize(("mode", "steps"), [("full", 1), ("full", 2), ("selective", 1)])
def test_dropout_is_replayed_and_buffers_update_once(mode, steps):
    def train(section):
        torch.manual_seed(0)
        images = torch.randn(3, 4, 2, 4, 4, dtype=torch.float64)
        strategy = {"seed": 1, "accumulate_steps": steps, "recompute": section}
        engine = auto.Engine(*sgd(nn.Sequential(Stateful(), Stateful()), F.mse_loss), strategy=strategy)
        losses = [engine.step((x, x)) for x in images]
        return losses, engine.state_dict(), {op.kind for op in copies(engine.plan((images[0],) * 2).global_program)}

    *plain, nothing = simulate(train, 2, (False,))[0]
    *ours, recomputed = simulate(train, 2, ({"mode": mode},))[0]
    assert not nothing and {"aten.native_dropout", "meshpass.normalise"} <= recomputed
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    assert ours[1]["0.norm.num_batches_tracked"] == 3 * steps


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
        self.second = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))

    def forward(self, x):
        return self.function(self, x)


def rows():
    generator = torch.Generator().manual_seed(0)
    return [tuple(torch.randn(2, 6, 4, dtype=torch.float64, generator=generator)) for _ in range(2)]


def net(function=lambda m, x: m.second(m.first(x))):
    return sgd(Net(function), F.mse_loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_the_model_turns_it_on(reentrant):
    def make():
        return net(lambda m, x: checkpoint(lambda h: Cube.apply(m.second(h)), m.first(x), use_reentrant=reentrant))

    program = assert_equals_reference(make, rows(), ranks=2).global_program
    assert "function" in [op.kind for op in copies(program)]
    assert {value.producer.origin.module for value in kept(program) if value.shape == (6, 8)} == {"first.0", "first.1"}
    assert not copies(plan_of(make(), rows()[0], {"recompute": False}).global_program)


def test_marks_replace_the_default_and_globs_add_to_them():
    def marked():
        job = net()
        auto.recompute(job[0].second)
        return job

    assert regions(plan_of(net(), rows()[0], {"recompute": {}}).global_program) == ["first", "second"]
    assert regions(plan_of(marked(), rows()[0], {"recompute": {}}).global_program) == ["second"]
    both = plan_of(marked(), rows()[0], {"recompute": {"modules": ["fir*"]}})
    assert regions(both.global_program) == ["first", "second"]


def test_each_call_of_a_shared_block_is_a_region():
    def make():
        return net(lambda m, x: m.first(m.first(m.first(x))))

    assert regions(assert_equals_reference(make, rows(), {"recompute": {}}, ranks=1).global_program) == ["first"] * 3


def test_a_flat_model_is_cut_at_its_repeated_layers():
    def make():
        return sgd(
            nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()))), F.mse_loss
        )

    program = assert_equals_reference(make, rows(), {"recompute": {}}, ranks=2).global_program
    assert sorted(value.producer.origin.module for value in kept(program) if value.shape == (6, 4)) == ["2", "5", "8"]


def test_a_region_on_two_meshes_repeats_no_transfer():
    def forward(m, x):
        for block, rank in ((m.first, 0), (m.second, 1)):
            x = auto.shard_op(block, auto.ProcessMesh([rank], ["dp"]))(x)
        return x

    def make():
        job = net(forward)
        auto.recompute(job[0])
        return job

    plan = assert_equals_reference(make, rows(), ranks=2)
    for rank, block in enumerate(("first", "second")):
        again = copies(plan.program(rank))
        assert f"{block}.1" in {op.origin.module for op in again}
        assert {"send", "recv"}.isdisjoint(op.kind for op in again)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt2", ["transformer.h.0", "transformer.h.1"]),
        ("t5", ["encoder.block.0", "encoder.block.1", "decoder.block.0", "decoder.block.1"]),
        pytest.param("llama", ["model.layers.0", "model.layers.1"], marks=pytest.mark.sweep),
        pytest.param("mixtral", ["model.layers.0", "model.layers.1"], marks=pytest.mark.sweep),
        pytest.param("bert", ["bert.encoder.layer.0", "bert.encoder.layer.1"], marks=pytest.mark.sweep),
        pytest.param("encoder", ["layers.layers.0", "layers.layers.1"], marks=pytest.mark.sweep),
    ],
)
def test_finds_the_blocks_of_real_models(name, expected):
    model = MODELS[name]().train()
    plan = plan_of((model, None, torch.optim.SGD(model.parameters(), lr=0.1)), batches(name)[0], {"recompute": {}})
    assert regions(plan.global_program) == expected


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradient_checkpointing_of_transformers_keeps_its_saving():
    def kept_bytes(checkpoints):
        model = MODELS["llama"]().train()
        if checkpoints:
            model.gradient_checkpointing_enable()
        plan = plan_of((model, None, torch.optim.SGD(model.parameters(), lr=0.1)), batches("llama")[0], {})
        return sum(value.nbytes for value in kept(plan.global_program))

    assert kept_bytes(True) < 0.4 * kept_bytes(False)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"modules": ["block.0"]}, "'block.0' matches no module.*\n.*Did you mean 'blocks.0'"),
        ({"modules": ["blocks"]}, r"write 'blocks\.\*'"),
        ({"mode": "some"}, "recompute.mode is 'some'"),
    ],
)
def test_bad_settings_are_refused(section, message):
    with pytest.raises(auto.StrategyError, match=message):
        plan_of(decoder(), TOKENS[0], {"recompute": section})


def test_a_model_with_nothing_repeated_is_refused():
    with pytest.raises(auto.StrategyError, match="no repeated blocks"):
        plan_of(sgd(nn.Linear(4, 4), F.mse_loss), rows()[0], {"recompute": {}})


def test_a_mark_on_a_module_that_computes_nothing_asks_for_nothing():
    model = nn.Sequential(nn.Linear(4, 4), auto.recompute(nn.Identity()))
    assert copies(plan_of(sgd(model, F.mse_loss), rows()[0], {}).global_program) == []
