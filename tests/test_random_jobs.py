"""A sample of the random jobs that `make fuzz` runs by the thousand, and proof that their judge can fail."""

from dataclasses import replace

import pytest
import torch
from random_jobs import draw, judge
from random_jobs.padded import draw_padded, judge_padded
from random_jobs.running import with_plugins
from random_jobs.user import draw_script, judge_script

from meshpass.plugin import Builder, PrePass, hookimpl

QUICK, LONG = 24, 320


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(QUICK, LONG))]
)
def test_a_job_equals_the_reference_or_is_refused(seed):
    job = draw(seed)
    verdict = judge(job)
    assert verdict.kind != "fault", f"{job}\n\n{verdict.reason}\n{verdict.details}\nRun it with: make fuzz SEEDS={seed}"


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(12, 160))]
)
def test_a_script_that_acts_between_steps_equals_the_reference(seed):
    verdict = judge_script(script := draw_script(seed), real=seed % 6 == 5)
    assert verdict.kind == "equal", f"{script}\n{verdict.details}\nRun it with: make fuzz SEEDS={seed} ARGS=--user"


def test_a_script_finds_guards_that_always_hold(monkeypatch):
    script = replace(
        draw_script(0), counts=False, actions=("do_step", "do_swap_a_module", "do_add_a_forward_hook", "do_step")
    )
    monkeypatch.setattr("meshpass.capture.guards.Guards.hold", lambda _: True)
    assert judge_script(script).reason == "a wrong number"


def test_a_seed_names_one_job():
    first = str(draw(7))
    assert str(draw(70)) != first == str(draw(7))


class Spoil(PrePass):
    name, when = "spoil", "step"

    def __init__(self, factor):
        self.factor = factor

    def apply(self, program, context):
        (update,) = program.find("update")
        first, *rest = update["gradients"]
        update.set_args(
            gradients=[Builder(program).before(update).call(torch.ops.aten.mul.Tensor, first, self.factor()), *rest]
        )

    @hookimpl
    def meshpass_pre_passes(self):
        return [self]


@pytest.mark.parametrize(
    ("factor", "section", "reason"),
    [
        (lambda: 1 + 1e-5, {}, "a wrong number"),
        (lambda: 0.5, {"amp": {"dtype": "bfloat16", "level": "o1"}}, "a wrong number"),
        (lambda: {}["missing"], {}, "PluginError"),
    ],
    ids=["slightly wrong", "halved under amp", "internal error"],
)
def test_a_planted_fault_is_found(factor, section, reason):
    job = replace(draw(0), strategy={"mesh": {"dp": 2}, **section}, ranks=2, evaluates=False, resumed_as=None)
    assert judge(job).kind == "equal"
    with with_plugins(spoil=Spoil(factor)):
        verdict = judge(job)
    assert verdict.kind == "fault" and verdict.reason.startswith(reason)


@pytest.mark.parametrize("seed", range(4))
def test_a_job_of_padded_rows_equals_the_reference(seed):
    verdict = judge_padded(draw_padded(seed))
    assert verdict.kind == "equal", verdict.details
