"""Keeping samples on their rank through code that has no rule: Functions, custom ops, spans, islands and loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from meshpass._torch import TorchDispatchMode
from meshpass.capture.guards import Rehearsal
from meshpass.capture.guards.generators import advance, global_generators, seed_all, unmoved
from meshpass.capture.islands import Island
from meshpass.capture.spans import Span
from meshpass.compiler.reroll import roll_loops
from meshpass.compiler.samples import along_samples, rows_among
from meshpass.compiler.span_rows import span_rows
from meshpass.errors import CaptureError
from meshpass.hooks import Context
from meshpass.ir import Builder, Op, Program, Value
from meshpass.ir.shape_cache import ShapeCache
from meshpass.ir.signature import call_arguments, freeze, name_arguments
from meshpass.layout import Shard, SymbolicSize, typical
from meshpass.layout.symbolic import sizes_in
from meshpass.ops import RuleTable
from meshpass.ops.own_backward import call_op
from meshpass.ops.probe import RowDims, Run, probing, result_rows, rows_of, trial_operands, with_unlike_rows
from meshpass.ops.rewrites import one_row
from meshpass.ops.table import OTHER_ROWS, ROWS

aten = torch.ops.aten
_PROBED_SAMPLES = 4
_FEWEST_PROBED_ROWS, _MOST_PROBED_ELEMENTS = 67, 2**20
_MOST_TRIED_ELEMENTS, _WIDE = 2**23, 64
"""With an operand larger than the first, each trial takes seconds, so there are only two."""
_MOST_PASSES = 8
_RANDOM_PATHS = 24
"""How often code that draws is checked, since it may mix samples only at times, as mixup does."""
_lasting = ShapeCache[list[RowDims | None]]()


def follow_samples_through(
    program: Program,
    rules: RuleTable,
    samples: Sequence[Value],
    is_cut: bool,
    device: torch.device,
    are_apart: bool = False,
) -> None:
    """Give such ops a rule wherever they treat samples alone. Unless the batch `is_cut`, only check `per_sample`."""
    count = samples[0].shape[0]
    if count == 1 or not (is_cut or any(op["call"].body.is_per_sample for op in program.find("island"))):
        return
    probed: dict[Any, RowDims | None] = {}
    for _ in range(_MOST_PASSES):
        rows = _follow(program, rules, dict.fromkeys(samples, Shard(0)), count, device, probed)
        if isinstance(count, SymbolicSize) or not roll_loops(program, rows, count, device):
            break
    for op in program.find("aten.select"):
        is_of_samples = rows.get(op["self"]) == Shard(op["dim"] % len(op["self"].shape))
        if is_of_samples and not op.result.is_differentiable and is_cut and not are_apart:
            op.result.replace_uses(one_row(Builder(program).before(op), op))
            program.erase(op)


def probe_rows(op: Op, shards: Mapping[Value, Shard], context: Context, probed: dict[Any, Any]) -> bool:
    """Whether an `autograd.Function` or a custom op without a rule treats some rows alone. Its rule then says so.

    `shards` says where the rows lie in some of its operands. The op is run on made-up tensors, whole and in parts. Pass
    one dictionary as `probed` for a whole program, so that each kind of call is run once.
    """
    if not _is_foreign(op, context.rules) or not (laid := [(v, shards[v]) for v in op.operands if v in shards]):
        return False
    counts = {value.shape[shard.dim] // (shard.outer * shard.inner) for value, shard in laid}
    count = counts.pop()
    # Unlike samples, positions may be mixed only at a distance, or only past some length. So many are probed.
    most = max(
        _MOST_PROBED_ELEMENTS * typical(count) // max(typical(v.numel) for v in op.operands), _FEWEST_PROBED_ROWS
    )
    few = min(max(typical(count), _FEWEST_PROBED_ROWS) if isinstance(count, SymbolicSize) else count, most)
    if counts or few < 2 or (found := _probed(op, shards, count, few, context.device, probed)) is None:
        return False
    tag = OTHER_ROWS if ROWS in op.tags else ROWS
    if (known := op.tags.get(ROWS, (None, None))[1]) is not None:
        tensors = [*zip((*op.operands, *op.results), (*known[0], *known[1]), (*found[0], *found[1]), strict=True)]
        if all(new == (old and Shard(old.dim)) for _, old, new in tensors):  # Each token alone, and so each sample.
            tag = ROWS
        elif any(old and new and not old.disjoint_from(new, value.shape) for value, old, new in tensors):
            return False
    op.tags[tag] = op.args.get("call", op.target), found
    return True


def _follow(
    program: Program,
    rules: RuleTable,
    rows: dict[Value, Shard],
    count: Any,
    device: torch.device,
    probed: dict[Any, Any],
) -> dict[Value, Shard]:
    ops = program.ops[::-1]
    while ops:
        op = ops.pop()
        if not op.results or not any(value in rows for value in op.operands):
            continue
        placements = along_samples(op, rules.rule(op), rows, count)
        if placements is None and op.record.keep_samples is not None:
            previous = op.previous
            if (made := op.record.keep_samples(Builder(program).before(op), op)) is not None:
                new = program.ops_after(previous)
                ops += new[: new.index(op)][::-1]
                op.result.replace_uses(made)
                program.erase(op)
                continue
        if placements is None and (found := _rows_of(op, rules, rows, count, device, probed)) is not None:
            op.tags[ROWS] = op.args.get("call", op.target), found
            placements = along_samples(op, rules.rule(op), rows, count)
        if placements is not None:
            rows |= rows_among(op.results, placements[1])
        elif op.kind not in ("aten.select", "aten.unbind"):  # What follows may treat samples alone again.
            rows |= {value: Shard(0) for value in op.results if value.shape[:1] == (count,)}
    return rows


def _rows_of(
    op: Op, rules: RuleTable, rows: Mapping[Value, Shard], count: Any, device: torch.device, probed: dict[Any, Any]
) -> RowDims | None:
    body = op["call"].body if "call" in op.args else None
    if isinstance(body, Span):
        if (found := span_rows(op, rules, rows, count)) is not None:
            span = replace(body, rows=found[1])
            op.set_args(call=replace(op["call"], run=span.run, body=span))
        return found and found[0]
    if isinstance(body, Island):
        return _check_word(op, body, rows, count) if body.is_per_sample else None
    return _probed(op, rows, count, _PROBED_SAMPLES, device, probed) if _is_foreign(op, rules) else None


def _is_foreign(op: Op, rules: RuleTable) -> bool:
    if op.kind == "function":
        return not isinstance(op["call"].body, Span | Island)
    is_custom = op.target is not None and op.target.namespace not in ("aten", "meshpass") and not op.is_random
    return is_custom and not op.record.has_effect and op.kind not in rules.functions


def _probed(
    op: Op, rows: Mapping[Value, Shard], count: Any, few: int, device: torch.device, probed: dict[Any, Any]
) -> RowDims | None:
    device = device if torch.cuda.is_available() else torch.device("cpu")  # The plan may be for another machine.
    run: Run = op["call"].run if op.target is None else partial(call_op, op.target, typical(dict(op.args)))
    code = op.target or op["call"].key or op["call"]
    key = (code, freeze([arg for name, arg in op.args.items() if name != "call"]), tuple(map(rows.get, op.operands)))
    if key not in probed and op.target is None and op["call"].key and _has_rows_first(op, rows, count):
        # Nothing in the answer then depends on the batch's sizes, so it serves the next program too.
        types = tuple((value.shape[value in rows :], value.dtype) for value in op.operands)
        lasting = code, types, key[2], len(op.results)
        probed[key] = _lasting.get(lasting, lambda: [_probe(op, run, rows, count, few, device)])[0]
    elif key not in probed:
        probed[key] = _probe(op, run, rows, count, few, device)
    known: RowDims | None = probed[key]
    return known


def _has_rows_first(op: Op, rows: Mapping[Value, Shard], count: Any) -> bool:
    plain = all(rows.get(value, Shard(0)) == Shard(0) for value in op.operands)
    others = [value.shape[value in rows :] for value in op.operands] + [value.shape[1:] for value in op.results]
    return plain and all(value.shape[:1] == (count,) for value in op.results) and not sizes_in(others)


def _guesses(op: Op, rows: Mapping[Value, Shard], count: Any) -> list[list[Shard | None]]:
    """An operand that the samples have not reached, such as zeros or noise, may still have a row for each."""
    known = [rows.get(value) for value in op.operands]
    guessed = [
        shard or (Shard(0) if value.shape[:1] == (count,) and value.producer is not None else None)
        for value, shard in zip(op.operands, known, strict=True)
    ]
    return [guessed, known] if guessed != known else [known]


def _probe(op: Op, run: Run, rows: Mapping[Value, Shard], count: Any, few: int, device: torch.device) -> RowDims | None:
    wrt = [position for position, value in enumerate(op.operands) if value.is_differentiable]
    for guess in _guesses(op, rows, count):
        shards: list[Shard | None] = [
            shard and Shard(shard.dim, *typical((shard.outer, shard.inner))) for shard in guess
        ]
        types = []
        for value, shard in zip(op.operands, shards, strict=True):
            shape = list(typical(value.shape))
            if shard is not None:
                shape[shard.dim] = shard.outer * few * shard.inner
            types.append((tuple(shape), value.tensor_dtype))
        with _leaving_no_trace(run, device):
            is_huge = any(math.prod(shape) > _MOST_TRIED_ELEMENTS for shape, _ in types)
            drawn = islice(trial_operands(types, device), 1 if is_huge else None)
            trials = [list(map(_as_if_initialised, tensors, shards)) for tensors in drawn]
            trials.append(with_unlike_rows(trials[0], shards))
            trials += [] if is_huge else [[t * 1e-4 if t.is_floating_point() else t for t in trials[0]]]
            found = result_rows(run, trials, shards, wrt)
        if found is not None and (results := _at_real_sizes(op.results, found, count, guess)) is not None:
            return RowDims(tuple(guess), results)
    return None


def _as_if_initialised(tensor: torch.Tensor, rows: Shard | None) -> torch.Tensor:
    """A wide weight of ones' size gives products whose rounding a softmax blows up past any tolerance."""
    is_wide_weight = rows is None and tensor.is_floating_point() and tensor.ndim > 1 and tensor.shape[-1] > _WIDE
    return tensor.mul_(tensor.shape[-1] ** -0.5) if is_wide_weight else tensor


