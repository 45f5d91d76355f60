"""A copy of generated code that tells torch's profiler which job, module or collective it is in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch.profiler import record_function

from meshpass.plugin import COLLECTIVES, COMMUNICATION, Op
from meshpass.plugin.tools import Call, Code, Pending, Var, local_bytes

START, WAIT = "meshpass start ", "meshpass wait "
"""The ranges of communication are named by one of these and its number in `Labels.started`."""


@dataclass(frozen=True)
class Communication:
    """What a trace says of a collective or a transfer. `nbytes` counts the local tensors on its larger side."""

    name: str
    nbytes: int
    origin: str


class Labels:
    """Opens and closes the profiler's ranges as labelled code runs."""

    def __init__(self, rank: int) -> None:
        self.started: list[Communication] = []
        self._rank = rank
        self._open: list[tuple[str, record_function]] = []

    def added_to(self, code: Code) -> Code:
        """The same code, line for line, with calls of this object. The original stays as fast as it was."""
        lines, names = code.source.split("\n"), {**code.names, "labels_": self}
        before, previous = None, 0
        for number, call in code.calls.items():
            assert call.op is not None
            statement, path = lines[number - 1].lstrip(), _path(call.op)
            if _starts_communication(call):
                target, _, start = statement.partition(" = ")
                names[f"labels_{number}"] = self._describe(call.op)
                statement = f"{target} = labels_.start(labels_{number}, lambda: {start})"
            if path != before or any(line.startswith("def ") for line in lines[previous:number]):
                statement = f"labels_.enter({path!r}); {statement}"
            lines[number - 1], before, previous = f"    {statement}", path, number
        return replace(code, source="\n".join([*lines, "JOBS = labels_.jobs(JOBS)", ""]), names=names)

    def _describe(self, op: Op) -> Communication:
        nbytes = max(sum(local_bytes(value, self._rank) for value in side) for side in (op.operands, op.results))
        if op.kind in COLLECTIVES:
            return Communication(f"{op.kind} over {' x '.join(op['axes'])}", nbytes, str(op.origin))
        direction, mesh = ("to", op["to"]) if op.kind == "send" else ("from", op["source"])
        peer = mesh.ranks[op.layout.mesh.ranks.index(self._rank)]
        return Communication(f"{op.kind} {direction} rank {peer}", nbytes, str(op.origin))

    def enter(self, path: tuple[str, ...]) -> None:
        """Make these the open ranges, outermost first."""
        while tuple(name for name, _ in self._open) != path[: len(self._open)]:
            self._open.pop()[1].__exit__(None, None, None)
        for name in path[len(self._open) :]:
            self._open.append((name, record_function(name).__enter__()))

    def start(self, communication: Communication, begin: Callable[[], Pending]) -> Pending:
        """Start communication in a range, and give its wait another, wherever that turns out to be."""
        number = len(self.started)
        self.started.append(communication)
        with record_function(f"{START}{number}"):
            pending = begin()
        return Pending(None, record_function(f"{WAIT}{number}")(pending.wait))

    def jobs(self, table: Mapping[str, tuple[Any, ...]]) -> dict[str, tuple[Any, ...]]:
        """The table of jobs, with each function in a range of its own."""

        def labelled(job: str, function: Callable[..., None]) -> Callable[..., None]:
            def run(shared: Any, frame: Any, micro: int | None) -> None:
                with self._within(f"job {job}" if micro is None else f"job {job}, micro-batch {micro}"):
                    function(shared, frame, micro)

            return run

        return {job: tuple(one and labelled(job, one) for one in functions) for job, functions in table.items()}

    @contextmanager
    def _within(self, name: str) -> Iterator[None]:
        with record_function(name):
            try:
                yield
            finally:
                self.enter(())


def _starts_communication(call: Call) -> bool:
    is_pending = isinstance(call.outputs, Var) and call.outputs.meta is None
    return call.effect and is_pending and call.op is not None and call.op.kind in COMMUNICATION


def _path(op: Op) -> tuple[str, ...]:
    modules = (one.path or one.kind.rpartition(".")[2] for one in op.tags.get("module.calls", ()))
    return op.role.name.lower(), *modules
