"""Deciding whether what Meshpass does with a job is acceptable."""

import re
import traceback
from dataclasses import dataclass, replace

import torch

from meshpass import auto
from meshpass.builtin.verify.reference import Jitter
from meshpass.testing import simulate
from random_jobs.reference import train_plainly
from random_jobs.running import run

TOLERANCE = 1e-9
ROUNDED_RUNS, MARGIN = 4, 6

# Only these errors are refusals. Any other is a fault, whatever its type and wording.
REFUSALS = {
    "nothing uses a mesh axis": (auto.StrategyError, "Nothing uses the mesh axis"),
    "mpu has no weight left to split": (auto.StrategyError, "mpu finds nothing to split"),
    "context has no attention that counts": (auto.StrategyError, "context finds no attention"),
    "a module is named whose result is unused": (auto.StrategyError, "computes nothing in a module|matches no module"),
    "mpu.exclude names no parameter in use": (auto.StrategyError, "mpu.exclude: .* matches no parameter"),
    "nothing fits the memory limit": (auto.StrategyError, "Nothing fits in"),
    "more pipeline stages than parameters": (auto.StrategyError, "can be cut into at most"),
}


@dataclass(frozen=True)
class Verdict:
    """`kind` is "equal", "refused", "fault", or "unstable" if rounding alone moves the reference too far to tell."""

    kind: str
    reason: str = ""
    details: str = ""


def judge(job, real=False):
    """Train on simulated ranks, or on `real` ones, and compare with the reference."""
    try:
        runs = run(job, auto.launch if real else simulate)
    except Exception as error:
        for reason, (kind, pattern) in REFUSALS.items():
            if isinstance(error, kind) and re.search(pattern, str(error)):
                return Verdict("refused", reason, str(error))
        return Verdict("fault", f"{type(error).__name__}: {str(error).strip().splitlines()[0]}", traceback.format_exc())
    found, averaged = runs[0]
    for rank, (record, _) in enumerate(runs):
        if differing := [key for key in found if not torch.allclose(found[key], record[key], 0, 0, equal_nan=True)]:
            return Verdict("fault", "the ranks disagree", f"Ranks 0 and {rank} differ in the {differing[0]}.")
    if any(averaged) and "mixes" not in job.traits:
        return Verdict("fault", "micro-batches are averaged though nothing mixes samples", next(filter(None, averaged)))
    return _compare(job, found, averaged)


def _on_one_rank(job, averaged):
    """Dropout draws other numbers than plain PyTorch's, so its reference is the bare core on one rank."""
    source = re.sub(r"auto\.shard_op\((.*?), MESH.select\(.*?\)\)", r"\1", job.source)
    source = re.sub(r"x = auto\.(shard_tensor|reshard)\(.*", "pass", source)
    strategy = {key: job.strategy[key] for key in ("rng", "max_grad_norm") if key in job.strategy}
    strategy["accumulate_steps"] = job.micro_batches if any(averaged) else 1
    alone = replace(job, source=source, strategy=strategy, ranks=1, in_graphs=False, resumed_as=None)
    ((record, _),) = run(alone, simulate)
    return record


def _compare(job, found, averaged):
    expected = _on_one_rank(job, averaged) if "random" in job.traits else train_plainly(job, averaged)
    if missing := [key for key in expected if key not in found or found[key].shape != expected[key].shape]:
        return Verdict("fault", "a result is missing or misshapen", f"The {missing[0]}.")
    errors = {key: (found[key] - expected[key]).norm().nan_to_num(torch.inf) for key in expected}
    allowed = {key: TOLERANCE * (1 + expected[key].norm()) for key in expected}
    if all(errors[key] <= allowed[key] for key in expected):
        return Verdict("equal")
    by_rounding = _rounding_errors(job, averaged)
    if wrong := [key for key in expected if not errors[key] <= allowed[key] + by_rounding[key]]:
        lines = [
            f"{key}: off by {errors[key]:.3g} of {expected[key].norm():.3g}; rounding explains {by_rounding[key]:.3g}"
            for key in wrong
        ]
        return Verdict("fault", "a wrong number", "\n".join(lines))
    # Under amp, agreement says something only if a lost or doubled term would have stood out.
    key = "gradient norm of step 0"
    return Verdict("equal") if job.low_precision and by_rounding[key] < expected[key] / 4 else Verdict("unstable")


def _rounding_errors(job, averaged):
    """A bound for each result, from float64 runs in which every op is as inexact as the job's precision."""
    eps = torch.finfo(job.low_precision or torch.float64).eps
    exact = train_plainly(job, averaged)
    rounded = [train_plainly(job, averaged, Jitter(eps / 2, seed, in_backward=True)) for seed in range(ROUNDED_RUNS)]
    bounds = {
        key: MARGIN * max((run[key] - exact[key]).norm() for run in rounded) + eps * exact[key].norm() for key in exact
    }
    if job.low_precision:
        # The update itself rounds, in the precision that the optimizer's weights have.
        stored = eps if job.strategy["amp"]["level"] == "o3" else torch.finfo(torch.float32).eps
        for name, tensor in job.make()[0].state_dict().items():
            bounds[f"change of {name}"] += len(job.sizes) * stored * tensor.double().norm()
    return bounds
