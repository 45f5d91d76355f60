"""Finding the ops that can be split along one dim, from some projections to the next ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterator

from meshpass.plugin import Op, Partial, Placement, Rule, Shard, Split, Value
from meshpass_mpu.graph import AXIS, MATMULS, Graph, Projection, asked_of, before_reshapes

CUTS = ("aten.slice", "aten.split", "aten.split_with_sizes")


class NotSplittableError(Exception):
    """Says why, in words for the plan."""


class Region:
    """The ops that must be split together with one projection, if nothing is to be gathered between them.

    It grows both ways along the factors of the rules. Going back it ends at a projection whose output
    features are split (a column), and going on at one that sums over the split (a row). Masks, position
    biases and whatever else no projection feeds are left to completion.

    Attributes:
        splits: what each op does along the axis.
        sliced: values that are computed whole, of which each rank then takes its shard.
        shared: hidden values that every rank needs whole, such as keys that serve several query heads.
        gathered: the columns whose result is cut into parts in a way that no shard follows.
        met_factors: the split dim was somewhere a product, such as heads x head size.
    """

    def __init__(self, graph: Graph, taken: Container[Op], slices_copies: bool = False) -> None:
        self._graph, self._taken, self._slices_copies = graph, taken, slices_copies
        self._shards: dict[Value, Shard] = {}
        self._pending: deque[Value] = deque()
        self.splits: dict[Op, Split] = {}
        self.sliced: dict[Value, Shard] = {}
        self.shared: list[Value] = []
        self.gathered: list[Projection] = []
        self.met_factors = False

    @property
    def projections(self) -> dict[Projection, Split]:
        """The projections in it, with the split of each."""
        known = self._graph.projections
        return {known[op]: split for op, split in self.splits.items() if op in known}

    @property
    def columns(self) -> list[Projection]:
        """The projections that it begins with."""
        return [one for one, split in self.projections.items() if split.factor in one.output_factors]

    @property
    def rows(self) -> list[Projection]:
        """The projections that it ends with."""
        return [one for one, split in self.projections.items() if split.factor in one.input_factors]

    def grow(self, start: Projection, split: Split) -> Region:
        """Split `start`, and all that has to follow suit."""
        self._add(start.op, start.rule, split)
        while self._pending:
            value = self._pending.popleft()
            if value.producer is not None and not self._stops_at(value, value.producer):
                self._join(value.producer, value)
            for user in value.users:
                if user in self._graph.leading_on:
                    self._join(user, value)
        if not self.columns:
            raise NotSplittableError("there is no other matrix product")
        return self

    def _stops_at(self, value: Value, producer: Op) -> bool:
        if self._slices_copies and _repeats_heads(producer):
            self.shared.append(value)
        elif fused := self._cut_from(value, producer):
            if fused not in self.gathered:
                self.gathered.append(fused)
                self.splits[fused.op] = Split(next(iter(fused.output_factors)))
        else:
            return False
        self.sliced[value] = self._shards[value]
        return True

    def _cut_from(self, value: Value, producer: Op) -> Projection | None:
        """The projection of whose output features `value` is some, if they are what is split."""
        last = len(value.shape) - 1
        if producer.kind not in CUTS or not self._shards[value].dim == producer["dim"] % (last + 1) == last:
            return None
        source = before_reshapes(producer["self"]).producer
        fused = self._graph.projections.get(source) if source and source not in self._taken else None
        is_free = fused is not None and fused.output_factors and (fused in self.gathered or source not in self.splits)
        return fused if is_free else None

    def _join(self, op: Op, value: Value) -> None:
        rule, shard = self._graph.rules.rule(op), self._shards[value]
        if rule is None:
            raise NotSplittableError(f"{op} has no sharding rule")
        if (asked := asked_of(op)) and not self._graph.alike(value, asked, shard):
            raise NotSplittableError(f"the annotation {op.origin} asks for {asked}")
        dims = (*rule.operands, *rule.results)[(*op.operands, *op.results).index(value)]
        self.met_factors |= len(dims[shard.dim]) > 1
        if (split := Rule.split_for(dims, shard, self._graph.ranks)) is None:
            raise NotSplittableError(f"{op} needs the features whole")
        if op not in self.splits:
            self._add(op, rule, split)
        elif split != self.splits[op]:
            ways = (_placed(op, rule, split), _placed(op, rule, self.splits[op]))
            if not all(self._graph.alike(v, ours, theirs) for (v, ours), (_, theirs) in zip(*ways, strict=True)):
                raise NotSplittableError(f"{op} would be split in two ways")

    def _add(self, op: Op, rule: Rule, split: Split) -> None:
        graph, given = self._graph, rule.placements(split)[1][0]
        if op in self._taken:
            raise NotSplittableError(f"{op} is already split another way")
        if op.mesh is not None and op.mesh.size(AXIS) != graph.ranks:
            raise NotSplittableError(f"{op} is placed on {op.mesh}")
        if op not in graph.projections:
            if isinstance(given, Partial):
                raise NotSplittableError(f"{op} reduces over the features")
            # Splitting within a head would leave all of the attention weights on every rank.
            if op.kind in MATMULS and isinstance(given, Shard) and given.dim >= len(op.result.shape) - 2:
                raise NotSplittableError(f"{op} would be split within a head")
        self.splits[op] = split
        for value, placement in _placed(op, rule, split):
            if value not in graph.hidden:
                continue
            if not isinstance(placement, Shard):
                self.shared += [value] * (op not in graph.projections)
            elif value not in self._shards:
                self._shards[value] = placement
                self._pending.append(value)
            elif not graph.alike(value, placement, self._shards[value]):
                raise NotSplittableError(f"{op} would be split in two ways")


def region_ending_at(graph: Graph, row: Projection, taken: Container[Op]) -> Region:
    """The best region in which `row` sums over the split. The error is that of the plainest try."""
    first_error = None
    for split, slices_copies in _tries(row, graph.ranks):
        region = Region(graph, taken, slices_copies)
        try:
            return region.grow(row, split)
        except NotSplittableError as error:
            first_error = first_error or error
            if not region.met_factors and len(row.input_factors) == 1:
                break  # No other way to cut the dim would fare differently.
    raise first_error or NotSplittableError("it has a single input feature")


def _tries(row: Projection, ranks: int) -> Iterator[tuple[Split, bool]]:
    """Finest first: features, heads, groups of heads, then the heads within each group.

    Only if none of these has a shard for every rank are repeated key heads sliced, or ranks left idle.
    """
    ways = [
        (Split(name, outer, inner), size // (outer * inner))
        for name, size in row.input_factors.items()
        for outer in _divisors(size)
        for inner in _divisors(size // outer)
        if outer * inner < size
    ]
    for slices_copies in (False, True):
        yield from ((split, slices_copies) for split, shards in ways if shards >= ranks)
    yield from ((split, False) for split, shards in sorted(ways, key=lambda way: -way[1]) if shards < ranks)


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _placed(op: Op, rule: Rule, split: Split) -> list[tuple[Value, Placement]]:
    taken, given = rule.placements(split)
    return list(zip((*op.operands, *op.results), (*taken, *given), strict=True))


def _repeats_heads(op: Op) -> bool:
    source = op.operands[0].producer if op.kind == "aten.reshape" else None
    return op.kind == "aten.repeat_interleave" or (source is not None and source.kind == "aten.expand")
