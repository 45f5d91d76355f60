"""`meshpass explain`, and the same report from a plan."""

import base64
import gzip
import inspect
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner

from meshpass import auto
from meshpass.cli import build_app

HOSTILE = ["</script><img src=x onerror=alert(1)>", "[bold red]x[/]", "\x1b[2J<!--$style", "слой"]
JOB = """
import torch

def make():
    print("building")
    model = torch.nn.Sequential(torch.nn.Linear(2**14, 2**14), torch.nn.Linear(2**14, 4))
    return model, torch.nn.functional.mse_loss, torch.optim.AdamW(model.parameters()), BATCH

BATCH = torch.ones(16, 2**14), torch.ones(16, 4)
"""


class Split(nn.Module):
    def __init__(self, unruly):
        super().__init__()
        self.unruly = unruly
        self.up, self.down, self.head = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.head.requires_grad_(False)

    def forward(self, x):
        hidden = self.up(x).softmax(-1)
        return self.head((x.pinverse().T if self.unruly else x) + self.down(hidden))


def line_of(text):
    lines, first = inspect.getsourcelines(Split)
    return first + next(number for number, line in enumerate(lines) if text in line)


def plan_of(model, strategy, **options):
    engine = auto.Engine(model, F.mse_loss, torch.optim.Adam(model.parameters()), strategy=strategy)
    return engine.plan((torch.ones(12, 8), torch.ones(12, 8)), "h100", **options)


@pytest.fixture(scope="module")
def split():
    annotate = {"up.weight": ["mp", None], "down.weight": [None, "mp"]}
    return plan_of(Split(False), {"mesh": {"dp": 2, "mp": 2}, "accumulate_steps": 2, "annotate": annotate}).to_dict()


@pytest.fixture(scope="module")
def hostile():
    model = nn.Sequential()
    for name in HOSTILE:
        model.add_module(name, nn.Linear(8, 8))
    return plan_of(model, {"mesh": {"dp": 2}}, record_passes=True)


def test_parameters_have_their_layouts(split):
    rows = [
        (p["name"], p["layout"], p["local_shape"], p["local_bytes"], bool(p["updated"])) for p in split["parameters"]
    ]
    assert rows == [
        ("up.weight", "mp:Shard(0)", [4, 8], 128, True),
        ("down.weight", "mp:Shard(1)", [8, 4], 128, True),
        ("head.weight", "whole", [8, 8], 256, False),
    ]


def test_collectives_have_their_bytes_and_lines(split):
    (ranks,) = split["ranks"]
    forward = [row for row in ranks["collectives"] if (row["role"], row["carries"]) == ("forward", "activations")]
    assert [(row["axes"], row["bytes"], row["runs"], row["file"], row["line"]) for row in forward] == [
        (["mp"], 3 * 8 * 4, 2, __file__, line_of("self.up(x)")),
        (["mp"], 3 * 8 * 4, 2, __file__, line_of("self.down(hidden)")),
    ]
    gradients = [row for row in ranks["collectives"] if row["carries"] == "gradients"]
    assert {(row["kind"], *row["axes"], row["runs"]) for row in gradients} == {("all_reduce", "dp", 1)}
    assert 256 <= sum(row["bytes"] for row in gradients) <= 260  # The loss may travel with them.


def test_ops_on_whole_operands_are_named_with_the_reason():
    rows = plan_of(Split(True), {"mesh": {"mp": 2}, "annotate": {"up.weight": ["mp", None]}}).to_dict()[
        "whole_operands"
    ]
    assert [(row["op"], row["line"], row["gathered_bytes"], row["reason"]) for row in rows] == [
        ("aten.pinverse", line_of("pinverse"), 0, "it has no sharding rule"),
        ("aten.softmax", line_of("softmax"), 12 * 8 * 4, "it does not run split along mp"),
    ]


def test_memory_adds_up_by_kind(split):
    (ranks,) = split["ranks"]
    assert sum(ranks["peak_by_kind"].values()) == ranks["peak_bytes"] == split["peak_bytes"]
    assert (ranks["peak_by_kind"]["parameters"], ranks["ranks"]) == (512, [0, 1, 2, 3])
    assert ranks["peak_by_kind"]["optimizer"] >= 512 and 256 <= ranks["peak_by_kind"]["gradients"] <= 512


