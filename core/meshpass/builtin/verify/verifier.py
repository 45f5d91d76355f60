"""`verify`: one trial if all is well, and then trials with fewer and fewer passes if it is not."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from meshpass.auto import BatchError
from meshpass.builtin.verify.compare import Comparison, compare, disagreements
from meshpass.builtin.verify.copies import copy_job
from meshpass.builtin.verify.locate import locate
from meshpass.builtin.verify.report import Report
from meshpass.builtin.verify.trial import Trial, run_trial
from meshpass.plugin import (
    BATCH_AXIS,
    CaptureError,
    CompileError,
    LayoutError,
    MeshpassError,
    MeshpassWarning,
    ProcessMesh,
    Strategy,
    StrategyError,
    TrainingJob,
    workbench,
)
from meshpass.plugin.tools import CapturedModule, Placeholder, find_resolver

MOST_RANKS = 64
_UPDATES = 2
"""The second shows whether every copy of a weight followed the first."""


def verify(
    model: nn.Module,
    loss: Callable[..., torch.Tensor] | None,
    optimizer: torch.optim.Optimizer,
    batch: Any,
    strategy: Strategy | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    ranks: int | None = None,
) -> Report:
    """Train two steps on simulated ranks and in plain PyTorch, and compare loss, gradients, buffers and weights.

    It works on copies, on the CPU, and changes none of its arguments. If the results differ, the report names
    the pass, the op and the source line. A mistake in the strategy or the model raises, as in the Engine.

    Args:
        ranks: for a mesh that leaves its size open. By default the open axis gets two.
    """
    chosen, job = Strategy(strategy), TrainingJob(model, loss, optimizer, batch)
    chosen.device, chosen.seed = "cpu", torch.initial_seed() % 2**63 if chosen.seed is None else chosen.seed
    ranks = ranks or default_ranks(chosen)
    _require_feasible(job, chosen.process_mesh(ranks))
    with torch.random.fork_rng(devices=[]):
        notes = []
        if find_resolver(chosen) is not None:  # Once, so that every trial runs the same strategy.
            chosen = workbench(copy_job(job), chosen, ranks).resolve().strategy
            notes.append(f"The strategy was resolved to {chosen.to_dict()}.")
        report = _verified_exactly_first(job, chosen, ranks)
    report.notes += notes
    return report


def _verified_exactly_first(job: TrainingJob, strategy: Strategy, ranks: int) -> Report:
    """A section that approximates needs tolerances so wide that they would hide another's fault."""
    sections = strategy.registry.sections.items()
    coarse = [name for name, section in sections if section.approximates and getattr(strategy, name).enable]
    if not coarse:
        return _verified(job, strategy, ranks)
    exact, names = _verified(job, strategy.merged(dict.fromkeys(coarse, False)), ranks), " and ".join(coarse)
    if not exact.ok:
        exact.notes.append(f"This is the strategy without {names}.")
        return exact
    report, precision = _verified(job, strategy, ranks), str(exact.precision).removeprefix("torch.")
    report.notes.append(f"Without {names}, the step equals plain PyTorch's within the tolerances of {precision}.")
    return report


def _verified(job: TrainingJob, strategy: Strategy, ranks: int) -> Report:
    verification = _Verification(job, strategy, ranks)
    trial = verification.run()
    if trial.error is not None and (
        trial.passes is None or isinstance(trial.error, StrategyError | CaptureError | BatchError | LayoutError)
    ):
        raise trial.error
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MeshpassWarning)  # The first trial has given them.
        return verification.report(trial)


def default_ranks(strategy: Strategy) -> int:
    """The size of the strategy's mesh, with two ranks along an axis that takes the rest."""
    return math.prod(2 if size == -1 else size for size in (strategy.mesh or {BATCH_AXIS: -1}).values())


def _require_feasible(job: TrainingJob, mesh: ProcessMesh) -> None:
    ranks, tensors = (
        len(mesh.ranks),
        {name: e.tensor for name, e in CapturedModule(job.model, job.loss).tensors.items()},
    )
    if not isinstance(job.optimizer, torch.optim.Optimizer):
        raise StrategyError(f"The optimizer is a {type(job.optimizer).__name__}.\n  Pass a torch.optim.Optimizer.")
    if ranks > MOST_RANKS:
        raise StrategyError(
            f"The mesh has {ranks} ranks, and verify simulates {MOST_RANKS} at most.\n"
            "  Verify the same strategy with smaller axes; meshpass explain checks the communication of any mesh."
        )
    for name, tensor in tensors.items():
        if isinstance(tensor, Placeholder) or tensor.is_meta:
            raise MeshpassError(
                f"{name} has no values here, and verify needs them.\n"
                "  Pass a model that is built on a real device and that no Engine has spread; fewer layers will do."
            )
    # A copy for each rank to start from, gradients and Adam's state on each replica, and the reference's runs.
    needed = sum(tensor.nbytes for tensor in tensors.values()) * (ranks + 5 * mesh.size(BATCH_AXIS) + 16)
    present = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    if needed > present:
        raise MeshpassError(
            f"Simulating {ranks} ranks of this model takes about {needed / 2**30:.0f} GiB, and this machine has "
            f"{present / 2**30:.0f}.\n  Verify a model with fewer or narrower layers, or a smaller mesh."
        )


