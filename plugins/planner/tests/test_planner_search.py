"""The search, with the core alone and with a third party's plugins."""

import re
from types import SimpleNamespace

import pytest
import torch
import yaml
from planner_jobs import SCALE_FREE, mlp, on_meta, pair, planned, trainer, transformer, with_planner
from torch import nn
from typer.testing import CliRunner

from meshpass import auto
from meshpass.cli import build_app
from meshpass.errors import PluginError, StrategyError
from meshpass.plugin import (
    Choice,
    Cluster,
    DistAttr,
    PrePass,
    Section,
    Shard,
    Workbench,
    hookimpl,
    shard_tensor,
    workbench,
)
from meshpass.testing import assert_equals_reference, only_plugins, simulate


def tall(*between):
    """A job whose memory is nearly all activations."""
    batch = [torch.empty(4096, 256, device="meta")] * 2
    return on_meta(lambda: nn.Sequential(*mlp(256, 256, 256), *between, *mlp(256, 256, 256)), batch)


def wide():
    """A job whose memory is nearly all weights."""
    return on_meta(lambda: mlp(4096, 4096, 4096), pair((8, 4096), (8, 4096)))


def peak_of(job, resolution, ranks):
    return workbench(job, resolution.strategy, ranks).estimate(resolution.strategy, Cluster.load("h100")).peak_bytes


def test_micro_batches_are_taken_only_to_fit():
    job = tall()
    roomy = planned(job, 1)
    limit = peak_of(job, roomy, 1) * 3 // 4
    tight = planned(job, 1, memory_limit=limit)
    assert (roomy.strategy.accumulate_steps, tight.strategy.accumulate_steps) == (1, 2)
    assert peak_of(job, tight, 1) <= limit


def test_a_value_equal_to_the_default_stays_fixed():
    with pytest.raises(StrategyError, match="So would leaving accumulate_steps to the planner"):
        planned(tall(), 1, {"accumulate_steps": 1}, memory_limit="24MiB")


def test_a_model_that_mixes_samples_gets_no_micro_batches():
    with pytest.raises(StrategyError, match="Micro-batches were not tried, since .*batch_norm"):
        planned(tall(nn.BatchNorm1d(256)), 1, memory_limit="24MiB")
    assert planned(tall(nn.BatchNorm1d(256)), 1, {"accumulate_steps": 4}).strategy.accumulate_steps == 4


def test_when_nothing_fits_it_says_what_would():
    with pytest.raises(
        StrategyError, match=r"Nothing fits in 200MiB a device on 2 ranks.* is [\d.]+MiB over"
    ) as caught:
        planned(wide(), 2, memory_limit="200MiB")
    enough = re.search(r"A memory_limit of (\S+) would fit", str(caught.value))[1]
    ranks = int(re.search(r"So would (\d+) ranks", str(caught.value))[1])
    assert planned(wide(), 2, memory_limit=enough).strategy.mesh == {"mp": 2}
    assert planned(wide(), ranks, memory_limit="200MiB").strategy.mesh == {"mp": ranks}


def test_ops_are_split_across_nodes_only_to_fit():
    cluster = {"preset": "h100", "devices_per_node": 2}
    assert list(planned(wide(), 4, cluster=cluster).strategy.mesh.items()) == [("dp", 2), ("mp", 2)]
    assert planned(wide(), 4, cluster=cluster, memory_limit="200MiB").strategy.mesh == {"mp": 4}


def test_the_users_annotations_stay():
    given = {"0.weight": {"mp": "Shard(1)"}}
    annotate = planned(wide(), 2, {"annotate": given}).strategy.annotate
    assert list(annotate.items())[-1] == ("0.weight", {"mp": "Shard(1)"})
    assert "2.weight" in annotate


def test_a_model_that_annotates_itself_is_captured_for_each_mesh():
    class Annotated(nn.Sequential):
        def forward(self, x):
            return self[2](shard_tensor(self[1](self[0](x)), None, {"mp": Shard(1)}))

    make, strategy = trainer(lambda: Annotated(*mlp(16, 64, 16))), {"planner": {"cluster": SCALE_FREE}}
    with with_planner():
        plan = assert_equals_reference(make, [pair((2, 16), (2, 16))], strategy, ranks=2)
    assert plan.global_program.states["0.weight"].value.layout["mp"] == Shard(0)


class ColumnsSection(Section):
    name = "columns"
    dim: int = 0


class SplitMatrices(PrePass):
    name = "columns"

    def apply(self, program, context):
        for state in program.states.values():
            if len(state.value.shape) == 2:
                state.value.dist = DistAttr(program.mesh, {"cp": Shard(context.strategy.columns.dim)})


def columns(*choices):
    """A third party's plugin, which splits every matrix along an axis of its own."""
    offered = choices or [Choice({"mesh": {"cp": 4}, "columns": {"dim": dim}}) for dim in (0, 1)]
    return {
        "columns": SimpleNamespace(
            meshpass_sections=hookimpl(lambda: [ColumnsSection]),
            meshpass_pre_passes=hookimpl(lambda: [SplitMatrices()]),
            meshpass_choices=hookimpl(lambda: offered),
        )
    }


