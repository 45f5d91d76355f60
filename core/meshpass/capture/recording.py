"""What a capture notes beside the graph, and the marker ops that refer to those notes."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch

from meshpass.capture.paths import CHECK, Branch, Paths, Trouble, UncapturableError, troubles
from meshpass.errors import CaptureError
from meshpass.ir import Origin
from meshpass.layout import Placement, ProcessMesh
from meshpass.ops import Meta
from meshpass.ops.probe import RowDims

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_NOT_USER_CODE = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.join(_PACKAGE, "capture") + os.sep,
    os.path.join(_PACKAGE, "_torch.py"),
    os.path.join(sysconfig.get_path("stdlib"), "contextlib.py"),
    "<eval_with_key",
)


def is_user_code(file: str) -> bool:
    """Whether a source file is the model's, rather than torch's or capture's."""
    return not file.startswith(_NOT_USER_CODE)


@dataclass(frozen=True)
class Site:
    """What an op inherits from the place that called it."""

    origin: Origin
    tags: dict[str, Any]
    mesh: ProcessMesh | None
    scope: str | None = None


class ModuleCall(NamedTuple):
    """One call of a module. The tag `module.calls` has those that an op was made in, outermost first."""

    path: str
    number: int
    kind: str


@dataclass(frozen=True)
class Annotation:
    """A layout asked for inside `forward`."""

    mesh: ProcessMesh
    placements: dict[str, Placement]
    spread: bool


class OtherFormError(Exception):
    """Eager code has returned another form than at capture, or has used or written the model's tensors of `names`."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names


@dataclass(frozen=True, eq=False)
class FunctionCall:
    """Code that runs eagerly, from its tensor arguments to its tensor results: an `autograd.Function`, say.

    Attributes:
        results: their types, in the export's own symbols. Without strides they are contiguous.
        body: the span or the island that `run` belongs to.
        rows: where the samples lie, if the code is known to treat them alone.
        key: equal for calls of the same code with the same constants.
        check: the name of an output. The last result is a report for it, whose first element says that `run` failed.
    """

    name: str
    run: Callable[..., list[torch.Tensor]]
    results: tuple[Meta, ...]
    device: torch.device
    body: Any = None
    check: str = ""
    key: Hashable = None
    rows: RowDims | None = None

    def __repr__(self) -> str:
        return self.name

    def run_checked(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int], expected: Any) -> list[torch.Tensor]:
        """`run`. With a `check`, a failure gives zeros, since a rank that raised would leave the others waiting."""
        if not self.check or (noted := troubles.get()) is None:
            return self.run(tensors, *sizes)
        try:
            results = self.run(tensors, *sizes)
            if tuple((tuple(result.shape), result.dtype) for result in results) == expected:
                return results
            noted.append(Trouble(self.check, "form", f"{self} gave results of other shapes than at capture"))
        except OtherFormError as error:
            noted.append(
                Trouble(self.check, "tensors" if error.names else "form", f"{self} changed", None, error.names)
            )
        except Exception as error:
            noted.append(Trouble(self.check, "error", f"{type(error).__name__}: {error}", error))
        results = [torch.zeros(shape, dtype=dtype, device=tensors[0].device) for shape, dtype in expected]
        results[-1][0] = 1
        return results


@dataclass(frozen=True)
class CoreOp:
    """One op of a kind of the core's own, with the shape of its result and the names of its operands."""

    kind: str
    shape: tuple[int, ...]
    operands: tuple[str, ...]
    args: dict[str, Any]


