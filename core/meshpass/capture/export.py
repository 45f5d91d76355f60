"""Running `torch.export` over the model and its loss."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from meshpass._torch import FakeTensorMode, assume, mixing_with_the_host, true_lstm_shapes, without_fx_extras
from meshpass.capture.batch import Batch
from meshpass.capture.captured_module import CapturedModule, OutputForm, Task
from meshpass.capture.failures import explain
from meshpass.capture.guards import NOTHING_OPENED, Assumptions, Observer, Opened
from meshpass.capture.recording import Recording, current
from meshpass.capture.tracer import Tracer, decomposed, tracing
from meshpass.errors import CaptureError, MeshpassError


@dataclass
class Export:
    """One run of the model's Python, as a graph from its tensors and the batch's to the task's results.

    Attributes:
        results: the names of the graph's first outputs. The tensors in `rebound` follow them.
        rebound: the buffers that `forward` assigned new tensors to.
        output: the form of the model's output, for the tasks that return it.
        assumptions: what the graph takes for granted about Python state, and what `forward` assigned to it.
    """

    recording: Recording
    graph: ExportedProgram = field(init=False)
    assumptions: Assumptions = field(init=False)
    results: list[str] = field(default_factory=list)
    rebound: list[str] = field(default_factory=list)
    output: OutputForm | None = None


def export(
    subject: CapturedModule,
    batch: Batch,
    task: Task,
    trainable: Collection[str],
    recording: Recording,
    open_dims: Collection[tuple[int, int]] = (),
    opened: Opened = NOTHING_OPENED,
) -> Export:
    """Run the model on fake tensors. The (tensor, dim) pairs in `open_dims` get symbolic sizes."""
    made, real = Export(recording), dict(zip(subject.tensors, subject.held(), strict=True))

    # A closure, because export would search, copy and restore whatever a module refers to.
    def run(states: list[torch.Tensor], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        _share_symbols(batch, inputs, open_dims)
        stand_ins = dict(zip(subject.tensors, states, strict=True))
        names = {id(tensor): name for tensors in (real, stand_ins) for name, tensor in tensors.items()}
        recording.entry_frame, constants = sys._getframe(), dict(batch.constants)
        with subject.holding(stand_ins):
            observer = Observer(subject.roots(constants), names, opened, recording.device)
            tracer = Tracer(recording, observer, [(real[name], stand_ins[name]) for name in real], subject.aliased)
            with observer.observing(), tracing(tracer, subject.modules):
                results, made.output = subject.compute(batch.with_tensors(inputs).unflatten(constants), task)
                now = {name: entry.tensor for name, entry in subject.tensors.items()}
        made.assumptions = observer.assumptions
        made.rebound += [name for name, tensor in now.items() if tensor is not stand_ins[name]]
        for name in made.rebound:
            if not isinstance(now[name], torch.Tensor):
                raise CaptureError(f"forward sets {name} to {now[name]!r}.\n  Keep it a tensor of one shape.")
        kept = made.assumptions.writes.kept
        results |= recording.fetched | {name: tensor.detach().clone() for name, tensor in kept.items()}
        kept.clear()
        made.results += results
        return [*results.values(), *(now[name] for name in made.rebound)]

    def fake(like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device=recording.device)

    # Fresh fakes: export would merge a tensor that is passed twice, as in `labels=input_ids`.
    with FakeTensorMode(allow_non_fake_inputs=True):
        states = [fake(entry.tensor).requires_grad_(name in trainable) for name, entry in subject.tensors.items()]
        inputs = [fake(tensor) for tensor in batch.tensors]
    dims = [{dim: Dim.AUTO for i, dim in open_dims if i == position} or None for position in range(len(inputs))]
    dynamic = ([None] * len(states), dims) if open_dims else None
    token = current.set(recording)
    try:
        # The Engine moves the model's parameters and buffers, but not a tensor in a closure or a plain attribute.
        with (
            _quietly(),
            torch.enable_grad(),
            mixing_with_the_host(recording.device),
            true_lstm_shapes(),
            without_fx_extras(),
        ):
            exported = torch.export.export(_Step(run), (states, inputs), dynamic_shapes=dynamic, strict=False)
            made.graph = decomposed(exported)
    except MeshpassError:
        raise
    except Exception as error:
        raise explain(error) from error
    finally:
        current.reset(token)
        recording.entry_frame = None
    return made


def _share_symbols(batch: Batch, inputs: list[torch.Tensor], open_dims: Collection[tuple[int, int]]) -> None:
    """Like dims of equal size are taken to stay equal, which makes the symbolic algebra far cheaper."""
    first: dict[tuple[int, int], int] = {}
    for position, dim in sorted(open_dims):
        size = inputs[position].shape[dim]
        assume(size == first.setdefault((dim, batch.tensors[position].shape[dim]), size))


class _Step(nn.Module):
    def __init__(self, run: Callable[[list[torch.Tensor], list[torch.Tensor]], list[torch.Tensor]]) -> None:
        super().__init__()
        self.run = run

    def forward(self, states: list[torch.Tensor], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return self.run(states, inputs)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Export prints half a graph before it raises, and warns about its own internals."""
    threshold = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.filterwarnings("ignore", category=FutureWarning)
            warnings.filterwarnings("ignore", module=r"torch\.")
            yield
    finally:
        logging.disable(threshold)
