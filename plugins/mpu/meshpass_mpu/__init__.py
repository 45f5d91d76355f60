"""Tensor and sequence parallelism along the mesh axis `mp`. Use it as `import meshpass_mpu as mpu`."""

from pydantic import Field

from meshpass.plugin import Choice, OpRecord, Outline, PrePass, ReshardFunction, Section, Strategy, hookimpl
from meshpass_mpu.choices import choices
from meshpass_mpu.layers import (
    ColumnParallelLinear,
    ParallelCrossEntropy,
    RowParallelLinear,
    VocabParallelEmbedding,
    all_reduce,
    gather,
    split,
)
from meshpass_mpu.report import ReportWholeWeights
from meshpass_mpu.sequence import ScatterSums
from meshpass_mpu.split_model import SplitModel
from meshpass_mpu.vocabulary import SplitLosses
from meshpass_mpu.vocabulary_ops import RECORDS
from meshpass_mpu.weight_gradients import DelayWeightGradients

__all__ = [
    "ColumnParallelLinear",
    "ParallelCrossEntropy",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "all_reduce",
    "gather",
    "split",
]


class MpuSection(Section):
    """Splits attention, MLPs, embeddings and the head over the mesh axis `mp`."""

    name = "mpu"

    sequence_parallel: bool = False
    """Split norms, dropout and residual sums along the sequence too."""
    include: list[str] = Field(default_factory=list)
    """Globs over module or parameter names; if any are given, only these weights are split."""
    exclude: list[str] = Field(default_factory=list)
    """Globs over module or parameter names whose weights stay replicated."""


@hookimpl
def meshpass_sections() -> list[type[Section]]:
    return [MpuSection]


@hookimpl
def meshpass_choices(outline: Outline) -> list[Choice]:
    return list(choices(outline))


@hookimpl
def meshpass_pre_passes(strategy: Strategy) -> list[PrePass]:
    section = strategy.mpu
    splitter = SplitModel(tuple(section.include), tuple(section.exclude), section.sequence_parallel)
    return [splitter, SplitLosses(splitter.logits), ReportWholeWeights(splitter.reasons), DelayWeightGradients()]


@hookimpl
def meshpass_reshard_functions(strategy: Strategy) -> list[ReshardFunction]:
    return [ScatterSums()] if strategy.mpu.sequence_parallel else []


@hookimpl
def meshpass_ops() -> dict[str, OpRecord]:
    return RECORDS
