"""Every strategy worth considering, each with a sketch of its cost."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import product

from meshpass.plugin import (
    BATCH_AXIS,
    Choice,
    Cluster,
    MeshpassError,
    Outline,
    ProcessMesh,
    Strategy,
    Workbench,
)
from meshpass_planner.candidate import LIKE_BATCH, Candidate, Frame, folded
from meshpass_planner.graph import Graph
from meshpass_planner.layouts import Aim, Splitting, best_splittings
from meshpass_planner.sketches import sketch_candidates

AXIS = "mp"
"""The axis along which the planner splits ops itself."""


class Space:
    """The candidates for one strategy of the user's, on a number of ranks."""

    def __init__(self, bench: Workbench, strategy: Strategy, cluster: Cluster, ranks: int) -> None:
        self._bench, self._cluster, self._ranks, self.strategy = bench, cluster, ranks, strategy
        self._fixed_mesh = strategy.process_mesh(ranks) if strategy.mesh else None
        self.outline = self._outline_on(strategy.mesh or {BATCH_AXIS: ranks, AXIS: 1})
        self._graph = Graph(self.outline)
        offers = bench.choices(self.outline)
        # The planner splits no ops along an axis that some plugin has another use for, such as `pp`.
        offered = (choice for listed in offers.values() for choice in listed)
        uses = {axis: choice.splits for choice in offered for axis in choice.settings.get("mesh", {})}
        self._reserved = {axis for axis, splits in uses.items() if splits in (None, *LIKE_BATCH)} - {AXIS}
        self._like_batch = {axis: splits for axis, splits in uses.items() if splits and splits in LIKE_BATCH}
        # A plugin that is on, with nothing to choose on the user's mesh, stays as the user has it.
        self.offers = {plugin: list(filter(self._suits, listed)) or [Choice({})] for plugin, listed in offers.items()}
        self._fixed_count = strategy.accumulate_steps if "accumulate_steps" in strategy.given() else None
        if self.outline.mixing_op is not None:
            self._fixed_count = strategy.accumulate_steps
        self._splittings: dict[Hashable, Mapping[Aim, Splitting]] = {}

    def _suits(self, choice: Choice) -> bool:
        if (mesh := self._fixed_mesh) is None:
            return True
        has_axes = all(mesh.size(axis) == size for axis, size in choice.settings.get("mesh", {}).items())
        seen = folded(mesh, [axis for axis in self._like_batch if axis in mesh.dim_names])
        return has_axes and (choice.suits is None or choice.suits(seen))

    def _outline_on(self, sizes: Mapping[str, int]) -> Outline:
        return self._bench.outline(self.strategy.merged({"mesh": None}).merged({"mesh": sizes}), self._cluster)

    def candidates(self, across_nodes: bool) -> list[Candidate]:
        """Those that no other of their family clearly beats. Ops are split `across_nodes`, or else within one."""
        frames = ((frame, self._micro_batch_counts(frame)) for frame in self._frames(across_nodes))
        return [one for frame, counts in frames for one in sketch_candidates(frame, self.offers, counts)]

    def as_given(self) -> Candidate:
        """The user's strategy and no more, for when no choice suits it."""
        mesh = self.strategy.process_mesh(self._ranks)
        return Candidate(Frame(mesh, Splitting(self._graph, {}, {}), (), {}), self.strategy.accumulate_steps, (), 0, 0)

    def _claims(self) -> Iterator[dict[str, Sequence[Choice]]]:
        """Each way to give mesh axes to plugins: for each that gets some, its choices that need just those."""
        per_plugin = []
        for plugin, choices in self.offers.items():
            by_need: dict[Hashable, list[Choice]] = defaultdict(list)
            for choice in choices:
                need = choice.settings.get("mesh", {})
                by_need[(tuple(need.items()), choice.splits) if need else None].append(choice)
            per_plugin.append([{plugin: group} if need else {} for need, group in by_need.items()])
        for combination in product(*per_plugin):
            yield {plugin: group for claim in combination for plugin, group in claim.items()}

    def _frames(self, across_nodes: bool) -> Iterator[Frame]:
        frames = []
        for claims in self._claims():
            needs = [
                (axis, size, group[0].splits)
                for group in claims.values()
                for axis, size in group[0].settings["mesh"].items()
            ]
            if len({axis for axis, _, _ in needs}) < len(needs):
                continue
            outer = {axis: size for axis, size, splits in needs if not splits}
            middle = {axis: size for axis, size, splits in needs if splits in LIKE_BATCH}
            inner = {axis: size for axis, size, _ in needs if axis not in outer | middle}
            aims = [splits for axis, _, splits in needs if splits and axis in inner]
            for mesh in self._meshes(outer, middle, inner, across_nodes):
                axes = tuple(a for a in mesh.dim_names if a not in (BATCH_AXIS, *outer, *middle) and mesh.size(a) > 1)
                own = tuple(axis for axis in axes if axis not in inner)
                if self._reserved.isdisjoint(own):
                    like_batch = {axis: self._like_batch[axis] for axis in middle}
                    frames.append((mesh, axes, own, claims, like_batch, min(aims) if aims else None))
        # A layout is solved on the first mesh that needs it, which should be the one with the widest batch axis.
        frames.sort(key=lambda one: (-one[0].size(BATCH_AXIS), len(one[2])))
        for mesh, axes, own, claims, like_batch, aim in frames:
            splittings = self._splittings_on(mesh, axes)
            for splitting in dict.fromkeys(one for key, one in splittings.items() if aim in (None, key)):
                frame = Frame(mesh, splitting, own, claims, like_batch)
                if not own or self._is_of_use(frame):
                    yield frame

    def _is_of_use(self, frame: Frame) -> bool:
        """An axis that splits no weights does only what the batch axis would, unless the batch is too small."""
        if frame.splitting.splits_weights:
            return True
        needed = self._fixed_mesh is not None or self.outline.samples < self._ranks
        return needed and (self.outline.is_annotated or bool(frame.annotations))

    def _meshes(
        self, outer: dict[str, int], middle: dict[str, int], inner: dict[str, int], across_nodes: bool
    ) -> Iterator[ProcessMesh]:
        if (fixed := self._fixed_mesh) is not None:
            if not across_nodes:
                yield fixed
            return
        left, remainder = divmod(self._ranks, math.prod((outer | middle | inner).values()))
        node = min(self._cluster.devices_per_node, self._ranks)
        own_sizes = [1] if AXIS in outer | inner else [size for size in range(1, left + 1) if left % size == 0]
        for size in own_sizes if not remainder else ():
            # A model that is annotated may name the axis, so it is there even when it splits nothing.
            own = {AXIS: size} if AXIS not in outer | inner and (size > 1 or self.outline.is_annotated) else {}
            if bool(node % (size * math.prod(inner.values()))) == across_nodes:
                has_batch_axis = left > size or self.outline.is_annotated or self._ranks == 1
                batch = {BATCH_AXIS: left // size} if has_batch_axis else {}
                yield ProcessMesh.of(**outer, **batch, **middle, **inner, **own)

    def _splittings_on(self, mesh: ProcessMesh, axes: tuple[str, ...]) -> Mapping[Aim, Splitting]:
        key = tuple((axis, mesh.size(axis)) for axis in axes)
        if key not in self._splittings:
            self._splittings[key], graph = {}, self._graph
            if axes and self.outline.is_annotated and mesh != self.outline.program.mesh:
                try:
                    graph = Graph(self._outline_on(dict(zip(mesh.dim_names, mesh.shape, strict=True))))
                except MeshpassError:  # The model's own annotations do not fit this mesh.
                    return {}
            self._splittings[key] = best_splittings(graph, mesh, axes, self._fixed_count)
        return self._splittings[key]

    def _micro_batch_counts(self, frame: Frame) -> list[int]:
        if self._fixed_count is not None:
            return [self._fixed_count]
        local = -(-self.outline.samples // frame.ranks_splitting("samples"))
        return [count for count in range(1, local + 1) if local % count == 0 or count.bit_count() == 1]
