"""What a capture notes beside the graph, and the marker ops that refer to those notes."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch

from meshpass.errors import CaptureError
from meshpass.ir import Origin
from meshpass.layout import Placement, ProcessMesh
from meshpass.ops import Meta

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


@dataclass(frozen=True)
class FunctionCall:
    """One call of an `autograd.Function`, from its tensor arguments to its tensor results."""

    name: str
    run: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
    results: tuple[Meta, ...]
    device: torch.device

    def __repr__(self) -> str:
        return self.name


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
    sites: list[Site] = field(default_factory=list)
    marks: list[Annotation | FunctionCall | CoreOp] = field(default_factory=list)
    fetched: dict[str, torch.Tensor] = field(default_factory=dict)
    requests: dict[str, str] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)
    tags: dict[str, Any] = field(default_factory=dict)
    op_mesh: ProcessMesh | None = None
    entry_frame: FrameType | None = None
    mesh_was_read: bool = False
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


@torch.library.custom_op("meshpass::mark", mutates_args=())
def _mark(tensors: list[torch.Tensor], index: int) -> list[torch.Tensor]:
    raise CaptureError("A marker op exists only while a model is being captured.")


@_mark.register_fake
def _mark_results(tensors: list[torch.Tensor], index: int) -> list[torch.Tensor]:
    recording = current.get()
    note = recording.marks[index] if recording else None
    if isinstance(note, FunctionCall):
        return [torch.empty_strided(m.shape, m.stride, dtype=m.dtype, device=note.device) for m in note.results]
    if isinstance(note, CoreOp):
        return [tensors[0].new_empty(note.shape)]
    return [torch.empty_like(tensor) for tensor in tensors]


# Never run; registering it makes `requires_grad` flow through the marker during capture.
_mark.register_autograd(lambda _context, gradients: (gradients, None))
