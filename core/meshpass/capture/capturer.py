"""Forward programs for batches of any shape, from as few runs of the model's Python as will do."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from meshpass.capture.annotations import LAYOUT_ATTRIBUTE
from meshpass.capture.batch import Batch, is_text_column
from meshpass.capture.canonical import canonicalize
from meshpass.capture.captured_module import CapturedModule, OutputForm, Task
from meshpass.capture.export import Export, export
from meshpass.capture.guards import Assumptions, DrawsError, Guards, Opened, StandInError
from meshpass.capture.guards.numbers import is_number
from meshpass.capture.importer import import_graph
from meshpass.capture.paths import STEP, Branch, Paths, UncapturableError
from meshpass.capture.recording import Recording
from meshpass.capture.sizes import Sizes
from meshpass.errors import CaptureError, MeshpassError
from meshpass.ir import Input, OpTable, Program, State, Value
from meshpass.layout import ProcessMesh, Shape, Spec, SymbolicSize
from meshpass.layout.symbolic import Symbols
from meshpass.ops import BUILTIN_RECORDS

_KEPT_EXPORTS = 8
_OPEN_AT_ONCE = range(10**7, 10**9)
"""For a model of this many elements, padded token ids are captured with open sizes at once. That takes three times as
long, so others wait until a size does change: a smaller model is cheap to capture again, and a larger one is
mostly planned, or trained, on one shape."""


@dataclass
class Captured:
    """A forward program, and what else the model said.

    Attributes:
        layouts: the mesh and spec that `shard_tensor` gave a parameter or buffer, by name.
        requests: for each strategy section that the model itself asks for, where it does so.
    """

    program: Program
    output: OutputForm | None
    requests: dict[str, str]
    warnings: list[str]
    source: Capture
    symbols: Symbols
    layouts: dict[str, tuple[ProcessMesh | None, Spec]] = field(default_factory=dict)
    reads_mesh: bool = False


@dataclass(eq=False)
class Capture:
    """An export, with what it was made for. `guards` hold it against one copy of the model."""

    key: Hashable
    shapes: list[Shape]
    export: Export
    guards: Guards
    wanted_open: frozenset[tuple[int, int]]


@dataclass
class _Order:
    """The arguments of `capture`, and the branches that its last export came to."""

    batch: Batch
    task: Task
    trainable: Collection[str]
    records: OpTable
    shapes: Sequence[Shape]
    per_sample: tuple[str, ...]
    branches: list[Branch] = field(default_factory=list)


class Capturer:
    """Captures one model, and leaves it untouched.

    A value is a constant of the program until it is seen to change. From then on it is an input, if it can be.
    """

    def __init__(self, subject: CapturedModule, mesh: ProcessMesh, device: torch.device) -> None:
        self.subject, self._mesh, self._device = subject, mesh, device
        self._exported: list[Task] = []
        self._kept: deque[Capture] = deque(maxlen=_KEPT_EXPORTS)
        self.paths = Paths()
        self.pinned: Capture | None = None
        self._constants: dict[str, Any] = {}
        self._inputs: dict[str, bool | None] = {}
        """The paths of values that have changed: True once a capture has taken one as an input, False if it cannot."""
        self._entries: dict[str, bool] = {}
        """For entries of the batch that change, whether they may be unread."""
        self.changed: list[str] = []
        """The paths whose change caused the last export."""

    @property
    def exports(self) -> int:
        """How many times the model's Python has run."""
        return len(self._exported)

    def on(self, mesh: ProcessMesh) -> Capturer:
        """A capturer for another mesh. The two share the runs in which the model did not read its mesh."""
        other = copy.copy(self)
        other._mesh = mesh
        return other

    def see(self, batch: Batch) -> None:
        """Have the guards look at this batch's constants."""
        if self._constants or batch.constants:
            self._constants.clear()
            self._constants.update(batch.constants)

    def expect_unread(self, keys: Iterable[str]) -> None:
        """Have the next captures find out whether the model reads these constants of the batch."""
        for key in keys:
            self._entries.setdefault(f"batch[{key!r}]", True)

    @contextmanager
    def pinning(self, kept: Capture, values: dict[str, Any]) -> Iterator[None]:
        """Inside, this is the only capture, with these of its guards' values, whatever the Python state is now."""
        others = list(self._kept)
        self._kept.clear()
        self._kept.append(kept)
        self.paths.answers.update({branch.key: branch.answer for branch in kept.export.recording.branches})
        self.pinned, kept.guards.pinned = kept, values
        try:
            yield
        finally:
            self.pinned = kept.guards.pinned = None
            self._kept.clear()
            self._kept.extend(others)

    def forget(self) -> None:
        """Drop every capture, because the model's tensors are others now."""
        self._kept.clear()

    def share(self, theirs: Capture) -> Capture | None:
        """A capture made on this model or, if it fits, on another copy of it, as simulated ranks have."""
        if theirs.guards.subject is self.subject:
            return theirs
        if self.pinned is not None or theirs.guards.pinned is not None:
            return None
        made = theirs.export
        ours = replace(theirs, guards=self.guards_for(made.assumptions))
        if (
            not made.assumptions.writes.is_portable
            or made.recording.holds_model
            or not ours.guards.agree_with(theirs.guards)
        ):
            return None
        self.adopt(ours)
        return ours

    def guards_for(self, assumptions: Assumptions) -> Guards:
        """Guards that hold for the model, and the last batch seen, as they are now."""
        return Guards(assumptions, self.subject, self._constants)

    def adopt(self, capture: Capture) -> None:
        """Go on as if it had been made here."""
        self.paths.answers.update({branch.key: branch.answer for branch in capture.export.recording.branches})
        if not any(kept.export is capture.export for kept in self._kept):
            self._keep(capture)

    def capture(
        self,
        batch: Batch,
        task: Task,
        trainable: Collection[str],
        records: OpTable = BUILTIN_RECORDS,
        shapes: Sequence[Shape] | None = None,
        per_sample: Sequence[str] = (),
    ) -> Captured:
        """The forward program of a task on a batch like this one, whose `shapes` may have symbolic sizes.

        `per_sample` has globs over the modules that the user has given their word for.
        """
        self.subject.refuse_unsupported()
        _keep_effects(records)
        self.see(batch)
        order = _Order(batch, task, trainable, records, shapes or batch.shapes, tuple(per_sample))
        paths, before = self.paths, dict(self.paths.islands)
        tried: dict[Any, CaptureError] = {}
        doubted: CaptureError | None = None
        while True:
            order.branches = []
            try:
                return self._capture(order)
            except DrawsError:
                if paths.locates_draws:
                    paths.make_island(UncapturableError(STEP, "draws from Python's or numpy's random numbers"))
                paths.locates_draws = True
                continue
            except CaptureError as caught:
                error, last = caught, order.branches[-1] if order.branches else None
            if vars(error).get("needs_values") and not paths.follows_numbers:
                paths.follows_numbers = True
                continue
            is_proven = last is not None and last.key in paths.proven
            if last is not None and not is_proven and not isinstance(error, UncapturableError):
                paths.answers[last.key] = not last.answer  # The guess may have failed an assertion.
                if (first := tried.setdefault(last.key, error)) is error:
                    continue
                error = first
            wider = error if isinstance(error, UncapturableError) else vars(error).get("doubt")
            # An error that comes back on real tensors is the model's own.
            is_repeated = doubted is not None and str(error.__cause__).partition("\n")[0] in vars(doubted)["texts"]
            is_own = is_repeated or (is_proven and wider is not error)
            if wider is not None and wider.scope is not None and not is_own:
                doubted = doubted or (None if wider is error else error)
                paths.make_island(wider)
                continue
            paths.start_over(before)
            raise doubted if doubted and is_own else error

    def _capture(self, order: _Order) -> Captured:
        batch = order.batch
        key = (repr(batch.signature(sizes=False)), order.task, frozenset(order.trainable), order.per_sample)
        symbolic = {
            (i, dim): size
            for i, shape in enumerate(order.shapes)
            for dim, size in enumerate(shape)
            if isinstance(size, SymbolicSize)
        }
        alike = [kept for kept in self._kept if kept.key == key]
        holding = [kept for kept in alike if kept.guards.hold()]
        for kept in (kept for kept in reversed(holding) if kept.export.has_graph):
            recording = kept.export.recording
            fits = (recording.mesh == self._mesh or not recording.mesh_was_read) and self.paths.lead_to(recording)
            if fits and kept.wanted_open >= symbolic.keys() and (sizes := _sizes_in(kept.export, order.shapes)):  # noqa: SIM102
                if not symbolic or _ties_no_more(kept.export, symbolic):
                    return self._specialise(kept, sizes, order)
        if self.pinned is not None:
            raise MeshpassError(
                "Forward has to be captured again for an earlier call, but the model has changed since.\n"
                "  Change it after backward."
            )
        self._note_changes(batch, alike[-1] if alike and not holding else None)
        open_dims = {**self._likely_to_vary(batch, [kept.shapes for kept in alike], symbolic), **symbolic}
        wanted = frozenset(path for path, works in self._inputs.items() if works is not False)
        proven = frozenset(path for path in wanted if self._inputs[path])
        attempts = list(
            dict.fromkeys([(bool(open_dims), wanted), (False, wanted), (False, proven), (False, frozenset())])
        )
        for is_open, inputs in attempts:
            try:
                made = self._export(order, open_dims if is_open else {}, inputs)
                if sizes := _sizes_in(made, order.shapes):
                    kept = Capture(
                        key, list(batch.shapes), made, self.guards_for(made.assumptions), frozenset(open_dims)
                    )
                    captured = self._specialise(kept, sizes, order)
                    self._inputs.update({path: path in inputs for path in wanted})
                    self._keep(kept)
                    return captured
            except MeshpassError as error:
                # Not all code runs on symbolic sizes or stand-ins. A fault of the model's shows again without them.
                is_sure = isinstance(error, UncapturableError | DrawsError) and error.__cause__ is None
                if is_sure or not (is_open or inputs):
                    raise
        raise CaptureError("The captured graph does not fit the batch that it was captured on.")

    def _keep(self, kept: Capture) -> None:
        self._kept.append(kept)
        assumed = kept.export.assumptions
        for path in assumed.opened | assumed.writes.tensor_paths:
            self._inputs.setdefault(path, None)

    def _note_changes(self, batch: Batch, last: Capture | None) -> None:
        changes = last.guards.changes() if last else {}
        self.changed[:] = changes
        for path, pair in changes.items():
            if all(map(is_number, pair)) or all(isinstance(value, torch.Tensor) for value in pair):
                self._inputs.setdefault(path, None)
        for key, entry in batch.constants.items():
            path = f"batch[{key!r}]"
            if is_text_column(entry) or any(path in changed for changed in changes):
                self._entries.setdefault(path, True)

    def _export(self, order: _Order, dims: Mapping[tuple[int, int], Hashable], inputs: frozenset[str]) -> Export:
        batch = order.batch
        while True:
            self._exported.append(order.task)
            opened = Opened(
                inputs,
                frozenset(path for path, may_be_unread in self._entries.items() if may_be_unread),
                self.paths.follows_numbers or bool(dims),
            )
            recording = Recording(self._mesh, self._device, self.paths, order.per_sample, self.paths.version)
            order.branches = recording.branches
            try:
                return export(self.subject, batch, order.task, order.trainable, recording, dims, opened)
            except StandInError as error:
                self._entries[error.path] = False
            except CaptureError:
                # C code refuses a stand-in without using it.
                present = opened.unread & {f"batch[{key!r}]" for key in batch.constants}
                if dims or inputs or not present:
                    raise
                self._entries.update(dict.fromkeys(present, False))

    def _likely_to_vary(
        self, batch: Batch, seen: list[list[Shape]], symbolic: Mapping[tuple[int, int], Any]
    ) -> dict[tuple[int, int], Hashable]:
        """The dims that have varied, or are likely to. Torch treats sizes 0 and 1 as special, so those stay fixed."""
        at_once = sum(entry.tensor.numel() for entry in self.subject.tensors.values()) in _OPEN_AT_ONCE
        tokens = [i for i, tensor in enumerate(batch.tensors) if tensor.ndim == 2 and not tensor.is_floating_point()]
        varied = {
            (i, dim)
            for shapes in seen
            for i, tensor in enumerate(batch.tensors)
            for dim in range(tensor.ndim)
            if shapes[i][dim] != tensor.shape[dim]
        }
        if varied or (at_once and any(_is_padding_mask(batch.given[i]) for i in tokens)):
            varied |= {(i, 1) for i in tokens} | {(i, 0) for i, rows in enumerate(batch.per_sample) if rows}
        sizes = {(i, dim): batch.shapes[i][dim] for i, dim in sorted(varied)}
        named = {(dim, size.hint): size for (_, dim), size in symbolic.items()}
        return {place: named.get((place[1], n), (place[1], n)) for place, n in sizes.items() if n > 1}

    def _specialise(self, kept: Capture, sizes: Sizes, order: _Order) -> Captured:
        program, made, trainable = Program(self._mesh), kept.export, order.trainable
        program.use_records(order.records)
        sizes.hand_over_conditions()
        captured = Captured(
            program, made.output, made.recording.requests, made.assumptions.warnings, kept, sizes.symbols
        )
        captured.reads_mesh = made.recording.mesh_was_read
        for name, entry in self.subject.tensors.items():
            value = Value(name, tuple(entry.tensor.shape), entry.tensor.dtype)
            program.states[name] = State(
                name, value, "parameter" if entry.is_parameter else "buffer", source=name, trainable=name in trainable
            )
            if layout := getattr(entry.tensor, LAYOUT_ATTRIBUTE, None):
                captured.layouts[name] = layout
        for position, (name, tensor) in enumerate(zip(order.batch.names, order.batch.tensors, strict=True)):
            shape = tuple(map(sizes.of, _input_shapes(made, len(order.shapes))[position]))
            program.inputs.append(Input(Value(name, shape, tensor.dtype), position))
        canonicalize(program, made.recording, import_graph(made, sizes, program))
        if not any("recompute.region" in op.tags for op in program.ops):
            # Nothing that the model marked is used, and a section turned on with no marks would choose its own.
            captured.requests = {name: why for name, why in captured.requests.items() if name != "recompute"}
        return captured


