"""The facts as tables of text, which the terminal and the page both show."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from meshpass.builtin.explain.facts import Facts, parameter_count
from meshpass.plugin.tools import KINDS, duration, rank_ranges, size


@dataclass(frozen=True)
class Sheet:
    """A table. A column whose title starts with `>` holds numbers."""

    title: str
    columns: Sequence[str]
    rows: list[list[str]]
    if_empty: str = "None."


def headline(facts: Facts) -> dict[str, str]:
    """The few figures to read first."""
    cluster, samples = facts["cluster"], facts["micro_batches"]
    ranks = sum(len(one["ranks"]) for one in facts["ranks"])
    nodes = -(-ranks // cluster["devices_per_node"])
    return {
        "mesh": " x ".join(f"{axis}{length}" for axis, length in facts["mesh"].items()),
        "cluster": f"{cluster['title']}, {_counted(ranks, 'rank')} on {_counted(nodes, 'node')}",
        "parameters": f"{parameter_count(facts):,}",
        "batch": f"{_counted(sum(samples), 'sample')} in {_counted(len(samples), 'micro-batch')}",
        "estimated step": duration(facts["step_seconds"]),
        "peak memory": f"{size(facts['peak_bytes'])} of {size(cluster['memory'])}",
    }


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def sheets(facts: Facts, fold: bool = True) -> list[Sheet]:
    """With `fold`, rows that differ only in a layer's number become one."""
    return [_parameters(facts, fold), _collectives(facts, fold), _whole_operands(facts, fold), *_ranks(facts)]


def _grouped(rows: Iterable[Facts], key: Callable[[Facts], Hashable], fold: bool) -> list[list[Facts]]:
    groups: dict[Hashable, list[Facts]] = defaultdict(list)
    for number, row in enumerate(rows):
        groups[key(row) if fold else number].append(row)
    return list(groups.values())


def _pattern(name: str) -> tuple[str | None, ...]:
    return tuple(None if part.isdecimal() else part for part in name.split("."))


def _folded(names: Iterable[str]) -> str:
    """`blocks.{0-3}.weight` for names of one pattern."""
    distinct = list(dict.fromkeys(names))
    columns = [dict.fromkeys(parts) for parts in zip(*(name.split(".") for name in distinct), strict=True)]
    return ".".join(
        next(iter(parts)) if len(parts) == 1 else f"{{{rank_ranges(map(int, parts)).replace(' ', '')}}}"
        for parts in columns
    )


def _shape(shape: list[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _line(row: Facts) -> str:
    return f"{os.path.basename(row['file'])}:{row['line']}" if row["file"] else ""


def _parameters(facts: Facts, fold: bool) -> Sheet:
    def update(row: Facts) -> str:
        if row["updated"] is None:
            return "frozen"
        changes = (row["updated"][key] for key in ("dtype", "layout") if row["updated"][key] != row[key])
        return " ".join(changes) or "the same"

    def cells(row: Facts) -> list[str]:
        shard = f"{_shape(row['local_shape'])} {row['dtype']}"
        return [_shape(row["shape"]), row["layout"], row["held_by"], shard, size(row["local_bytes"]), update(row)]

    groups = _grouped(facts["parameters"], lambda row: (_pattern(row["name"]), *cells(row)), fold)
    return Sheet(
        "Parameters",
        ["name", "shape", "layout", "ranks", "piece", ">bytes", "updated as"],
        [[_folded(row["name"] for row in group), *cells(group[0])] for group in groups],
    )


def _collectives(facts: Facts, fold: bool) -> Sheet:
    """A folded row gives the runs of the rank that has most of them, and the costliest rows come first."""

    def key(row: Facts) -> Hashable:
        return _pattern(row["module"]), *(repr(item) for name, item in row.items() if name not in ("module", "class"))

    def runs(group: list[Facts]) -> int:
        return int(max(Counter(row["class"] for row in group).values()) * group[0]["runs"])

    def cells(group: list[Facts]) -> list[str]:
        row, classes = group[0], {row["class"] for row in group}
        return [
            rank_ranges(rank for index in classes for rank in facts["ranks"][index]["ranks"]),
            f"{row['kind']} {' x '.join(row['axes'])}{' (network)' * row['crosses_nodes']}",
            row["role"],
            row["carries"] + (f" ({row['tensors']})" if row["tensors"] > 1 else ""),
            size(row["bytes"]),
            f"{runs(group):,}",
            duration(runs(group) * row["seconds"]),
            _line(row) or ("the update" if row["role"] == "optimize" else "the step's outputs"),
            _folded(row["module"] for row in group),
        ]

    rows = ({**row, "class": index} for index, one in enumerate(facts["ranks"]) for row in one["collectives"])
    groups = _grouped(rows, key, fold)
    if fold:
        groups.sort(key=lambda group: -runs(group) * group[0]["seconds"])
    columns = ["ranks", "collective", "in", "carries", ">bytes", ">runs", ">time", "caused by", "module"]
    return Sheet("Collectives", columns, [cells(group) for group in groups], "The ranks do not communicate.")


def _whole_operands(facts: Facts, fold: bool) -> Sheet:
    def cells(row: Facts) -> list[str]:
        return [_line(row), size(row["gathered_bytes"]), row["reason"]]

    groups = _grouped(facts["whole_operands"], lambda row: (row["op"], _pattern(row["module"]), *cells(row)), fold)
    return Sheet(
        "Ops on full operands",
        ["op", ">count", "module", "line", ">gathered", "because"],
        [[g[0]["op"], str(len(g)), _folded(row["module"] for row in g), *cells(g[0])] for g in groups],
    )


def _ranks(facts: Facts) -> list[Sheet]:
    memory, time = [], []
    for one in facts["ranks"]:
        ranks = rank_ranges(one["ranks"])
        sizes = (one["peak_bytes"], *(one["peak_by_kind"][kind] for kind in KINDS), one["lasting_bytes"])
        memory.append([ranks, *map(size, sizes)])
        waiting = max(one["seconds"] - one["compute_seconds"], 0)
        times = (one["seconds"], one["compute_seconds"], waiting, one["communication_seconds"])
        time.append([ranks, *map(duration, times)])
    return [
        Sheet("Peak memory", ["ranks", ">peak", *(f">{kind}" for kind in KINDS), ">between steps"], memory),
        Sheet("Estimated time", ["ranks", ">step", ">computing", ">waiting", ">communicating"], time),
    ]
