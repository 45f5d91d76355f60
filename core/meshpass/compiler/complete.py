"""Completion: spreading layouts both ways from the annotations, until everything has one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from meshpass.compiler.gradient_flow import needing_gradient
from meshpass.compiler.place import place_ops, user_meshes
from meshpass.errors import CompileError
from meshpass.ir import Op, OpDist, Program, State, Value
from meshpass.ir.builder import copy_program
from meshpass.layout import DistAttr, Partial, PerRank, Placement, Replicate, Shard, in_cutting_order
from meshpass.layout.dist_attr import laid_in_order
from meshpass.ops import Choice, PassPartial, Rule, RuleTable, Split
from meshpass.ops.per_rank import EDGES

Placements = tuple[list[Placement], list[Placement]]
"""Along one axis, what an op needs of each operand and gives each result."""

_FOLLOWERS = ("reshard", "write_state", "grad_norm", "update")


def complete(program: Program, rules: RuleTable, stored: Mapping[State, DistAttr] | None = None) -> None:
    """Give a dist attribute to every op, value and state that lacks one.

    `stored` is where an earlier program has put states. Unlike an annotation, it draws no op to its mesh.
    """
    ops = [op for op in program.ops if op.dist is None and op.kind not in _FOLLOWERS]
    for state in program.states.values():
        if state.value.dist is None and state.kind in ("constant", "extra"):
            state.value.dist = DistAttr(program.mesh)
    completion = _Completion(program, rules, ops)
    for state, dist in (stored or {}).items():
        state.value.dist = dist
    axes = dict.fromkeys(axis for mesh in completion.meshes.values() for axis in mesh.dim_names)
    for axis in sorted(in_cutting_order(tuple(axes)), key=lambda axis: axis not in program.data_axes):
        open_ops = [op for op in ops if completion.meshes[op].size(axis) > 1 and axis not in completion.chosen[op]]
        for op in open_ops:
            completion.follow_operands(op, axis)
        for op in reversed(open_ops):
            completion.follow_users(op, axis)
    for op in ops:
        op.dist = completion.op_dist(op)
        for value, dist in zip(op.results, op.dist.results, strict=True):
            value.dist = dist
    for state in program.states.values():
        if state.value.dist is None:
            state.value.dist = _storage_layout(program, state)
    refresh_followers(program)


class _Completion:
    def __init__(self, program: Program, rules: RuleTable, ops: list[Op]) -> None:
        self.rules, self.data_axes = rules, program.data_axes
        self.meshes = place_ops(program, ops)
        self.chosen: dict[Op, dict[str, Placements]] = defaultdict(dict)
        self.from_batch = program.downstream([entry.value for entry in program.inputs])
        self.differentiated = needing_gradient(program) if ops else set()
        for op in ops:
            if op.kind == "annotate":
                self.chosen[op] = {axis: ([fixed], [fixed]) for axis, fixed in op["placements"].items()}

    def op_dist(self, op: Op, trial: dict[str, Placements] | None = None) -> OpDist:
        mesh, chosen = self.meshes[op], {**self.chosen[op], **(trial or {})}
        whole = [Replicate()] * len(op.operands), [Replicate()] * len(op.results)
        by_axis = [chosen.get(axis, whole) for axis in mesh.dim_names]
        return OpDist(
            mesh,
            tuple(laid_in_order(mesh, tuple([taken[i] for taken, _ in by_axis])) for i in range(len(op.operands))),
            tuple(laid_in_order(mesh, tuple([given[i] for _, given in by_axis])) for i in range(len(op.results))),
        )

    def has(self, value: Value, axis: str) -> Placement:
        if value.producer in self.meshes:
            chosen = self.chosen[value.producer].get(axis)
            return chosen[1][value.producer.results.index(value)] if chosen else Replicate()
        return value.dist[axis] if value.dist else Replicate()

    def wants(self, op: Op, position: int, axis: str) -> Placement:
        if op not in self.meshes:
            return op.dist.operands[position][axis] if op.dist else Replicate()
        if axis not in self.chosen[op] or (op.kind == "annotate" and not op["spread"] and axis in op["placements"]):
            return Replicate()
        return self.chosen[op][axis][0][position]

    def follow_operands(self, op: Op, axis: str) -> None:
        """Split the op as one of its operands is split, or else let a partial sum through."""
        has = [self.has(value, axis) for value in op.operands]
        if inside := _inside_region(op, axis, has, axis in self.data_axes):
            self.chosen[op][axis] = inside
            return
        if all(isinstance(placement, Replicate) for placement in has) or (rule := self.rules.rule(op)) is None:
            return
        count = self.meshes[op].size(axis)
        splits = [
            Rule.split_for(dims, p, count) for dims, p in zip(rule.operands, has, strict=True) if isinstance(p, Shard)
        ]
        choices: list[Choice] = sorted(
            dict.fromkeys(filter(None, splits)), key=lambda split: self._traffic(op, axis, has, rule.placements(split))
        )
        choices += [PassPartial(group) for group in rule.linear if _worth_passing(op, group, has)]
        self._choose_first(op, axis, rule, choices)

    def follow_users(self, op: Op, axis: str) -> None:
        """Split an op that is still replicated, if all its users would only slice its results."""
        if axis in self.chosen[op] or (rule := self.rules.rule(op)) is None:
            return
        splits: set[Split | None] = set()
        for value, dims in zip(op.results, rule.results, strict=True):
            for user in value.users:
                for wanted in (self.wants(user, i, axis) for i, used in enumerate(user.operands) if used is value):
                    count = self.meshes[op].size(axis)
                    splits.add(Rule.split_for(dims, wanted, count) if isinstance(wanted, Shard) else None)
        if len(splits) == 1 and (split := splits.pop()) and not rule.is_reduced(split.factor):
            self._choose_first(op, axis, rule, [split])

    def _choose_first(self, op: Op, axis: str, rule: Rule, choices: list[Choice]) -> None:
        for choice in choices:
            placements = rule.placements(choice)
            # Only sums are differentiated.
            if (
                any(isinstance(p, Partial) and p.op != "sum" for p in placements[1])
                and op.results[0] in self.differentiated
            ):
                continue
            dist = self.op_dist(op, {axis: placements})
            laid = zip((*op.operands, *op.results), (*dist.operands, *dist.results), strict=True)
            if not any(layout.problem(value.shape) for value, layout in laid):
                self.chosen[op][axis] = placements
                return

    def _traffic(self, op: Op, axis: str, has: list[Placement], placements: Placements) -> tuple[int, int]:
        """Bytes moved: first of what the axis is there to keep in place, then of the rest.

        That is the samples on a data axis, and the weights on any other.
        """
        moved = [0, sum(2 * v.nbytes for v, p in zip(op.results, placements[1], strict=True) if isinstance(p, Partial))]
        for value, old, new in zip(op.operands, has, placements[0], strict=True):
            if old != new and not isinstance(old, Replicate):
                moved[(value in self.from_batch) != (axis in self.data_axes)] += value.nbytes
        return moved[0], moved[1]


def _inside_region(op: Op, axis: str, has: list[Placement], is_data_axis: bool) -> Placements | None:
    """Along a region's axis an op takes each rank's own tensors as they are, and any other operand replicated."""
    taken: list[Placement] = [p if isinstance(p, PerRank) else Replicate() for p in has]
    if op.kind in EDGES and axis in op["placements"]:
        outside = op["placements"][axis]
        return ([outside], [PerRank()]) if op.kind == "to_local" else (taken, [outside])
    if PerRank() not in has and not (op.record.transpose and axis in op.args.get("axes", ())):
        return None
    if op.kind == "accumulate" and not is_data_axis:
        raise CompileError(f"{op} takes a tensor that a per-rank region made but did not return.\n  Return it.", op)
    return taken, [PerRank()] * len(op.results)


def _worth_passing(op: Op, group: frozenset[int], has: list[Placement]) -> bool:
    """Put a reduction off only if that makes it no larger, no coarser and no more frequent."""
    terms = [op.operands[i] for i in group]
    if op.is_random or not terms or any(has[i] != Partial() for i in group):
        return False
    result = op.results[0]
    keeps_precision = all(result.tensor_dtype.itemsize >= term.tensor_dtype.itemsize for term in terms)
    small = sum(value.nbytes for value in op.results) <= sum(term.nbytes for term in terms) or result.numel == 1
    return op.kind == "accumulate" or (keeps_precision and small and all(len(term.users) == 1 for term in terms))


def _storage_layout(program: Program, state: State) -> DistAttr:
    """Store a tensor where it is first used, and split as all its uses there agree."""
    value = state.value
    meshes = user_meshes(value, {})
    if not meshes or (len(meshes) > 1 and state.kind == "buffer"):
        return DistAttr(program.mesh)
    uses = [
        needed
        for op in value.users
        if op.dist and op.dist.mesh == meshes[0] and op.kind not in _FOLLOWERS
        for used, needed in zip(op.operands, op.dist.operands, strict=True)
        if used is value
    ]
    agreed = {
        axis: shard
        for axis, shard in (uses[0].shards if uses else [])
        if axis not in program.data_axes and all(use[axis] == shard for use in uses)
    }
    return DistAttr(meshes[0], agreed, list(agreed))


def refresh_followers(program: Program) -> None:
    """Derive the dist attributes of the ops whose layouts just follow their operands'.

    A pass can then change a state's layout, or what is updated, without mending these by hand.
    """
    everywhere = DistAttr(program.mesh)
    for op in program.find(*_FOLLOWERS):
        if any(value.dist is None for value in op.operands):
            continue
        if op.kind == "reshard":
            op.dist = OpDist(op.result.layout.mesh, (op["value"].layout,), (op.result.layout,))
        elif op.kind == "write_state":
            stored = op["state"].layout
            op.dist = OpDist(stored.mesh, (stored, stored), ())
        elif op.kind == "grad_norm":
            reduced = [DistAttr(v.layout.mesh, dict(v.layout.shards), v.layout.order) for v in op.operands]
            op.dist = OpDist(program.mesh, tuple(reduced), (everywhere,))
        else:
            layouts = tuple(value.layout for value in op["parameters"])
            scalars = (everywhere,) * (len(op.operands) - 2 * len(layouts))
            op.dist = OpDist(program.mesh, layouts + layouts + scalars, layouts)
            for parameter, result in zip(op["parameters"], op.results, strict=True):
                result.shape, result.dtype, result.dist = parameter.shape, parameter.dtype, parameter.dist


def expected_layouts(program: Program, rules: RuleTable) -> dict[Value, DistAttr]:
    """How each value and state would lie, if no later forward pass changed anything. The program stays as it is."""
    twin = copy_program(program)
    complete(twin, rules)
    pairs = [(program.states[name].value, state.value) for name, state in twin.states.items()]
    pairs += [(ours.value, theirs.value) for ours, theirs in zip(program.inputs, twin.inputs, strict=True)]
    for ours, theirs in zip(program.ops, twin.ops, strict=True):
        pairs += zip(ours.results, theirs.results, strict=True)
    return {ours: theirs.layout for ours, theirs in pairs}
