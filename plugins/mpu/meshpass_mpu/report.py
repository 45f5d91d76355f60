"""Listing in the plan what stays replicated."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from meshpass.plugin import Context, PrePass, Program, State
from meshpass_mpu.graph import AXIS


@dataclass(frozen=True)
class ReportWholeWeights(PrePass):
    """Runs after completion, which splits some weights that the forward pass left open."""

    name = "mpu.report"
    symbolic_sizes = True
    when = "step"
    before = ("mpu.weight_gradients",)

    reasons: Mapping[str, str]

    def apply(self, program: Program, context: Context) -> None:
        if program.mesh.size(AXIS) == 1:
            return
        parameters = [state for state in program.states.values() if state.kind == "parameter"]
        whole = [state for state in parameters if AXIS not in state.value.layout.order]
        total = sum(state.value.numel for state in parameters)
        context.note(f"mpu splits {total - sum(state.value.numel for state in whole):,} of {total:,} parameters")
        for line in describe_whole(whole, self.reasons):
            context.note(f"mpu leaves whole {line}")


def describe_whole(states: Sequence[State], reasons: Mapping[str, str]) -> list[str]:
    """A line for each reason, with the matrices that it applies to. Norms and biases go without saying."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for state in states:
        if sum(size > 1 for size in state.value.shape) > 1:
            reason = reasons.get(state.name) or "not the weight of a matrix product or of an embedding"
            names[any_layer(reason)][any_layer(state.name)] = None
    return [f"{', '.join(group)}: {reason}" for reason, group in names.items()]


def any_layer(text: str) -> str:
    """`blocks.3.up` as `blocks.*.up`, so that repeated layers share a line. File paths are left alone."""
    return " ".join(
        word if re.search(r"[/\\]", word) else re.sub(r"(?<=\.)\d+(?=\.)", "*", word) for word in text.split(" ")
    )
