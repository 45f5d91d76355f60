"""Setting a trial's results beside the reference's, with room for the rounding of its lowest precision."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from meshpass.builtin.verify.probes import Reading, distance, magnitude
from meshpass.builtin.verify.reference import Jitter, Reference
from meshpass.builtin.verify.trial import Trial
from meshpass.plugin import Strategy, TrainingJob

Kind = Literal["loss", "gradient", "gradient norm", "buffer", "weight"]

TOLERANCES = {
    torch.float64: (1e-9, 30),
    torch.float32: (1e-4, 30),
    torch.float16: (5e-3, 4),
    torch.bfloat16: (3e-2, 3),
    torch.float8_e4m3fn: (1e-1, 5),
    torch.float8_e5m2: (1.5e-1, 6),
}
"""For each precision: a share of the tensor's norm, and a multiple of the distance that jitter moves it."""

_JITTERED_RUNS = 2
_UPDATE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Comparison:
    """One tensor of one step. `error` and `allowed` are Euclidean distances, and `size` is the reference's norm."""

    kind: Kind
    name: str
    step: int
    error: float
    allowed: float
    size: float
    detail: str = ""

    @property
    def ok(self) -> bool:
        """Whether the error is within what is allowed."""
        return self.error <= self.allowed

    @property
    def is_vague(self) -> bool:
        """Whether the tensor is mostly rounding, as the gradient of a bias in front of a norm is."""
        return self.allowed > self.size / 2

    def __str__(self) -> str:
        what = f"the {self.kind}{f' of {self.name}' if self.name else ''} in step {self.step + 1}"
        figures = f"off by {self.error:.2e}, of a norm of {self.size:.2e}, where {self.allowed:.1e} is allowed"
        return f"{what} is {figures}{f': {self.detail}' if self.detail else ''}"


def compare(trial: Trial, job: TrainingJob, strategy: Strategy) -> list[Comparison]:
    """Each step starts from the trial's own tensors, and the update from its gradients, so no error is inherited.

    Adam, above all, would turn the rounding of a gradient near zero into a whole step.
    """
    assert trial.plan is not None
    reference = Reference(job, strategy, trial.programs[0], trial.plan.compiled.mixing_op is not None)
    (share, multiple), stored = TOLERANCES[trial.precision], _stored_precisions(trial)
    start, found = reference.tensors(), list[Comparison]()
    # Only the operands of products are in float8. Moving every result by its step would drown any fault.
    jitter = min(torch.finfo(trial.precision).eps, torch.finfo(torch.bfloat16).eps)

    def beside(
        kind: Kind, name: str, ours: Reading, plain: torch.Tensor, jittered: Sequence[torch.Tensor]
    ) -> Comparison:
        rounding = max(distance(plain, other) for other in jittered)
        allowed = multiple * (0 if rounding == torch.inf else rounding)
        if kind == "buffer":
            allowed += share * distance(plain, start[name]) + _last_digits(plain, stored.get(name))
            allowed *= plain.is_floating_point() or plain.is_complex()
        else:
            allowed += share * magnitude(plain)
        return _comparison(kind, name, number, ours, plain, allowed)

    for number, step in enumerate(trial.steps):
        if step.gradients is None and number > 0:  # The first skipped step stands for the others.
            start = {name: reading.tensor for name, reading in step.tensors.items()}
            continue
        plain = reference.compute(start, number)
        others = [reference.compute(start, number, Jitter(jitter, seed)) for seed in range(_JITTERED_RUNS)]
        found.append(beside("loss", "", step.logs["loss"], plain.logs["loss"], [o.logs["loss"] for o in others]))
        for name, buffer in plain.buffers.items():
            found.append(beside("buffer", name, step.tensors[name], buffer, [o.buffers[name] for o in others]))
        weights = start
        if step.gradients is not None:
            for name in plain.gradients | step.gradients:
                zeros = torch.zeros_like(start[name])
                expected, *jittered = (results.gradients.get(name, zeros) for results in (plain, *others))
                found.append(beside("gradient", name, step.gradients.get(name, Reading(zeros)), expected, jittered))
            norms = [results.logs["grad_norm"] for results in (plain, *others)]
            found.append(beside("gradient norm", "", step.logs["grad_norm"], norms[0], norms[1:]))
            applied = {name: reading.tensor for name, reading in step.gradients.items()}
            weights = reference.update(start, plain.gradients | applied)
        for name in filter(reference.is_parameter, start):
            lowest = _lowest(weights[name].dtype, start[name].dtype, stored.get(name))
            allowed = max(_UPDATE_TOLERANCE * (lowest is not torch.float64), TOLERANCES[lowest][0])
            allowed = allowed * distance(weights[name], start[name]) + _last_digits(weights[name], lowest)
            found.append(_comparison("weight", name, number, step.tensors[name], weights[name], allowed))
        start = {name: reading.tensor for name, reading in step.tensors.items()}
    return found


def disagreements(trial: Trial) -> Iterator[Comparison]:
    """What the ranks hold copies of that differ by more than rounding. This needs no reference."""
    for number, step in enumerate(trial.steps):
        kinds: dict[Kind, Mapping[str, Reading]] = {
            "loss": {"": step.logs["loss"]},
            "gradient": step.gradients or {},
            "weight": step.tensors,
        }
        for kind, readings in kinds.items():
            for name, reading in readings.items():
                allowed = _last_digits(reading.tensor, trial.precision if kind != "weight" else None)
                if reading.spread > allowed:
                    yield _comparison(kind, name, number, reading, reading.tensor, allowed)


def _comparison(kind: Kind, name: str, step: int, ours: Reading, plain: torch.Tensor, allowed: float) -> Comparison:
    error, size, detail = distance(ours.tensor, plain), magnitude(plain), ""
    if ours.spread > allowed:
        detail = "the ranks' copies differ"
    elif error > allowed and size and plain.is_floating_point() and plain.numel() > 1:
        ratio = float((ours.tensor.double() * plain.double()).sum()) / size**2
        if distance(ours.tensor, plain.double() * ratio) < 0.1 * min(error, magnitude(ours.tensor)):
            detail = f"it is {ratio:.5g} times the reference's"
    return Comparison(kind, name, step, max(error, ours.spread), allowed, size, detail)


def _stored_precisions(trial: Trial) -> dict[str, torch.dtype]:
    """The dtype of each tensor's true copy: the one that is updated, or else the only one."""
    program = trial.programs[-1]
    stored = {state.source: state.value for state in program.states.values() if state.source}
    for update in program.find("update"):
        stored |= dict(zip(update["names"], update["parameters"], strict=True))
    return {name: value.tensor_dtype for name, value in stored.items()}


def _lowest(*dtypes: torch.dtype | None) -> torch.dtype:
    known = [dtype.to_real() for dtype in dtypes if dtype is not None and dtype.to_real() in TOLERANCES]
    return max(known, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def _last_digits(tensor: torch.Tensor, stored: torch.dtype | None) -> float:
    return 2 * torch.finfo(_lowest(tensor.dtype, stored)).eps * magnitude(tensor)