def _at_real_sizes(
    results: Sequence[Value], found: Sequence[Shard | None], count: Any, operands: Sequence[Shard | None]
) -> tuple[Shard | None, ...] | None:
    outers = {typical(shard.outer): shard.outer for shard in operands if shard is not None}
    made: list[Shard | None] = []
    for value, shard in zip(results, found, strict=True):
        outer = outers.get(shard.outer, shard.outer) if shard else 1
        if shard is not None and value.shape[shard.dim] % (count * outer):
            return None
        made.append(shard and Shard(shard.dim, outer, value.shape[shard.dim] // (count * outer)))
    return tuple(made)


def _check_word(op: Op, island: Island, rows: Mapping[Value, Shard], count: Any) -> RowDims:
    """Run a `per_sample` island on a few samples, whole and in parts."""
    device = op["call"].device

    def run(key: int, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with unmoved([*global_generators(device), *island.generators]), _SameDraws():  # type: ignore[no-untyped-call]
            seed_all(key)
            _, made, changed = island.call(tensors)
        return [*made, *map(changed.__getitem__, island.written)]

    for number, guess in enumerate(_guesses(op, rows, count) if island.checked is None else ()):
        sizes = [(example.shape, shard) for example, shard in zip(island.examples, guess, strict=True)]
        shards = [
            s and Shard(s.dim, typical(s.outer), shape[s.dim] // (typical(s.outer) * island.samples))
            for shape, s in sizes
        ]
        with _leaving_no_trace(island.function, device, island.subject), unmoved(island.generators):
            few = [
                rows_of(t, s, 0, min(island.samples, _PROBED_SAMPLES))
                for t, s in zip(island.examples, shards, strict=True)
            ]
            wrt = [position for position, tensor in enumerate(few) if tensor.is_floating_point()]
            answers = []
            for key in range(_RANDOM_PATHS if island.draws else 1):
                answers.append(result_rows(partial(run, key), [few], shards, wrt))
                for generator in island.generators:
                    advance(generator)
            if (found := answers[0]) is not None and all(answer == found for answer in answers):
                island.checked, island.examples = (number, found), []
                break
    if island.checked is not None:
        guess = _guesses(op, rows, count)[island.checked[0]]
        if (results := _at_real_sizes(op.results[:-1], island.checked[1], count, guess)) is not None:
            return RowDims(tuple(guess), (*results, None))
    raise CaptureError(
        f"{island} is marked per_sample, but it mixes samples: on parts of a batch it gives other results or gradients "
        "than on the whole.\n  Remove the mark, and it runs on the whole batch. Or mark only the code inside it that "
        "treats each sample alone. Noise for each sample has to come from torch."
    )


@contextmanager
def _leaving_no_trace(code: Callable[..., Any], device: torch.device, subject: Any = None) -> Iterator[None]:
    rehearsal = Rehearsal(code, device, subject)
    try:
        with probing(), unmoved(global_generators(device)), rehearsal.watching():
            yield
    finally:
        rehearsal.undo()


class _SameDraws(TorchDispatchMode):
    """Makes all elements of a random tensor equal, since a part of a batch would draw others than the whole."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random and "dropout_p" in (named := name_arguments(func, args, kwargs or {})):
            args, kwargs = call_arguments(func, {**named, "dropout_p": 0.0})
            return func(*args, **kwargs)
        result = func(*args, **(kwargs or {}))
        if is_random and isinstance(result, torch.Tensor) and result.ndim and func is not aten.randperm.default:
            is_chance = "bernoulli" in func.__name__
            result.fill_(1 if is_chance else 0.5 if result.is_floating_point() else 0)
        return result