@dataclass
class Recording:
    """The state of the capture that is under way."""

    mesh: ProcessMesh
    device: torch.device
    paths: Paths = field(default_factory=Paths)
    per_sample: Sequence[str] = ()
    paths_version: int = 0
    scopes: list[str] = field(default_factory=list)
    checks: dict[str, Any] = field(default_factory=dict)
    branches: list[Branch] = field(default_factory=list)
    failure: UncapturableError | None = None
    call_eagerly: Callable[..., Any] | None = None
    sites: list[Site] = field(default_factory=list)
    marks: list[Annotation | FunctionCall | CoreOp] = field(default_factory=list)
    fetched: dict[str, torch.Tensor] = field(default_factory=dict)
    requests: dict[str, str] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)
    tags: dict[str, Any] = field(default_factory=dict)
    op_mesh: ProcessMesh | None = None
    entry_frame: FrameType | None = None
    mesh_was_read: bool = False
    holds_model: bool = False
    _regions: int = 0
    _calls: int = 0

    def origin(self, call: str = "") -> Origin:
        """The module and the line of user code that are running."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.entry_frame and not is_user_code(frame.f_code.co_filename):
            frame = frame.f_back
        module = self.modules[-1] if self.modules else ""
        if frame is None or frame is self.entry_frame:
            return Origin(module, call=call)
        return Origin(module, frame.f_code.co_filename, frame.f_lineno, call)

    def refusal(self, what: str, remedy: str) -> CaptureError:
        """The error for something that the running line does."""
        return CaptureError(f"The model {what} {self.origin()}.\n  {remedy}")

    def uncapturable(self, what: str) -> UncapturableError:
        """The error that makes an island of the running code."""
        origin = self.origin()
        where = f" at {origin.file}:{origin.line}" if origin.file else ""
        return self.remember(UncapturableError(self.scopes[-1] if self.scopes else None, f"{what}{where}"))

    def remember(self, error: UncapturableError) -> UncapturableError:
        """The model may catch it, and go on along a path that it would not take on real tensors."""
        self.failure = self.failure or error
        return error

    def add_check(self, subject: Any) -> str:
        """The name of the output that checks a branch or an island."""
        self.checks[name := f"{CHECK} {len(self.checks)})"] = subject
        return name

    def position_of(self, check: str) -> int:
        """A check means nothing if one before it has failed."""
        return list(self.checks).index(check) if check in self.checks else len(self.checks)

    def mark(self, note: Annotation | FunctionCall | CoreOp, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Put one op in the graph that stands for `note`."""
        self.marks.append(note)
        return list(torch.ops.meshpass.mark(list(tensors), len(self.marks) - 1))

    @contextmanager
    def tagging(self, key: str, value: Any) -> Iterator[None]:
        """Give the ops made inside a tag, or with None take it away."""
        outer = self.tags
        self.tags = {name: tag for name, tag in {**outer, key: value}.items() if tag is not None}
        try:
            yield
        finally:
            self.tags = outer

    @contextmanager
    def module_call(self, path: str, kind: type) -> Iterator[None]:
        """Note that the ops made inside belong to a new call of the module at `path`, whose class is `kind`."""
        self._calls += 1
        call = ModuleCall(path, self._calls, f"{kind.__module__}.{kind.__qualname__}")
        self.modules.append(path)
        try:
            with self.tagging("module.calls", (*self.tags.get("module.calls", ()), call)):
                yield
        finally:
            self.modules.pop()

    @contextmanager
    def recompute_region(self) -> Iterator[None]:
        """Ask for the ops made inside to be recomputed. The outermost region counts."""
        self.requests.setdefault("recompute", f"asks for recomputation {self.origin()}")
        self._regions += 1
        with self.tagging("recompute.region", self.tags.get("recompute.region", self._regions)):
            yield


current: ContextVar[Recording | None] = ContextVar("recording", default=None)
fetching: ContextVar[dict[str, torch.Tensor] | None] = ContextVar("fetching", default=None)
"""Where `fetch` puts its values while an island runs."""


@torch.library.custom_op("meshpass::mark", mutates_args=())
def _mark(tensors: list[torch.Tensor], index: int) -> list[torch.Tensor]:
    raise CaptureError("A marker op exists only while a model is being captured.")


@_mark.register_fake
def _mark_results(tensors: list[torch.Tensor], index: int) -> list[torch.Tensor]:
    recording = current.get()
    note = recording.marks[index] if recording else None
    if isinstance(note, FunctionCall):
        empties = [torch.empty(meta.shape, dtype=meta.dtype, device=note.device) for meta in note.results]
        return [
            t.new_empty_strided(m.shape, m.stride) if m.stride else t
            for t, m in zip(empties, note.results, strict=True)
        ]
    if isinstance(note, CoreOp):
        return [tensors[0].new_empty(note.shape)]
    return [torch.empty_like(tensor) for tensor in tensors]


# Never run; registering it makes `requires_grad` flow through the marker during capture.
_mark.register_autograd(lambda _context, gradients: (gradients, None))
