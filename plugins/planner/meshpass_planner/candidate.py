"""One strategy under consideration."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from meshpass.plugin import (
    BATCH_AXIS,
    Choice,
    ProcessMesh,
    Strategy,
)
from meshpass_planner.annotations import as_annotations
from meshpass_planner.layouts import Splitting

Taken = tuple[tuple[str, Choice], ...]
"""Choices, each with its plugin's name."""

LIKE_BATCH = ("samples", "positions")
"""What a plugin may split along an axis that replicates the weights, as `dp` does."""


def folded(mesh: ProcessMesh, axes: Collection[str]) -> ProcessMesh:
    """The same ranks, with `axes` as the innermost part of `dp`."""
    if not axes:
        return mesh
    joined = [axis for axis in (BATCH_AXIS, *axes) if axis in mesh.dim_names]
    others, at = [axis for axis in mesh.dim_names if axis not in joined], min(map(mesh.axis_index, joined))
    ids = np.array(mesh.ids).transpose([mesh.axis_index(axis) for axis in (*others[:at], *joined, *others[at:])])
    shape = (*ids.shape[:at], -1, *ids.shape[at + len(joined) :])
    return ProcessMesh(ids.reshape(shape).tolist(), (*others[:at], BATCH_AXIS, *others[at:]))


@dataclass(eq=False)
class Frame:
    """A mesh, and what is done along its axes.

    Attributes:
        own_axes: those along which the planner's annotations split ops, rather than a plugin.
        with_axes: for each plugin that has an axis, its choices for that size.
        like_batch: the axes that replicate the weights, besides `dp`, with what each splits.
    """

    mesh: ProcessMesh
    splitting: Splitting
    own_axes: tuple[str, ...]
    with_axes: Mapping[str, Sequence[Choice]]
    like_batch: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def sketched_mesh(self) -> ProcessMesh:
        """The mesh that choices see."""
        return folded(self.mesh, self.like_batch)

    def ranks_splitting(self, what: str) -> int:
        """How many ranks share out the `samples`, or the `positions` of one."""
        axes = {BATCH_AXIS: "samples", **self.like_batch}
        return math.prod(self.mesh.size(axis) for axis, splits in axes.items() if splits == what)

    @property
    def sizes(self) -> dict[str, int]:
        """The mesh, as a strategy gives it."""
        return dict(zip(self.mesh.dim_names, self.mesh.shape, strict=True))

    @cached_property
    def annotations(self) -> dict[str, Any]:
        """The entries that give the planner's own layouts."""
        layouts = {axis: self.splitting.layouts[axis] for axis in self.own_axes}
        return as_annotations(self.splitting.graph, layouts, self.sizes)


@dataclass(eq=False, slots=True)
class Candidate:
    """A strategy, with its sketched time and memory.

    Attributes:
        unpriced: its choices that say nothing of their cost.
        family: equal for candidates whose sketches err alike.
    """

    frame: Frame
    micro_batches: int
    taken: Taken
    seconds: float
    nbytes: float
    unpriced: tuple[Choice, ...] = field(init=False)
    family: Hashable = field(init=False)

    def __post_init__(self) -> None:
        self.unpriced = tuple([choice for _, choice in self.taken if not (choice.effect or choice.splits)])
        self.family = self.frame, self.unpriced, *[plugin for plugin, _ in self.taken]

    def strategy(self, base: Strategy) -> Strategy:
        """The user's strategy, completed."""
        settings: dict[str, Any] = {"mesh": self.frame.sizes, "accumulate_steps": self.micro_batches}
        annotate = dict(self.frame.annotations)
        for _, choice in self.taken:
            annotate |= choice.settings.get("annotate", {})
            sections = {key: value for key, value in choice.settings.items() if key not in ("mesh", "annotate")}
            settings |= {key: {"enable": True, **value} for key, value in sections.items()}
        # Of several globs the last wins, so the user's go last.
        annotate = {glob: spec for glob, spec in annotate.items() if glob not in base.annotate} | base.annotate
        return base.merged({"mesh": None, "annotate": None}).merged(settings | {"annotate": annotate or None})
