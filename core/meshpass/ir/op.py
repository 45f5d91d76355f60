"""Values and ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from types import MappingProxyType
from typing import Any

import torch

from meshpass._torch import OpOverload
from meshpass.errors import CompileError
from meshpass.ir.record import BUILTIN_RECORDS, OpRecord
from meshpass.layout import DistAttr, ProcessMesh, Shape, local_shape, typical
from meshpass.layout.symbolic import is_ragged_size, names_in, sizes_in


class Role(IntEnum):
    """The part of training that an op belongs to."""

    FORWARD = 0
    BACKWARD = 1
    OPTIMIZE = 2


class Phase(IntEnum):
    """When an op runs: once before the micro-batches, in each of them, or once after."""

    BEFORE = 0
    MICRO = 1
    AFTER = 2


@dataclass(frozen=True, slots=True)
class Origin:
    """Where in the user's model an op comes from."""

    module: str = ""
    file: str = ""
    line: int = 0
    call: str = ""

    def __str__(self) -> str:
        module = f"in {self.module}" if self.module else ""
        return " ".join(filter(None, [module, f"at {self.file}:{self.line}" if self.file else ""]))


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor with a global shape. Without a dtype it is opaque: residuals, or the token of a send."""

    name: str
    shape: Shape
    dtype: torch.dtype | None
    dist: DistAttr | None = None
    producer: Op | None = None
    users: dict[Op, None] = field(default_factory=dict)

    @property
    def layout(self) -> DistAttr:
        """`dist`, for code that runs after completion has set it."""
        if self.dist is None:
            raise CompileError(f"{self} has no dist attribute yet.")
        return self.dist

    @property
    def tensor_dtype(self) -> torch.dtype:
        """`dtype`, for code that knows the value to be a tensor."""
        if self.dtype is None:
            raise CompileError(f"{self} is opaque, not a tensor.")
        return self.dtype

    @property
    def numel(self) -> int:
        """The global element count."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The global size in bytes. It is for costs, and so typical and never symbolic."""
        return math.prod(typical(self.shape)) * self.dtype.itemsize if self.dtype else 0

    @property
    def is_differentiable(self) -> bool:
        """Whether its dtype can carry a gradient."""
        return self.dtype is not None and (self.dtype.is_floating_point or self.dtype.is_complex)

    def local_shape(self, rank: int) -> Shape:
        """The shape of the shard that `rank` holds."""
        return local_shape(self.shape, self.layout, rank)

    def replace_uses(self, new: Value, where: Callable[[Op], bool] | None = None) -> None:
        """Make its users, or those that `where` accepts, use `new`. The op that makes `new` is left alone."""
        for user in list(self.users):
            if user is not new.producer and (where is None or where(user)):
                user.set_operands([new if value is self else value for value in user.operands])

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclass(frozen=True, slots=True)
class OpDist:
    """An op's dist attribute: its mesh, the layout it needs of each operand and gives each result."""

    mesh: ProcessMesh
    operands: tuple[DistAttr, ...]
    results: tuple[DistAttr, ...]

    @property
    def split_axes(self) -> tuple[str, ...]:
        """The axes along which the ranks do different work."""
        layouts = (*self.operands, *self.results)
        busy = {axis for layout in layouts for axis in (*layout.order, *layout.partial_axes)}
        return tuple(axis for axis in self.mesh.dim_names if axis in busy)


def map_values(argument: Any, convert: Callable[[Value], Any]) -> Any:
    """An argument with `convert` applied to each value in it; values stand alone or in a list."""
    if isinstance(argument, Value):
        return convert(argument)
    if isinstance(argument, list):
        return [convert(item) if isinstance(item, Value) else item for item in argument]
    return argument