def _is_padding_mask(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and tensor.numel() > 0 and (int(tensor.min()), int(tensor.max())) == (0, 1)


def _keep_effects(records: OpTable) -> None:
    """Export would drop an op whose result is unused, before the importer could ask its record."""
    for kind in (kind for kind, record in records.records.items() if record.has_effect and "." in kind):
        namespace, _, name = kind.partition(".")
        packet = getattr(getattr(torch.ops, namespace), name, None)
        for overload in packet.overloads() if packet else ():
            torch.fx.has_side_effect(getattr(packet, overload))


def _input_shapes(made: Export, count: int) -> list[Any]:
    return [node.meta["val"].shape for node in made.graph.graph.find_nodes(op="placeholder")[-count:]]


def _sizes_in(made: Export, shapes: Sequence[Shape]) -> Sizes | None:
    sizes = Sizes(_input_shapes(made, len(shapes)), shapes)
    return sizes if sizes.fit() else None


def _ties_no_more(made: Export, symbolic: Mapping[tuple[int, int], Any]) -> bool:
    """Whether the export took for equal only the dims that still are."""
    tied: dict[Hashable, Any] = {}
    return all(tied.setdefault(made.ties.get(place, place), size) is size for place, size in symbolic.items())


def capture(
    subject: CapturedModule, batch: Batch, trainable: Collection[str], mesh: ProcessMesh, device: torch.device
) -> Captured:
    """The forward program of the loss on one batch."""
    return Capturer(subject, mesh, device).capture(batch, "train", trainable)
