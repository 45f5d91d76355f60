"""The tutorial's plugin and a generated one are installed, listed and tested as their authors would."""

import importlib
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import tiny_models
import torch
from torch import nn
from typer.testing import CliRunner

from meshpass import auto
from meshpass.cli import build_app
from meshpass.hooks.registry import available_plugins
from meshpass.testing import assert_equals_reference, only_plugins

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples" / "meshpass-compress"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_plugin(name):
    return CliRunner().invoke(build_app(), ["new-plugin", name], catch_exceptions=False)


def test_both_install_are_listed_and_pass_their_tests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert new_plugin("My-Pass").exit_code == 0
    projects = [tmp_path / "meshpass-my-pass", EXAMPLE]
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", "site", *projects)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "COLUMNS": "200"}
    listed = run(Path(sysconfig.get_path("scripts")) / "meshpass", "plugins", env=environment)
    assert re.search(r"my_pass +meshpass-my-pass +0.1.0 +my_pass +pre_passes", listed) and "meshpass-compress" in listed
    options = ["-p", "no:cacheprovider", "-p", "no:logging", "-c", projects[0] / "pyproject.toml"]
    assert " 9 passed" in run(sys.executable, "-m", "pytest", *options, *projects, env=environment)


@pytest.mark.parametrize(
    ("name", "message"),
    [("../up", "cannot name"), ("class", "cannot name"), ("mesh", "is taken"), ("amp", "is taken"), ("old", "exists")],
)
def test_a_bad_name_writes_nothing(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "meshpass-old").mkdir()
    with pytest.raises(auto.MeshpassError, match=message):
        new_plugin(name)
    assert [path.name for path in tmp_path.rglob("*")] == ["meshpass-old"]


def test_both_work_beside_the_bundled_plugins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new_plugin("norms")
    plugins = {info.name: info.load() for info in available_plugins()}
    for name, folder in (("norms", tmp_path / "meshpass-norms"), ("compress", EXAMPLE)):
        monkeypatch.syspath_prepend(folder)
        plugins[name] = importlib.import_module(f"meshpass_{name}")
    model, sections = tiny_models.gpt2(), {name: {} for name in ("norms", "compress", "pipeline")}
    strategy = {"mesh": {"pp": 2, "dp": 2}, "accumulate_steps": 2, "sharding": {"stage": 2}, **sections}
    with only_plugins(**plugins):
        report = auto.verify(
            model, None, torch.optim.AdamW(model.parameters()), tiny_models.batches("gpt2", 4)[0], strategy
        )
    assert report.ok and report.precision is torch.bfloat16, report


def test_the_tutorial_quotes_the_example_and_its_pass_is_short():
    sources = [file.read_text() for file in (*EXAMPLE.parent.rglob("*.py"), EXAMPLE / "pyproject.toml")]
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", (ROOT / "docs" / "writing-a-plugin.md").read_text(), re.S)
    assert len(blocks) > 4
    for block in blocks:
        assert any(block in source for source in sources), block
    assert len((EXAMPLE / "meshpass_compress" / "gradients.py").read_text().splitlines()) < 60


def test_every_hook_is_documented():
    hooks = {name for name, caller in vars(auto.Strategy().registry._manager.hook).items() if caller.has_spec()}
    assert hooks == set(re.findall(r"^\| `(meshpass_\w+)\(", (ROOT / "docs" / "plugins.md").read_text(), re.M))


@pytest.mark.parametrize(("mesh", "real"), [({"mp": 2}, True), ({"dp": 2, "mp": 3}, False)])
def test_the_fused_head_equals_the_reference_and_no_rank_holds_all_logits(monkeypatch, mesh, real):
    def make():
        model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 12, bias=False)).double()
        return model, nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 0.1)

    monkeypatch.syspath_prepend(EXAMPLE.parent)
    batch = torch.linspace(-1, 1, 32).double().reshape(8, 4).sin(), torch.tensor([0, 11, -100, 5, 6, 3, 8, 8])
    strategy = {"mesh": mesh, "accumulate_steps": 2}
    with only_plugins(fused=importlib.import_module("fused_head")):
        assert_equals_reference(make, [batch] * 2, strategy, ranks=mesh["mp"] * mesh.get("dp", 1), real=real)
        plan = auto.Engine(*make(), strategy=strategy).plan(batch)
    assert plan.compiled.mixing_op is None
    assert not [v for op in plan.program(0).ops for v in op.results if 12 in v.local_shape(0)[1:]]


def test_the_list_of_passes_is_in_running_order(tmp_path):
    (tmp_path / "all.yaml").write_text(
        "{amp: {dtype: fp16}, mpu: {sequence_parallel: true}, pipeline, recompute, sharding, context, expert, "
        "float8, offload}"
    )
    printed = CliRunner().invoke(build_app(), ["passes", "--strategy", str(tmp_path / "all.yaml")]).output
    listed = (ROOT / "docs" / "passes.md").read_text().partition("## The bundled passes")[2]
    names = [point or name for point, name in re.findall(r"^  (?:\[(.*?)\]|(\S+))", printed, re.M)]
    assert names == re.findall(r"^\| \w+ \| [`*]+([\w. ]+)[`*]+ \|", listed, re.M)