# The planner's own splits stay inside a node, which here is one device.
APART = {"preset": "h100", "devices_per_node": 1}


def test_a_third_partys_choice_is_priced_by_compiling_it():
    assert planned(wide(), 4, plugins=columns(), cluster=APART).strategy.mesh == {"cp": 4}
    assert planned(tall(), 4, plugins=columns(), cluster=APART).strategy.mesh == {"dp": 4}


def test_what_the_user_set_of_a_third_partys_section_stays():
    def chosen(job, section):
        return planned(job, 4, {"columns": section}, columns(), cluster=APART).strategy

    assert [chosen(tall(), {"dim": dim}).columns.dim for dim in (0, 1)] == [0, 1]
    assert chosen(tall(), {}).mesh == {"cp": 4}
    assert chosen(wide(), {"enable": False}).mesh == {"dp": 4}


def test_a_choice_that_does_not_compile_is_reported_and_passed_over():
    resolution = planned(wide(), 4, plugins=columns(Choice({"mesh": {"xp": 4}, "columns": {}})), cluster=APART)
    assert resolution.strategy.mesh == {"dp": 4}
    assert "Could not compile xp4, columns" in resolution.report


def test_a_choice_may_not_set_what_is_not_its_plugins():
    with pytest.raises(PluginError, match="'columns' offers a choice that sets max_grad_norm"):
        planned(wide(), 4, plugins=columns(Choice({"max_grad_norm": 1.0})))


@pytest.mark.parametrize(("splits", "most_micro_batches"), [("samples", 1), ("positions", 4)])
def test_an_axis_that_replicates_the_weights_is_sketched_as_a_part_of_dp(splits, most_micro_batches):
    seen = []
    choice = Choice({"mesh": {"cp": 4}, "columns": {}}, seen.append, splits, lambda mesh: mesh.size("dp") == 8)
    resolution = planned(wide(), 8, {"columns": {}}, columns(choice), cluster=APART)
    assert list(resolution.strategy.mesh.items()) == [("dp", 2), ("cp", 4)]
    assert {sketch.mesh.dim_names for sketch in seen} == {("dp",)}
    assert max(sketch.micro_batches for sketch in seen) == most_micro_batches
    assert {sketch.share * sketch.micro_batches for sketch in seen} == {1 / 8}


def test_tuning_keeps_the_fastest_that_was_timed(monkeypatch):
    timed, real = [], Workbench.time

    def later_is_faster(bench, strategy, steps):
        timed.append(strategy)
        return min(real(bench, strategy, steps), 1e-6) / len(timed)

    def rank():
        strategy = {"planner": {"cluster": SCALE_FREE, "tune": True, "tune_candidates": 3, "tune_steps": 1}}
        return auto.Engine(*trainer(lambda: transformer(depth=1))(), strategy=strategy).resolve(pair(*[(4, 4, 32)] * 2))

    monkeypatch.setattr(Workbench, "time", later_is_faster)
    with with_planner():
        first, second = simulate(rank, 2)
    assert len(timed) == 3
    assert first.strategy == second.strategy == timed[-1]
    assert "Timed" in first.report


@pytest.mark.parametrize("exhausted", [1, 99])
def test_a_candidate_that_runs_out_of_memory_is_passed_over(monkeypatch, exhausted):
    timed = []

    def time(_bench, strategy, _steps):
        timed.append(strategy)
        return float("inf") if len(timed) <= exhausted else len(timed)

    def rank():
        strategy = {"planner": {"cluster": SCALE_FREE, "tune": True, "tune_candidates": 2}}
        return auto.Engine(*trainer(lambda: mlp(8, 32, 8))(), strategy=strategy).resolve(pair(*[(4, 8)] * 2))

    monkeypatch.setattr(Workbench, "time", time)
    with with_planner():
        first, second = simulate(rank, 2)
    assert first.strategy == second.strategy and "out of memory" in first.report
    assert first.strategy == timed[1] if exhausted == 1 else "The smallest is chosen" in first.report


JOB = """
import torch
def job():
    model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 2048))
    return model, torch.nn.functional.mse_loss, torch.optim.AdamW(model.parameters()), [torch.zeros(8, 2048)] * 2
"""


def test_the_command_prints_or_writes_an_ordinary_strategy(tmp_path):
    (tmp_path / "job.py").write_text(JOB)

    def run(*arguments):
        with with_planner():
            command = ["plan", f"{tmp_path}/job.py:job", "--cluster", "h100", *arguments]
            return CliRunner().invoke(build_app(), command, catch_exceptions=False).output

    printed = yaml.safe_load(run("--ranks", "4", "--memory-limit", "64MiB"))
    assert "chosen" in run("--ranks", "4", "--memory-limit", "64MiB", "--output", str(tmp_path / "plan.json"))
    with only_plugins():
        assert auto.Strategy(tmp_path / "plan.json") == auto.Strategy(printed)
    assert printed["mesh"] == {"mp": 4}
    with pytest.raises(StrategyError, match="--ranks is 2, but the mesh"):
        run("--ranks", "2", "--strategy", str(tmp_path / "plan.json"))
    with pytest.raises(StrategyError, match="planner.memory_limit is 'lots'"):
        run("--memory-limit", "lots")
