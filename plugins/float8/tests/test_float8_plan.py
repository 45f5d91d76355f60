"""Which linears are chosen, what travels, and what `verify` makes of it. None of this needs torchao."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from float8_jobs import RECIPES, WIDTH, batch, error, job, trained
from torch import nn

import meshpass_float8
import meshpass_sharding
from meshpass import auto
from meshpass.plugin import Phase, StrategyError
from meshpass.testing import only_plugins, received_bytes, simulate
from meshpass_float8 import convert

sweep = pytest.mark.sweep


def plan_of(make, example, **strategy):
    return auto.Engine(*make(), strategy=strategy).plan(example)


def notes(plan):
    return [note for note in plan.compiled.notes if note.startswith("float8")]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.odd, self.body = nn.Linear(10, WIDTH), nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        self.chooser, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = self.body(self.odd(x))
        scores = self.chooser(x).softmax(-1)
        return self.last(x * scores.gather(-1, scores.topk(1).indices))


def regression(kind, **options):
    model, _, optimizer = job(kind, **options)
    return model, F.mse_loss, optimizer


def mixed_plan(**section):
    example = torch.randn(4, 10).double(), torch.randn(4, WIDTH).double()
    return plan_of(partial(regression, Mixed), example, float8=section)


def test_the_default_choice():
    plan = mixed_plan()
    assert notes(plan) == [
        "float8 passes over odd: the kernel takes multiples of 16, and the weight is 16 x 10",
        "float8 passes over chooser: a router runs in float8 only if `include` names it",
        "float8 passes over last: a head runs in float8 only if `include` names it",
        "float8 (tensorwise, emulated) converts body.0, body.1",
    ]
    assert sum(call.kernel is torch.ops.meshpass_float8.scaled_mm.default for call in plan.kernels(0).calls) == 2 * 3


def test_globs():
    assert notes(mixed_plan(include=["body", "l*", "odd"], exclude=["*.0"]))[1:] == [
        "float8 passes over body.0: excluded",
        "float8 passes over chooser: not included",
        "float8 (tensorwise, emulated) converts body.1, last",
    ]
    with pytest.raises(StrategyError, match=r"float8.exclude: 'bodi' matches no linear layer.\s+Did you mean 'body'"):
        mixed_plan(exclude=["bodi"])


@sweep
def test_a_fused_head_is_reported():
    plan = plan_of(job, batch(0), float8={"include": ["*"]}, fusion={})
    assert "float8 passes over head: another pass has replaced the product" in notes(plan)


class Written(nn.Module):
    """Two layers, in each way that a model may write them."""

    def __init__(self, form):
        super().__init__()
        first, second = torch.randn(64, 32) / 8, torch.randn(32, 64) / 8
        self.form, self.is_flipped = form, form in ("addmm", "matmul")
        self.first, self.second = (nn.Parameter(w.T.contiguous() if self.is_flipped else w) for w in (first, second))

    def layer(self, x, weight):
        if self.form == "addmm":
            return torch.addmm(x.new_ones(weight.shape[1]), x, weight) - 1
        return F.linear(x, weight) if self.form == "linear" else x @ (weight if self.is_flipped else weight.T)

    def forward(self, x):
        return self.layer(self.layer(x.tanh(), self.first).tanh(), self.second)


def rows(dtype=torch.float64):
    return tuple(torch.randn(2, 8, 32, dtype=dtype, generator=torch.Generator().manual_seed(0)))


@sweep
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("form", ["addmm", "matmul", "transposed"])
def test_every_way_to_write_a_linear_gives_the_same(form, recipe):
    strategy = {"float8": {"recipe": recipe, "include": ["*"]}, "sharding": {"stage": 3}}
    expected, _ = trained(partial(regression, Written, form="linear"), [rows()], strategy, 2)
    found, plan = trained(partial(regression, Written, form=form), [rows()], strategy, 2)
    found = {name: t.T if t.dim() == 2 and form != "transposed" else t for name, t in found.items()}
    assert error(found, expected) < 1e-5
    gathered = [v for op in plan.program(0).find("all_gather") for v in op.results if v.numel == 64 * 32]
    assert {value.dtype for value in gathered} == {torch.float8_e4m3fn}


@pytest.mark.parametrize(
    ("recipe", "scales"),
    [("tensorwise", 0), pytest.param("rowwise", 96, marks=sweep), pytest.param("rowwise_with_gw_hp", 96, marks=sweep)],
)
def test_stage_3_gathers_one_byte_for_each_element(recipe, scales):
    def gathered(section):
        strategy = {"float8": section, "sharding": {"stage": 3}, "accumulate_steps": 2}
        engine = auto.Engine(*regression(Written, form="linear", dtype=torch.float32), strategy=strategy)
        engine.step(rows(torch.float32))
        before = received_bytes()
        engine.step(rows(torch.float32))
        return (received_bytes() - before)["all_gather"]

    with only_plugins(float8=meshpass_float8, sharding=meshpass_sharding):
        plain, small = (simulate(gathered, 2, (one,))[0] for one in (False, {"recipe": recipe, "include": ["*"]}))
    # In each micro-batch a rank receives half of both weights, and in backward of the second again.
    elements = 2 * 3 * 64 * 32 // 2
    assert (plain, small) == (4 * elements, elements + 4 * scales // 2)


@pytest.mark.parametrize("level", ["o1", pytest.param("o2", marks=sweep)])
def test_the_maxima_of_all_weights_share_one_collective(level):
    strategy = {"mesh": {"dp": 2}, "float8": {}, "sharding": {"stage": 3}, "amp": {"level": level}}
    plan = plan_of(partial(job, layers=2, dtype=torch.float32), batch(0), **strategy)
    early = [op for op in plan.program(0).find("all_reduce") if op.job == "before"]
    assert [len(op.operands) for op in early if op.operands[0].shape == (1, 1)] == [6]
    assert "float8: 6 weights are gathered in float8" in notes(plan)


@sweep
def test_scales_of_rows_alone_need_no_collective_in_a_micro_batch():
    def reductions(recipe):
        plan = plan_of(job, batch(0), mesh={"dp": 2}, float8={"recipe": recipe})
        return sum(len(op.operands) for op in plan.program(0).find("all_reduce") if op.phase is Phase.MICRO)

    # Two of the three linears share their input.
    assert [reductions(recipe) for recipe in RECIPES] == [2 + 3, 2 + 3, 0]


def test_a_gpu_without_the_kernels_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    with pytest.raises(StrategyError, match=r"8\.9 or later, and cuda:0 is NVIDIA A100.\s+.*float8\.emulate"):
        convert._require_kernels(torch.device("cuda:0"))


@sweep
@pytest.mark.parametrize("emulate", [False, True])
def test_a_plan_for_gpus_calls_their_kernel(emulate):
    engine = auto.Engine(*job(dtype=torch.float32), strategy={"mesh": {"dp": 8}, "float8": {"emulate": emulate}})
    plan = engine.plan(batch(0, 8), "h100")
    assert {op["emulate"] for op in plan.global_program.find("meshpass_float8.project")} == {emulate}


@sweep
@pytest.mark.parametrize("recipe", RECIPES)
def test_verify_checks_the_rest_of_the_strategy_closely(recipe):
    report = auto.verify(*job(), batch(0), {"float8": {"recipe": recipe}, "sharding": {"stage": 3}})
    assert report.ok and report.precision.itemsize == 1, report
    assert "Without float8, the step equals plain PyTorch's within the tolerances of float64." in report.notes


@sweep
def test_verify_finds_a_fault_in_float8(monkeypatch):
    def with_wrong_scale(self, op, value, rounding, dims, rounded=convert._Converter._rounded):
        numbers, _ = made = rounded(self, op, value, rounding, dims)
        other = rounded(self, op, value, replace(rounding, dtype=torch.float8_e4m3fn), dims)
        return made._replace(scale=other.scale) if numbers.dtype is torch.float8_e5m2 else made

    monkeypatch.setattr(convert._Converter, "_rounded", with_wrong_scale)
    report = auto.verify(*job(), batch(0), {"float8": {}, "sharding": {"stage": 3}})
    assert not report.ok and report.failed_pass == "float8", report
