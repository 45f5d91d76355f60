"""A plugin's mistake is caught, and the error names the plugin."""

import pytest
import torch
from small_jobs import batch, regression

from meshpass import auto
from meshpass.plugin import Builder, DistAttr, Partial, Phase, PostPass, PrePass, Rule, Section, Shard, hookimpl
from meshpass.testing import assert_equals_reference, only_plugins, simulate

aten = torch.ops.aten


def plugin_with(kind, apply, **settings):
    one = type(
        "Mistaken", (kind,), {"name": "mistaken", "apply": lambda _, program, context: apply(program), **settings}
    )
    hook = "meshpass_pre_passes" if kind is PrePass else "meshpass_post_passes"
    return only_plugins(careless=type("Plugin", (), {hook: hookimpl(lambda self: [one()])})())


def splits_an_input(program):
    program.inputs[0].value.dist = DistAttr(program.mesh, {"dp": Shard(1)})


def scales_by_rank(program):
    op = program.find("aten.tanh")[0]
    op.result.replace_uses(
        Builder(program).after(op).call(aten.mul.Tensor, op.result, 1 + (program.rank == 2), dist=op.result.dist)
    )


def only_mutates(program):
    op = program.find("aten.tanh")[0]
    Builder(program).after(op).call(aten.mul_.Tensor, op.result, 2)


@pytest.mark.parametrize(
    ("kind", "apply", "message"),
    [
        (PrePass, splits_an_input, "Leave an input's layout alone"),
        (PostPass, scales_by_rank, "ranks 0 and 2 different programs"),
        (PrePass, only_mutates, "changes its argument 'self' in place"),
    ],
)
def test_the_error_names_the_plugin(kind, apply, message):
    with plugin_with(kind, apply), pytest.raises(auto.PluginError, match=f"'careless' failed.*{message}"):
        auto.Engine(*regression(), strategy={"mesh": {"dp": 4}}).plan(batch(8))


def test_a_post_pass_may_ask_the_rank_for_local_shapes():
    shapes = set()
    with plugin_with(PostPass, lambda program: shapes.add(program.inputs[0].value.local_shape(program.rank))):
        assert_equals_reference(regression, [batch(7)], ranks=4)
    assert shapes == {(2, 4), (1, 4)}


def test_a_state_of_partial_terms_is_saved_as_their_sum(tmp_path):
    def totals_inputs(program):
        dist = DistAttr(program.mesh, {"dp": Partial()})
        state = program.add_state("total", dist, initial=torch.ones((), dtype=torch.float64))
        builder = Builder(program, phase=Phase.AFTER)
        term = builder.call(aten.sum.default, program.inputs[0].value, dist=dist)
        builder.write_state(state, total := builder.call(aten.add.Tensor, state.value, term, dist=dist))
        builder.output(total, "total")

    def run(loads):
        engine = auto.Engine(*regression())
        if loads:
            engine.load(tmp_path)
        engine.step(batch())
        engine.save(tmp_path)
        return engine.logs["total"].item()

    with plugin_with(PrePass, totals_inputs, when="step"):
        found = [simulate(run, ranks, [loads])[0] for ranks, loads in ((2, False), (3, True))]
    assert found == pytest.approx([1 + steps * batch()[0].sum().item() for steps in (1, 2)], abs=1e-12)


class WrongRule:
    @hookimpl
    def meshpass_sections(self):
        return [type("Off", (Section,), {"name": "wrong", "__module__": __name__})]

    @hookimpl
    def meshpass_sharding_rules(self):
        return {"aten.tanh": lambda op: Rule.of(op, ["__"], ["__"])}


@pytest.mark.parametrize(
    ("strategy", "gathers"), [({}, False), ({"wrong": {}}, True), ({"wrong": {"enable": None}}, True)]
)
def test_a_plugins_rules_count_only_while_its_section_is_on(strategy, gathers):
    with only_plugins(wrong=WrongRule()):
        plan = auto.Engine(*regression(), strategy={"mesh": {"dp": 2}, **strategy}).plan(batch())
    assert bool(plan.program(0).find("all_gather")) == gathers
