"""Which rows of each value can reach the loss. It works back from the outputs, and may only err towards more."""

from __future__ import annotations

import math
from typing import Any

from meshpass.plugin import Context, Op, Program, Rule, Shard, SymbolicSize, Value, picked_rows, probe_rows
from meshpass_unpad.known import Known, is_function
from meshpass_unpad.live import Live, Mask, Sets, union
from meshpass_unpad.rows import Dims, Part, Rows, carried, count_of, rows_along

ATTENTION = "aten.scaled_dot_product_attention"
_SOFTMAXES = ("aten.softmax", "aten._softmax", "aten._safe_softmax")
_KEEP_ZEROS = ("aten.native_dropout", "aten.mul")

Need = dict[Rows, Live]
"""An element counts only if its row is live in each entry. With no entry, all count."""


class Needs:
    """The analysis of one forward program.

    Attributes:
        of_ops: for each op, the rows that it has to compute, as they lie in the tensor that `anchor` gives.
        of_attention: for each fused attention, its live queries and keys.
        has_keys: some attention has a mask that follows from the batch.
    """

    def __init__(self, program: Program, context: Context, known: Known) -> None:
        self._program, self._context, self._known, self.has_keys = program, context, known, False
        self._probed: dict[Any, Any] = {}
        self.sets = Sets()
        self.of_ops: dict[Op, Need] = {}
        self.of_attention: dict[Op, tuple[Live | None, Live | None]] = {}
        self._stops: list[tuple[Op, Value]] = []
        self._needs: dict[Value, Need] = {}
        self._nonzero: dict[Value, Need] = {}
        self._causal: dict[Value, tuple[Mask, ...]] = {}
        ops = [op for op in program.ops if not known.weighted.isdisjoint(op.operands)]
        for op in ops:
            self._note_zeros(op)
        for op in reversed(ops):
            given = self._attention(op) if op.kind == ATTENTION and _is_plain(op) else self._operand_needs(op)
            for value, need in zip(op.operands, given, strict=True):
                self._needs[value] = self._joined(self._needs[value], need) if value in self._needs else need
                is_cause = not need and (not op.results or self._has_need(op) or self._rule(op) is None)
                if is_cause and value in known.weighted and value in known.from_batch and len(value.shape) > 1:
                    self._stops.append((op, value))

    def _has_need(self, op: Op) -> bool:
        return any(self._needs.get(value) for value in op.results) or op in self.of_attention

    def last_stop_after(self, ops: list[Op]) -> Op | None:
        """The last op that needs all rows of something that these ops have a part in, if none of theirs is dead."""
        reached = self._program.downstream([v for op in ops if not self._needs.get(op.results[0]) for v in op.results])
        return next((op for op, value in self._stops if value in reached and not self._needs[value]), None)

    def _rule(self, op: Op) -> Rule | None:
        is_plain = op.target is not None or op.kind == "annotate" or is_function(op)
        return self._context.rules.rule(op) if op.results and is_plain and not op.record.has_effect else None

    def _probe(self, op: Op) -> None:
        """Foreign code gets a rule for the rows that are needed of it, if it is found to treat them alone."""
        needs = [(value, rows) for value in op.results for rows in self._needs.get(value, ())]
        for value, rows in needs[:1]:
            lead = value.shape[: rows[-1].dim + 1]
            sources = [v for v in op.operands if v in self._known.from_batch and v.shape[: len(lead)] == lead]
            for part in rows if rows == rows_along(lead, range(len(lead))) and sources else ():
                rule = self._rule(op)
                if rule is None or not carried((part,), *[rule.results[op.results.index(value)]] * 2):
                    probe_rows(op, dict.fromkeys(sources, Shard(part.dim)), self._context, self._probed)

    def ignoring(self, op: Op) -> list[tuple[Value, int]]:
        """What its record says that it ignores, as far as the batch tells, and a sample has several rows."""
        pairs = op.record.ignores(op) if op.record.ignores else ()
        return [(v, n) for v, n in pairs if self._known.is_data(v) and v.numel not in (1, self._known.samples)]

    def anchor(self, op: Op) -> int:
        """The position, among its operands and then its results, of the tensor that `of_ops` refers to."""
        ignored = self.ignoring(op)
        return op.operands.index(ignored[0][0]) if ignored else len(op.operands)

    def _joined(self, first: Need, second: Need) -> Need:
        joined = {rows: union(live, second[rows]) for rows, live in first.items() if rows in second}
        for ours, theirs in ((a, b) for a in first for b in second if a != b and set(a) == set(b)):
            # As in a model whose loss has the positions first. Attention's order wins.
            (kept, live), (other, moved) = sorted(
                [(ours, first[ours]), (theirs, second[theirs])], key=lambda pair: not any(t.is_keys for t in pair[1])
            )
            sizes, order = tuple(part.size for part in other), tuple(map(other.index, kept))
            joined[kept] = union(live, self.sets.reordered(moved, sizes, order))
        return joined

    def _operand_needs(self, op: Op) -> list[Need]:
        if is_function(op) or (op.target is not None and op.target.namespace != "aten" and not op.record.rule):
            self._probe(op)
        if (rule := self._rule(op)) is None:
            masks = {value: mask for value, mask in picked_rows(op) if self._known.is_data(mask)}
            return [self._unlike(masks[v], 0) if v in masks and op.operands.count(v) == 1 else {} for v in op.operands]
        anchor, need = (*rule.operands, *rule.results)[self.anchor(op)], None
        for value, dims in zip(op.results, rule.results, strict=True):
            if value in self._needs:
                own = _carry(self._needs[value], dims, anchor)
                need = own if need is None else self._joined(need, own)
        need = need or {}
        for value, number in self.ignoring(op):
            own = {rows_along(value.shape, range(len(value.shape))): self.sets.unlike(value, number)}
            for rows, live in _carry(own, rule.operands[op.operands.index(value)], anchor).items():
                need[rows] = self.sets.both(need[rows], live) if rows in need else live
        self.of_ops[op] = need
        given = [_carry(need, anchor, dims) for dims in rule.operands]
        for position, more in self._spared(op, rule, given):
            given[position] = more | given[position]
        return given

    def _spared(self, op: Op, rule: Rule, given: list[Need]) -> list[tuple[int, Need]]:
        """What the op itself leaves out of an operand, by its position."""
        if op.kind in _SOFTMAXES:
            return [(0, self._nonzero_in(op.result, self._needs.get(op.result, {})))]
        if op.kind in ("aten.slice", "aten.select"):
            return [(0, self._cut_from(op))]
        if op.kind == "aten.gather" and len(shape := op["self"].shape) > 2 and op["dim"] % len(shape) == 1:
            fits = op["index"] in self._known and op["index"].shape[0] == shape[0]
            return [(0, {rows_along(shape, (0, 1)): self.sets.picked(op["index"], shape[1])})] * fits
        if op.kind in ("aten.where", "aten.masked_fill"):
            taken = [(op["self"], op.kind == "aten.masked_fill"), (op.args.get("other"), True)]
            condition = op.args.get("condition", op.args.get("mask"))
            choices = [(value, int(dead)) for value, dead in taken if op.operands.count(value) == 1]
            source = rule.operands[op.operands.index(condition)]
            return [
                (i := op.operands.index(value), _carry(self._unlike(condition, dead), source, rule.operands[i]))
                for value, dead in choices
            ]
        if op.kind == "aten.div":
            return []
        alone = [position for position in range(len(op.operands)) if frozenset({position}) in rule.linear]
        factors = range(2) if op.kind == "aten.mul" and len(op.operands) == 2 else alone
        return [
            (
                position,
                _carry(
                    self._nonzero_in(op.operands[other], given[other]), *(rule.operands[i] for i in (other, position))
                ),
            )
            for position in factors
            for other in factors
            if other != position
        ]

    def _cut_from(self, op: Op) -> Need:
        shape, need = op["self"].shape, self._needs.get(op.result, {})
        dim, is_slice = op["dim"] % len(shape), op.kind == "aten.slice"
        size, start = op.result.shape[dim] if is_slice else 1, (op["start"] if is_slice else op["index"]) or 0
        if isinstance(start, SymbolicSize) or op.args.get("step", 1) != 1 or size == 0:
            return {}
        if start < 0 and shape[dim] + start < 0:
            return {}
        before, found = start + shape[dim] * (start < 0), Need()
        cuts = [(rows, live) for rows, live in need.items() if is_slice and Part(dim, 1, size, 1) in rows]
        for rows, live in cuts:
            number, sizes = rows.index(Part(dim, 1, size, 1)), tuple(part.size for part in rows)
            whole = (*rows[:number], Part(dim, 1, shape[dim], 1), *rows[number + 1 :])
            found[whole] = self.sets.padded(live, sizes, number, before, shape[dim] - before - size)
        if not cuts and (dim, len(shape), size) == (1, 3, 1):  # One position of each sample, as in pooling.
            each = self.sets.everything(shape[0])
            found[rows_along(shape, (0, 1))] = self.sets.padded(each, (shape[0], 1), 1, before, shape[1] - before - 1)
        return found

    def _unlike(self, value: Value, number: int) -> Need:
        """For a mask that has an entry for each position of each sample, and may have been expanded."""
        rank = len(value.shape)
        while (
            (op := value.producer) is not None and op.kind in ("aten.expand", "aten._to_copy") and value in self._known
        ):
            if op.record.is_cast and not op.result.is_differentiable:
                break
            value = op.operands[0]
        rows = rows_along(shape := (*[1] * (rank - len(value.shape)), *value.shape), range(rank))
        is_mask = self._known.is_data(value) and 0 < len(rows) <= 2 and math.prod(shape) != self._known.samples
        return {rows: self.sets.unlike(value, number)} if is_mask else {}

    def _nonzero_in(self, value: Value, need: Need) -> Need:
        """Where it may be other than zero, as far as it is needed."""
        if value in self._causal and (queries := need.get(rows_along(shape := value.shape, (0, 2)))):
            return {rows_along(shape, (0, 3)): self.sets.up_to(queries, shape[0], shape[2], self._causal[value])}
        return self._nonzero.get(value) or self._unlike(value, 0)

    def _note_zeros(self, op: Op) -> None:
        """A softmax is zero at the keys that its mask hides, and so is what is linear in it."""
        if op.kind in _SOFTMAXES and len(shape := op.result.shape) == 4 and op["dim"] % 4 == 3:
            if keys := self._attended(masks := self._known.masks_in(op["self"]), shape[0], shape[3]):
                self._nonzero[op.result] = {rows_along(shape, (0, 3)): keys}
            elif masks and shape[2] == shape[3] != 1:
                self._causal[op.result] = masks
        for value in (value for value in op.operands if value in self._causal):
            if (op.record.is_cast or op.kind in _KEEP_ZEROS) and op.results[0].shape == value.shape:
                self._causal[op.results[0]] = self._causal[value]
        for position, value in enumerate(op.operands):
            if value in self._nonzero and not op.record.flops and (rule := self._rule(op)) is not None:
                is_linear = frozenset({position}) in rule.linear and op.kind != "aten.div"
                if is_linear or op.kind in _KEEP_ZEROS:
                    self._nonzero[op.results[0]] = _carry(
                        self._nonzero[value], rule.operands[position], rule.results[0]
                    )

    def _attended(self, masks: tuple[Mask, ...] | None, samples: int, length: int) -> Live | None:
        if masks is None or length == 1 or not any(self._known.is_data(mask.value) for mask in masks):
            return None
        self.has_keys = True
        return self.sets.attended(masks, samples, length)

    def _attention(self, op: Op) -> list[Need]:
        query, key, mask = op["query"].shape, op["key"].shape, op["attn_mask"]
        query_rows, key_rows = rows_along(query, (0, 2)), rows_along(key, (0, 2))
        queries, keys = self._needs.get(op.result, {}).get(query_rows), None
        if mask is not None and not op["is_causal"]:
            keys = self._attended(masks := self._known.masks_in(mask), key[0], key[2])
            if keys is None and masks and queries and query[2] == key[2]:
                queries = keys = self.sets.up_to(queries, query[0], query[2], masks)
        elif op["is_causal"] and queries and query[2] == key[2]:
            queries = keys = self.sets.up_to(queries, query[0], query[2])
        if queries and keys and count_of(query_rows) == count_of(key_rows) and self._is_self_attention(op):
            queries = keys = union(queries, keys)  # Causal kernels want as many of one as of the other.
        self.of_attention[op] = queries, keys
        of_keys = {key_rows: keys} if keys else {}
        return [{query_rows: queries} if queries else {}, of_keys, of_keys, {}][: len(op.operands)]

    def _is_self_attention(self, op: Op) -> bool:
        return not self._projected_from(op["query"]).isdisjoint(self._projected_from(op["key"]))

    def _projected_from(self, value: Value) -> set[Value]:
        """The inputs of the products that it comes from."""
        found, seen, unseen = set[Value](), {value}, [value]
        while unseen and len(seen) < 200:
            if (op := unseen.pop().producer) is None:
                continue
            sources = [v for v in op.operands if v in self._known.weighted and v in self._known.from_batch]
            if self._known.flops_of(op):
                found.update(map(_before_casts, sources))
            else:
                unseen += [source for source in sources if source not in seen]
                seen.update(sources)
        return found


def _before_casts(value: Value) -> Value:
    while (op := value.producer) is not None and (op.record.is_cast or op.kind in ("annotate", "aten.reshape")):
        value = op.operands[0]
    return value


def _is_plain(attention: Op) -> bool:
    query, key, value = (attention[name].shape for name in ("query", "key", "value"))
    return len(query) == len(key) == len(value) == 4 and query[0] == key[0] == value[0] and 1 not in (query[2], key[2])


def _carry(need: Need, source: Dims, target: Dims) -> Need:
    moved = ((carried(rows, source, target), live) for rows, live in need.items())
    return {rows: live for rows, live in moved if rows}
