"""The flat list of kernel calls that a rank's ops expand to, before it is written out as Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import torch

from meshpass._torch import OpOverload, schema
from meshpass.ir import Op, Phase, RankProgram
from meshpass.layout.symbolic import formula_of, is_ragged_size, names_in, sizes_in
from meshpass.ops import Meta

RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
SIZED_BY = "sized by"
"""A keyword that is not passed on. It has the tensors from which a call that takes none reads its ragged sizes."""


class Intrinsic(StrEnum):
    """A call that is no torch kernel. `rt.` marks a method of the `Runtime`, and a dot one of the first argument."""

    ACCUMULATE = "rt.accumulate"
    ACCUMULATE_PRODUCT = "rt.accumulate_product"
    ACCUMULATE_ROWS = "rt.accumulate_rows"
    ADD_ROWS = "rt.add_rows"
    ASSEMBLE = "rt.assemble"
    BUCKET = "rt.bucket"
    CONSTANT = "rt.constant"
    COPY = "rt.copy"
    COTANGENT = "rt.cotangent"
    EAGER_BACKWARD = "rt.eager_backward"
    EAGER_FORWARD = "rt.eager_forward"
    FULL = "rt.full"
    GIVE = "rt.give"
    GROUP = "rt.group"
    INDEX = "rt.index"
    OUTPUT = "rt.output"
    PEER = "rt.peer"
    SHARD_NUMBER = "rt.shard_number"
    RECV = "rt.recv"
    RESEED = "rt.reseed"
    RESIZED = "rt.resized"
    ROOT = "rt.root"
    SEND = "rt.send"
    SQUARE_SUM = "rt.square_sum"
    STATE = "rt.state"
    STORE = "rt.store"
    TAKE = "rt.take"
    TOTAL = "rt.total"
    UPDATE = "rt.update"
    UPDATE_EARLY = "rt.update_early"
    UPDATED = "rt.updated"
    WAIT_AFTER_JOB = "rt.wait_after_job"
    WITH_STRIDES = "rt.with_strides"
    ALL_GATHER = ".all_gather"
    ALL_REDUCE = ".all_reduce"
    ALL_TO_ALL = ".all_to_all"
    AS_STRIDED = ".as_strided"
    BROADCAST = ".broadcast"
    COALESCED = ".coalesced"
    REDUCE_SCATTER = ".reduce_scatter"
    SLICE = ".slice"
    TO_PARTIAL = ".to_partial"
    VIEW = ".view"
    WAIT = ".wait"
    SHIFT = ".shift"
    EXCHANGE = ".exchange"
    CONTIGUOUS = ".contiguous"
    COPY_INTO = ".copy_"
    FLOAT = ".float"
    CAST = ".to"
    RUN_GRAPH = ".run"
    LIST = ""


ACCUMULATIONS = (Intrinsic.ACCUMULATE, Intrinsic.ACCUMULATE_PRODUCT, Intrinsic.ACCUMULATE_ROWS)


@dataclass(eq=False, slots=True)
class Memory:
    """What a tensor shares with its views.

    Attributes:
        borrowed: something outside the step, or a transfer in flight, may read it: never overwrite it.
        mutated: a call writes to it after it is made.
    """

    borrowed: bool = False
    mutated: bool = False


@dataclass(eq=False, slots=True)
class Var:
    """A Python variable: a tensor, or without `meta` any other object."""

    meta: Meta | None = None
    memory: Memory = field(default_factory=Memory)
    hint: str = ""
    call: Call | None = None

    @property
    def tensor(self) -> Meta:
        """`meta`, of a variable known to be a tensor."""
        assert self.meta is not None
        return self.meta

    @property
    def is_set_up(self) -> bool:
        """Whether it is made once, not in each step."""
        return self.call is not None and self.call.op is None


@dataclass(frozen=True)
class Text:
    """An argument that is written as it stands."""

    source: str


@dataclass(eq=False, slots=True)
class Call:
    """One line of generated code. Without an `op` it belongs to the set-up.

    Attributes:
        effect: it runs even if nothing reads its outputs.
    """

    function: OpOverload | Intrinsic
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: Var | list[Var | None]
    op: Op | None
    effect: bool = False

    def __post_init__(self) -> None:
        for var in self.made:
            var.call = self

    @property
    def kernel(self) -> OpOverload | None:
        """The torch operator that it calls, if it calls one."""
        return None if isinstance(self.function, Intrinsic) else self.function

    @property
    def name(self) -> str:
        """`mm` for `aten.mm.default`, and `all_gather` for that intrinsic."""
        return self.kernel.overloadpacket.__name__ if self.kernel else str(self.function).rpartition(".")[2]

    @property
    def made(self) -> list[Var]:
        """The variables it assigns."""
        return [self.outputs] if isinstance(self.outputs, Var) else [var for var in self.outputs if var]

    @property
    def read(self) -> list[Var]:
        """The variables it reads."""
        return list(_vars_in([*self.args, *self.kwargs.values()]))

    @property
    def takes_sizes(self) -> bool:
        """Whether an argument is symbolic, so that the call cannot be made once for all batches."""
        return bool(sizes_in([self.args, self.kwargs]))

    @property
    def measures(self) -> dict[str, tuple[Var, int, int] | None]:
        """For each ragged size in its arguments: a tensor that it reads, a dim, and how often the size fits there."""
        found: dict[str, tuple[Var, int, int] | None] = dict.fromkeys(
            names_in(filter(is_ragged_size, sizes_in([self.args, self.kwargs])))
        )
        for var in self.read if found else ():
            for dim, size in enumerate(var.meta.shape if var.meta else ()):
                times, symbol = formula_of(size).as_coeff_Mul()
                if str(symbol) in found:
                    found[str(symbol)] = var, dim, int(times)
        return found

    def substitute(self, replacement: Callable[[Var], Var]) -> None:
        """Read other variables."""
        self.args = map_leaves(self.args, Var, replacement)
        self.kwargs = {name: map_leaves(arg, Var, replacement) for name, arg in self.kwargs.items()}


def takes_product(call: Call) -> bool:
    """Whether its operator has the keyword `product`, which it hands to `matrix_product`."""
    arguments = schema(call.kernel).arguments if call.kernel and call.kernel.namespace != "aten" else ()
    return any(one.name == "product" and one.kwarg_only for one in arguments)


def _vars_in(items: list[Any]) -> Iterator[Var]:
    for item in items:
        if isinstance(item, Var):
            yield item
        elif isinstance(item, list):
            yield from _vars_in(item)


def map_leaves(item: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """`item` with `convert` applied to whatever is of `kind`, inside lists too."""
    if isinstance(item, kind):
        return convert(item)
    return [map_leaves(entry, kind, convert) for entry in item] if isinstance(item, list) else item


class JobOrder:
    """What the schedule guarantees about which job runs first.

    Attributes:
        single: the whole step has one micro-batch, so phases make no difference.
    """

    def __init__(self, program: RankProgram, single: bool) -> None:
        self.single = single
        self._when: dict[str, dict[int | None, int]] = {}
        for position, job in enumerate(program.jobs):
            self._when.setdefault(job.name, {})[job.micro] = position
        self._answers: dict[tuple[str, str, bool], bool] = {}

    def repeats(self, op: Op) -> bool:
        """Whether `op` may run more than once a step."""
        return op.phase is Phase.MICRO and not self.single

    def finishes_before(self, first: str, second: str, per_micro: bool) -> bool:
        """Whether job `first` is over when `second` runs for the same micro-batch, or else for the last time."""
        key = (first, second, per_micro)
        if key not in self._answers:
            ours, theirs = self._when[first], self._when[second]
            if per_micro and ours.keys() == theirs.keys():
                self._answers[key] = all(ours[micro] < theirs[micro] for micro in ours)
            else:
                self._answers[key] = max(ours.values()) < max(theirs.values())
        return self._answers[key]