@dataclass
class _Verification:
    job: TrainingJob
    strategy: Strategy
    ranks: int

    def run(self, passes: int | None = None, everywhere: bool = False) -> Trial:
        return run_trial(self.job, self.strategy, self.ranks, _UPDATES, passes, everywhere)

    def report(self, trial: Trial) -> Report:
        if not self._draws_freely(trial) or any(disagreements(trial)):
            return self._diagnosed(trial)
        fused = any(op.is_random and "attention" in op.kind for op in trial.programs[0].ops)
        self.strategy.rng = "exact"
        if (trial := self.run()).passes is None and trial.error is not None:
            raise trial.error
        report = self._diagnosed(trial)
        report.notes.append("Random ops were compared under rng: exact; under rng: fast, only that the ranks agree.")
        return self._without_dropout(report) if fused and report.ok else report

    def _without_dropout(self, report: Report) -> Report:
        """`rng: exact` spells attention out, so the fused op is checked in eval mode, where it draws nothing."""
        calm = _Verification(copy_job(self.job), self.strategy, self.ranks)
        calm.job.model.eval()
        if isinstance((trial := calm.run()).error, CaptureError):
            report.notes.append("The fused attention op was not compared: the model gives no loss in eval mode.")
            return report
        second = calm._diagnosed(trial)
        shown = report if second.ok else second
        shown.notes.append("The fused attention op was compared in eval mode.")
        return shown

    def _diagnosed(self, trial: Trial) -> Report:
        report = self._judge(trial)
        if not report.ok:
            self._diagnose(report, trial)
        return report

    def _draws_freely(self, trial: Trial) -> bool:
        draws = any(op.is_random and "call" not in op.args for program in trial.programs for op in program.ops)
        return draws and self.strategy.rng != "exact" and trial.error is None

    def _judge(self, trial: Trial) -> Report:
        report = Report(self.ranks, trial.precision)
        if trial.error is not None or trial.plan is None:
            said = [f"{type(trial.error).__name__}: {trial.error}", *getattr(trial.error, "__notes__", ())]
            report.error = "\n".join(said)
        elif self._draws_freely(trial):
            report.comparisons = list(disagreements(trial))
        else:
            report.comparisons = compare(trial, self.job, self.strategy)
            report.notes += _notes(trial, report.comparisons)
            if all(step.gradients is None for step in trial.steps):
                report.error = f"All of {len(trial.steps)} updates were skipped, so no gradient could be compared."
            elif not trial.steps[0].logs["loss"].tensor.isfinite() and report.ok:
                raise BatchError("The loss is not finite in plain PyTorch either.\n  Verify with another batch.")
        return report

    def _diagnose(self, report: Report, trial: Trial) -> None:
        """Passes are left out from the last, since one may rely on a later one to undo what it did."""
        passes = trial.passes or []
        sound = next((count for count in reversed(range(len(passes))) if self._judge(self.run(count)).ok), None)
        if sound is not None:
            report.plugin, report.failed_pass = passes[sound]
        bad = self.run(0 if sound is None else sound + 1, everywhere=True)
        if bad.error is not None:
            report.op, report.source = _site_of(bad.error) or (None, None)
            return
        good = None if sound is None else self.run(sound, everywhere=True)
        mismatch = min(self._judge(bad).mismatches, key=lambda one: (one.step, one.is_vague), default=None)
        if mismatch is None:
            return
        finding = locate(bad, None if good is None or good.error else good, mismatch)
        if finding is None:
            report.op = "write_state" if mismatch.kind == "buffer" else "update"
            report.cause = "every value on the way is right, so it is what is stored that is wrong"
        else:
            op, report.cause = finding.op, finding.cause
            report.op = f"backward of {op['of']}" if op.kind == "backward" else op.kind
            report.source = None if op.kind == "update" else op.site or finding.user_site
            for plugin, (kind, _) in self.strategy.registry.collect("meshpass_sharding_rules"):
                if finding.by_rule and kind == op.kind:
                    report.cause += f"; its sharding rule comes from the plugin {plugin!r}"
        report.source = report.source or _first_use(mismatch.name, [bad, *filter(None, [good])])


def _first_use(name: str, trials: list[Trial]) -> str | None:
    """Where the model first uses one of its tensors."""
    ops = (op for trial in trials for program in trial.programs for op in program.ops)
    return next((str(op.origin) for op in ops if str(op.origin) and any(v.name == name for v in op.operands)), None)


def _site_of(error: BaseException | None) -> tuple[str, str] | None:
    """The op that the verifier or the check objected to."""
    if isinstance(error, CompileError) and error.site:
        return error.site
    return None if error is None else _site_of(error.__cause__)


def _notes(trial: Trial, comparisons: list[Comparison]) -> list[str]:
    notes = []
    if trial.plan is not None and (mixing := trial.plan.compiled.mixing_op):
        notes.append(f"The reference is plain gradient accumulation, since {mixing} mixes samples.")
    if skipped := sum(step.gradients is None for step in trial.steps):
        notes.append(f"{skipped} of {len(trial.steps)} updates were skipped.")
    gradients = [one for one in comparisons if one.kind == "gradient"]
    if trial.precision.itemsize < 4 and (vague := sorted({one.name for one in gradients if one.is_vague})):
        notes.append(
            f"For {len(vague)} of {len({one.name for one in gradients})} weights, such as {vague[0]}, the gradient is "
            "mostly rounding at this precision, so a fault in it could pass."
        )
    return notes