class Op:
    """One operation. `op["dim"]` reads an argument, under its name in the torch schema.

    Attributes:
        kind: `aten.linear` for a torch op; a bare word, such as `reshard`, for the core's own.
        target: the torch overload, if there is one.
        table: the records of its program.
        operands: the values among the arguments, in order.
        residuals: what a differentiated op keeps for its backward ops.
        differentiated: the positions of the operands that get a gradient.
        mesh: where the op has been asked to run; completion decides if this is None.
        job: in a rank's program, the job that runs the op.
        tags: namespaced notes, such as `recompute.region`, which derived ops inherit.
    """

    def __init__(self, kind: str, args: Mapping[str, Any], target: OpOverload | None = None) -> None:
        self.kind = kind
        self.target = target
        self.table = BUILTIN_RECORDS
        self.results: tuple[Value, ...] = ()
        self.residuals: Value | None = None
        self.differentiated: tuple[int, ...] = ()
        self.role = Role.FORWARD
        self.phase = Phase.MICRO
        self.stage: int | None = None
        self.job = ""
        self.origin = Origin()
        self.tags: dict[str, Any] = {}
        self.mesh: ProcessMesh | None = None
        self.dist: OpDist | None = None
        self.previous: Op | None = None
        self.next: Op | None = None
        self.operands: tuple[Value, ...] = ()
        self._args: dict[str, Any] = {}
        self.set_args(**args)

    @property
    def args(self) -> Mapping[str, Any]:
        """The arguments by name. Change them with `set_args` or `set_operands`."""
        return MappingProxyType(self._args)

    def __getitem__(self, name: str) -> Any:
        return self._args[name]

    @property
    def result(self) -> Value:
        """The only result."""
        (result,) = self.results
        return result

    @property
    def layout(self) -> OpDist:
        """`dist`, for code that runs after completion has set it."""
        if self.dist is None:
            raise CompileError(f"{self} has no dist attribute yet.")
        return self.dist

    @property
    def defined(self) -> tuple[Value, ...]:
        """The results, and the residuals if there are any."""
        return (*self.results, self.residuals) if self.residuals else self.results

    @property
    def is_random(self) -> bool:
        """Whether the op may draw random numbers. The tag `random.key` then says which."""
        return self.record.is_random and self._args.get("dropout_p", self._args.get("dropout")) != 0

    @property
    def starts_ragged_size(self) -> bool:
        """Whether a result has a ragged size that no operand has, so that only running the op can tell it."""
        made: list[Any] = [size for value in self.results for size in value.shape if is_ragged_size(size)]
        return bool(made) and not names_in(made) <= names_in(sizes_in([value.shape for value in self.operands]))

    @property
    def record(self) -> OpRecord:
        """What is known of ops of this kind."""
        return self.table.of(self.kind, self.target)

    @property
    def flops(self) -> float:
        """Its matrix arithmetic, over all ranks."""
        if (count := self.record.flops) is None:
            return 0.0
        return count(*typical(([v.shape for v in self.operands], [v.shape for v in self.results], self._args)))

    @property
    def site(self) -> str:
        """Its origin as text. An op from outside the user's code is placed by its first computed operand."""
        op: Op | None = self
        while op is not None and not str(op.origin):
            op = next((value.producer for value in op.operands if value.producer), None)
        return "" if op is None else f"{'' if op is self else 'after the op '}{op.origin}"

    @property
    def is_placed(self) -> bool:
        """Whether the op stands in a program."""
        return self.next is not None

    def set_args(self, /, **changes: Any) -> None:
        """Change arguments, keeping `operands` and each value's `users` true."""
        self.count_as_user(False)
        self._args.update(changes)
        found: list[Value] = []
        for argument in self._args.values():
            map_values(argument, found.append)
        self.operands = tuple(found)
        self.count_as_user(self.is_placed)

    def set_operands(self, operands: list[Value] | tuple[Value, ...]) -> None:
        """Put new values in the places of the old ones."""
        self.set_args(**self.args_with(operands))

    def args_with(self, operands: Any) -> dict[str, Any]:
        """The arguments, with the items of `operands` in the places of the op's own."""
        remaining = iter(operands)
        return {name: map_values(arg, lambda _: next(remaining)) for name, arg in self._args.items()}

    def count_as_user(self, counted: bool) -> None:
        """Enter the op in its operands' `users`, or remove it. The program does this."""
        for value in self.operands:
            if counted:
                value.users[self] = None
            else:
                value.users.pop(self, None)

    def __repr__(self) -> str:
        """The op as an error message names it."""
        if "call" in self._args:
            return f"{self['call']} {self.origin}".strip()
        call = self.origin.call
        source = f" (from {call})" if call and call != self.kind.rpartition(".")[2] else ""
        return f"{self.kind}{source} {self.origin}".strip()
