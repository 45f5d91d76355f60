"""Reshard functions, and the builder they are given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from meshpass.ir import Builder, Op, OpDist, RankProgram, Value
from meshpass.layout import Box, DistAttr, Partial, ProcessMesh, Replicate, Shape, box_shape


class RankBuilder(Builder):
    """A builder for one rank's program, with a verb for each kind of communication.

    Ranks that hold shards of the same shapes share a program, so prefer `holds` to `rank`.
    """

    program: RankProgram

    def __init__(self, program: RankProgram) -> None:
        super().__init__(program)
        # Shared with derived builders: what the program has come to depend on.
        self._rank_reads: list[int] = []
        self.meshes_asked: set[ProcessMesh] = set()

    @property
    def rank(self) -> int:
        """This rank. Reading it gives the rank a program of its own."""
        self._rank_reads.append(self.program.rank)
        return self.program.rank

    @property
    def rank_was_read(self) -> bool:
        """Whether this builder, or one derived from it, has read `rank`."""
        return bool(self._rank_reads)

    def holds(self, mesh: ProcessMesh) -> bool:
        """Whether this rank is in `mesh`."""
        self.meshes_asked.add(mesh)
        return self.program.rank in mesh

    def collective(self, kind: str, values: Sequence[Value], dists: Sequence[DistAttr], axes: Sequence[str]) -> Op:
        """One collective along `axes` that takes each of `values` to its layout in `dists`."""
        results = [(value.shape, value.dtype, dist) for value, dist in zip(values, dists, strict=True)]
        return self.create(kind, results, dists[0].mesh, values=list(values), axes=tuple(axes))

    def change_axis(self, value: Value, axis: str, dist: DistAttr) -> Value:
        """Take `value` to a layout that differs on one axis, by the one op that does so.

        A shard that goes must be the last to cut its factor, and one that comes is the last to.
        """
        old, new = value.layout[axis], dist[axis]
        if isinstance(new, Partial):
            return self.relayout("to_partial", value, dist, axis=axis)
        if isinstance(old, Replicate):
            return self.relayout("slice", value, dist, axis=axis)
        if isinstance(old, Partial):
            kind = "all_reduce" if isinstance(new, Replicate) else "reduce_scatter"
        else:
            kind = "all_gather" if isinstance(new, Replicate) else "all_to_all"
        return self.collective(kind, [value], [dist], [axis]).result

    def all_reduce(self, value: Value, axes: Sequence[str]) -> Value:
        """Reduce along several axes at once. They must have the same reduction."""
        dist = value.layout
        for axis in axes:
            dist = dist.replace(axis, Replicate())
        return self.collective("all_reduce", [value], [dist], axes).result

    def alias(self, value: Value, dist: DistAttr) -> Value:
        """The same local tensor, under a layout in which this rank holds the same elements."""
        return value if value.dist == dist else self.relayout("alias", value, dist)

    def broadcast(self, value: Value, source: ProcessMesh, dist: DistAttr) -> Value:
        """Spread a value from the sub-mesh `source` over the mesh of `dist`. Every rank of that calls this."""
        axes = dist.mesh.narrowed_axes(source)
        values = [value] if self.holds(source) else []
        result = (value.shape, value.dtype, dist)
        return self.create("broadcast", [result], dist.mesh, values=values, axes=axes, source=source).result

    def send(self, value: Value, to: ProcessMesh) -> Value:
        """Send the local tensor to the rank at this rank's position in `to`. Returns a token to `wait` for."""
        token = ((), None, DistAttr(value.layout.mesh))
        return self.create("send", [token], value.layout.mesh, value=value, to=to).result

    def recv(self, like: Value, dist: DistAttr, source: ProcessMesh, shape: Shape | None = None) -> Value:
        """Receive, from the rank at this rank's position in `source`, a tensor like `like` that lies as `dist`."""
        result = (like.shape if shape is None else shape, like.dtype, dist)
        return self.create("recv", [result], dist.mesh, source=source).result

    def wait(self, value: Value) -> Op:
        """Wait here for the communication that gives `value`, rather than at its first use."""
        return self.create("wait", [], value.layout.mesh, value=value)

    def take(self, value: Value, box: Box) -> Value:
        """A box of the local tensor, as a full tensor on the mesh of this rank alone."""
        alone = DistAttr(ProcessMesh([self.rank], ["rank"]))
        return self.create("take", [(box_shape(box), value.dtype, alone)], alone.mesh, value=value, box=box).result

    def assemble(self, like: Value, dist: DistAttr, pieces: Sequence[tuple[Value, Box]]) -> Value:
        """The local tensor of `like` under `dist`, from shards that fill it, each with its box."""
        values, boxes = [value for value, _ in pieces], tuple(box for _, box in pieces)
        op = self.create("assemble", [(like.shape, like.dtype, dist)], pieces=values, boxes=boxes)
        op.dist = OpDist(dist.mesh, tuple(value.layout for value in values), (dist,))
        return op.result


class ReshardFunction(ABC):
    """One way to move a value between layouts. The cheapest suitable one wins. `symbolic_sizes` is as for a pass."""

    name: ClassVar[str]
    symbolic_sizes: ClassVar[bool] = False

    @abstractmethod
    def is_suitable(self, src: DistAttr, dst: DistAttr) -> bool:
        """Whether the function can take a value from `src` to `dst`."""

    @abstractmethod
    def cost(self, src: DistAttr, dst: DistAttr, value: Value) -> float:
        """About how many bytes the busiest rank moves. Infinity declines this shape."""

    @abstractmethod
    def reshard(self, builder: RankBuilder, src: DistAttr, dst: DistAttr, value: Value) -> Value | None:
        """Insert this rank's ops, and return the value as `dst`, or None on a rank outside `dst.mesh`.

        Called on every rank of either mesh. Outside `src.mesh`, `value` gives only a shape and dtype.
        The function only inserts: the caller rewires the users.
        """
