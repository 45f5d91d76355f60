"""What a plugin can add: op records, capture and kernel passes, points, data axes and tools."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from small_jobs import Custom, batch, batches, sgd
from torch import nn
from typer.testing import CliRunner

from meshpass import auto
from meshpass.cli import build_app
from meshpass.ops import ENTRIES
from meshpass.plugin import Builder, Cluster, OpRecord, PrePass, Rule, hookimpl, inline, op_seconds
from meshpass.plugin.kernels import Call, KernelPass, Var
from meshpass.testing import assert_equals_reference, only_plugins, simulate

aten = torch.ops.aten


def plugin(**returned):
    """A plugin whose hook `meshpass_KEY` returns each value."""
    return SimpleNamespace(**{f"meshpass_{key}": hookimpl(lambda v=value: v) for key, value in returned.items()})


def a_pass(kind, apply, **declared):
    return type("Made", (kind,), {"name": "made", "apply": staticmethod(apply), **declared})()


@torch.library.custom_op("opened::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.T


@torch.library.custom_op("opened::count", mutates_args=["total"])
def count(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(1)


project.register_fake(lambda x, weight: x.new_empty(len(x), len(weight)))
PROJECT = OpRecord(
    rule=lambda op: Rule.of(op, ["bk", "nk"], ["bn"], linear=[{0}, {1}]),
    flops=lambda operands, results, _: 2 * results[0][0] * results[0][1] * operands[0][1],
    precision="low",
    backward=lambda args, _, gradients: (gradients[0] @ args["weight"], gradients[0].T @ args["x"]),
)


def use_project(program, _context):
    for op in program.find("aten.linear"):
        op.result.replace_uses(Builder(program).before(op).call(torch.ops.opened.project.default, *op.operands))


def unbiased():
    return sgd(nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 3, bias=False)), F.mse_loss)


def test_each_built_in_op_has_one_entry():
    assert [kind for kind, entries in Counter(kind for kind, _ in ENTRIES).items() if entries > 1] == []


@pytest.mark.parametrize("when", ["capture", "forward"])
def test_a_record_gives_an_op_its_rule_cost_and_backward(when):
    strategy = {"mesh": {"dp": 2, "x": 2}, "accumulate_steps": 2, "annotate": {"2.weight": [None, "x"]}}
    with only_plugins(
        own=plugin(ops={"opened.project": PROJECT}, pre_passes=[a_pass(PrePass, use_project, when=when)])
    ):
        plan = assert_equals_reference(unbiased, batches(8, 8), strategy, ranks=4)
    first, _ = plan.global_program.find("opened.project")
    assert not plan.without_rule and first.flops == 2 * 4 * 6 * 4
    slow = Cluster.load({"preset": "h100", "float32_flops": 1.0, "half_flops": 1.0})
    assert op_seconds(first, slow) > 10


def test_a_capture_pass_sees_the_whole_batch_and_a_forward_pass_a_micro_batch():
    seen = {}

    def note(when):
        def apply(program, _context):
            seen[when] = program.find("aten.linear")[0].result.shape[0]

        return a_pass(PrePass, apply, when=when, name=when)

    with only_plugins(own=plugin(pre_passes=[note("forward"), note("capture")])):
        auto.Engine(*unbiased(), strategy={"accumulate_steps": 2}).plan(batch(6))
    assert list(seen.items()) == [("capture", 6), ("forward", 3)]


def test_an_op_that_only_mutates_runs_once_in_each_micro_batch():
    def apply(program, _context):
        op = program.find("aten.linear")[0]
        Builder(program).after(op).call_op(torch.ops.opened.count.default, program.states["total"].value, op.result)

    def run():
        model = Custom(lambda self, x: self.a(x) + 0 * self.total, a=nn.Linear(4, 3))
        model.register_buffer("total", torch.zeros(()))
        engine = auto.Engine(*sgd(model, F.mse_loss), strategy={"accumulate_steps": 3})
        engine.step(batch(6))
        return engine.state_dict()["total"].item()

    with only_plugins(own=plugin(ops={"opened.count": OpRecord(has_effect=True)}, pre_passes=[a_pass(PrePass, apply)])):
        assert simulate(run, 2) == [3, 3]


def test_inline_replaces_an_op_by_plain_torch():
    def tanh(x, doubled):
        return torch.sigmoid(x * doubled) * torch.tensor([2.0], dtype=x.dtype) - 1

    def apply(program, context):
        for op in program.find("aten.tanh"):
            op.result.replace_uses(*inline(Builder(program).before(op), context, tanh, op["self"], doubled=2))

    with only_plugins(own=plugin(pre_passes=[a_pass(PrePass, apply)])):
        plan = assert_equals_reference(unbiased, batches(6, 6), {"accumulate_steps": 2}, ranks=2)
    assert plan.global_program.find("aten.sigmoid") and not plan.global_program.find("aten.tanh")


def test_points_order_passes_that_know_nothing_of_each_other():
    passes = [
        a_pass(PrePass, lambda *_: None, name="a", after=("precision chosen",)),
        a_pass(PrePass, lambda *_: None, name="z", before=("layouts asked",)),
        a_pass(PrePass, lambda *_: None, name="amp"),
    ]
    with only_plugins(own=plugin(pre_passes=passes)):
        assert auto.Engine(*unbiased()).plan(batch()).compiled.passes == ["z", "amp", "a"]
        printed = CliRunner().invoke(build_app(), ["passes"]).output
    assert printed.index(" z ") < printed.index("[layouts asked]") < printed.index(" amp ")


@pytest.mark.parametrize(
    ("declared", "message"),
    [({"after": ("precision choosen",)}, "which is no point"), ({"after": ("layouts final",)}, "cannot be ordered")],
)
def test_a_wrong_point_is_an_error(declared, message):
    with only_plugins(own=plugin(pre_passes=[a_pass(PrePass, print, **declared)])):
        engine = auto.Engine(*unbiased())
        with pytest.raises(auto.PluginError, match=message):
            engine.plan(batch())


@pytest.mark.parametrize("when", ["simplified", "final"])
def test_a_kernel_pass_changes_what_runs(when):
    def apply(program, _context):
        for call in program.calls:
            if call.name in ("tanh", "tanh_"):
                call.function = aten.sin.default

    with only_plugins(own=plugin(kernel_passes=[a_pass(KernelPass, apply, when=when)])):
        model, *rest = unbiased()
        x, y = batch()
        expected = F.mse_loss(model[2](model[0](x).sin()), y)
        engine = auto.Engine(model, *rest)
        assert "float64[6, 6] = aten.sin" in str(engine.plan((x, y)).kernels())
        torch.testing.assert_close(engine.step((x, y)), expected)


def test_a_kernel_pass_that_breaks_the_calls_is_named():
    def apply(program, _context):
        program.calls.append(Call(aten.sin.default, [Var()], {}, Var(), program.calls[-1].op))

    with only_plugins(own=plugin(kernel_passes=[a_pass(KernelPass, apply)])):
        engine = auto.Engine(*unbiased())
        with pytest.raises(auto.PluginError, match="'own' failed while running the kernel pass 'made'"):
            engine.step(batch())


@pytest.mark.parametrize("mesh", [{"dp": 2, "ep": 3}, {"ep": 3, "dp": 2}, {"ep": 2}])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_the_batch_is_split_over_a_plugins_data_axis(mesh, micro_batches):
    strategy, ranks = {"mesh": mesh, "accumulate_steps": micro_batches}, torch.Size(mesh.values()).numel()
    with only_plugins(own=plugin(data_axes=["ep"])):
        plan = assert_equals_reference(unbiased, batches(12, 7), strategy, ranks=ranks)
    assert {op.kind for op in plan.program(0).ops} & {"all_gather", "all_to_all", "send"} == set()
    assert plan.program(0).inputs[0].value.local_shape(0)[0] == 12 // micro_batches // ranks


@pytest.mark.parametrize("samples", [8, 6])
def test_shares_are_numbered_over_all_data_axes(samples):
    whole = batch(samples)

    def run(local):
        torch.manual_seed(0)
        engine = auto.Engine(*unbiased(), strategy={"mesh": {"ep": 2, "dp": 2}})
        assert engine.data_size == 4
        own = tuple(tensor.tensor_split(4)[engine.data_rank] for tensor in whole)
        return engine.step(own if local else whole, local=local), engine.state_dict()

    with only_plugins(own=plugin(data_axes=["ep"])):
        torch.testing.assert_close(simulate(run, 4, [True]), simulate(run, 4, [False]))


def test_a_plugin_can_stand_in_for_a_built_in_tool():
    tools = SimpleNamespace(meshpass_tools=hookimpl(lambda name: [lambda plan: f"on {plan.mesh}"] * (name == "tables")))
    with only_plugins(own=tools):
        plan = auto.Engine(*unbiased()).plan(batch())
        assert plan.explain() == f"on {plan.mesh}"


def test_cuda_graphs_without_their_plugin_say_what_to_install():
    with only_plugins(), pytest.warns(auto.MeshpassWarning, match="Install meshpass-cuda"):
        auto.Engine(*unbiased(), strategy={"cuda_graphs": True}).step(batch())


@torch.library.custom_op("opened::track", mutates_args=["peak"])
def track(peak: torch.Tensor, x: torch.Tensor) -> None:
    peak.copy_(torch.maximum(peak, x.abs().amax(0)))


def test_a_model_may_call_an_op_that_mutates_a_buffer():
    def forward(self, x):
        hidden = self.a(x)
        track(self.peak, hidden.detach())
        return hidden / self.peak

    def make():
        model = Custom(forward, a=nn.Linear(4, 3))
        model.register_buffer("peak", torch.zeros(3))
        return sgd(model, F.mse_loss)

    assert_equals_reference(make, batches(6, 6, 6), ranks=2)


LOGGED = []


@torch.library.custom_op("opened::log", mutates_args=())
def log(x: torch.Tensor) -> None:
    LOGGED.append(x.shape)


log.register_fake(lambda x: None)


def test_an_effect_that_the_model_calls_is_kept():
    def forward(self, x):
        log(x)
        return self.a(x)

    with only_plugins(own=plugin(ops={"opened::log": OpRecord(has_effect=True)})):
        engine = auto.Engine(*sgd(Custom(forward, a=nn.Linear(4, 3)), F.mse_loss))
        for one in batches(6, 6):
            engine.step(one)
    assert LOGGED == [(6, 4)] * 2


def test_a_hook_that_returns_a_name_for_a_list_is_named():
    with only_plugins(own=plugin(data_axes="ep")), pytest.raises(auto.PluginError, match="'ep', not a list"):
        auto.Engine(*unbiased())