def test_repeated_layers_share_a_row():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(12)))
    plan = plan_of(model, {})
    assert re.search(r"^\{0-11\}\.weight +8x8 +whole", plan.explain(), re.MULTILINE)
    assert len(plan.to_dict()["parameters"]) == 12


def test_names_stay_text_in_a_terminal(hostile):
    text = hostile.explain()
    assert "\x1b" not in text
    assert all(f"{name}.weight".replace("\x1b", "\\x1b") in text for name in HOSTILE)


class Elements(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_is_self_contained_and_holds_each_pass(hostile):
    page = Elements(hostile.to_html(HOSTILE[0]))
    assert [tag for tag, _ in page.tags if tag in ("script", "img", "link")] == ["script", "script"]
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.tags)
    data = json.loads(next(text for text in page.texts if text.startswith('{"title"')))
    assert data["title"] == HOSTILE[0]
    assert max(sum(point[1:]) for point in data["classes"][0]["memory"]) == hostile.estimate.peak_bytes
    ir = json.loads(gzip.decompress(base64.b64decode(data["ir"])))
    names = [one["name"] for one in data["passes"]]
    texts = dict(zip(names, ("\n".join(ir["lines"][i] for i in step[0][1]) for step in ir["programs"]), strict=True))
    assert set(hostile.to_dict()["passes"]) < set(names)
    assert "backward(" in texts["differentiate"] and "backward(" not in texts["complete"]
    assert texts[names[-1]] == str(hostile.program(0))


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_the_page_and_shows_names_as_text(hostile, tmp_path):
    (file := tmp_path / "plan.html").write_text(hostile.to_html(HOSTILE[0]))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom virtual-time-budget=10000" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    page = Elements(subprocess.run([*command, file.as_uri()], capture_output=True, text=True, check=True).stdout)
    tags = {tag for tag, _ in page.tags}
    assert {"polygon", "rect", "td"} <= tags and "img" not in tags
    assert all(f"{name}.weight" in page.texts for name in HOSTILE)


@pytest.fixture
def explain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "huge_job.py").write_text(JOB)
    (tmp_path / "s.yaml").write_text("mesh: {dp: -1, mp: 2}\ndevice: cuda\nannotate: {0.weight: [mp, null]}")
    (tmp_path / "fixed.yaml").write_text("mesh: {dp: 2}")
    (tmp_path / "small.yaml").write_text("preset: a100\nmemory: 1GiB")
    return lambda *args: CliRunner().invoke(build_app(), ["explain", "huge_job.py:make", *args], catch_exceptions=False)


def test_the_command_needs_no_weights_and_no_gpu(explain, tmp_path):
    result = explain(
        "--strategy", "s.yaml", "--cluster", "small.yaml", "--ranks", "16", "--json", "--html", "plan.html"
    )
    facts = json.loads(result.stdout)
    assert (facts["mesh"], facts["fits"], facts["cluster"]["title"]) == ({"dp": 8, "mp": 2}, False, "small.yaml")
    assert facts["parameters"][0]["local_bytes"] == 2**29
    assert "does not fit" in facts["warnings"][0]
    assert "huge_job.py:make" in (tmp_path / "plan.html").read_text()


def test_without_a_strategy_the_command_fills_a_node(explain):
    assert re.search(r"^mesh +dp8\n", explain("--cluster", "h100").stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--cluster h100 --strategy fixed.yaml --ranks 4", "--ranks is 4, but the mesh"),
        ("--cluster h100 --strategy s.yaml --ranks 3", "2 does not divide the 3 ranks"),
        ("--cluster h100 --html absent/plan.html", "folder that exists"),
        ("--cluster v100", "no cluster preset"),
    ],
)
def test_the_command_refuses_bad_options(explain, args, message):
    with pytest.raises(auto.MeshpassError, match=message):
        explain(*args.split())
