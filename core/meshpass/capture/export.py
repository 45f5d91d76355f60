"""Running `torch.export` over the model and its loss."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import MappingProxyType

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from meshpass._torch import (
    FakeTensorMode,
    assume,
    counts_taken_for_several,
    mixing_with_the_host,
    modules_called_unprinted,
    size_arithmetic_remembered,
    true_lstm_shapes,
    without_fx_extras,
)
from meshpass.capture.batch import Batch
from meshpass.capture.captured_module import CapturedModule, OutputForm, Task
from meshpass.capture.failures import explain
from meshpass.capture.function_calls import with_hooks_of
from meshpass.capture.functional import functional
from meshpass.capture.guards import NOTHING_OPENED, Assumptions, Observer, Opened
from meshpass.capture.islands.examples import Examples
from meshpass.capture.islands.maker import IslandMaker
from meshpass.capture.placeholders import has_memory
from meshpass.capture.recording import Recording, current
from meshpass.capture.scopes import Scopes
from meshpass.capture.tracer import Tracer, tracing
from meshpass.errors import CaptureError, MeshpassError
from meshpass.ir.attention import choosing, chosen_backends, with_math


@dataclass
class Export:
    """One run of the model's Python, as a graph from its tensors and the batch's to the task's results.

    Attributes:
        results: the names of the graph's first outputs. The tensors in `rebound` follow them.
        rebound: the buffers that `forward` assigned new tensors to.
        output: the form of the model's output, for the tasks that return it.
        ties: for each open dim of the batch, a key that it shares with those that are taken to equal it.
        assumptions: what the graph takes for granted about Python state, and what `forward` assigned to it.
    """

    recording: Recording
    graph: ExportedProgram = field(init=False, repr=False)
    assumptions: Assumptions = field(init=False)
    results: list[str] = field(default_factory=list)
    rebound: list[str] = field(default_factory=list)
    output: OutputForm | None = None
    ties: Mapping[tuple[int, int], Hashable] = field(default_factory=dict)

    @property
    def has_graph(self) -> bool:
        """One that was read from disk has none, and serves only the program that it came with."""
        return "graph" in vars(self)


def export(
    subject: CapturedModule,
    batch: Batch,
    task: Task,
    trainable: Collection[str],
    recording: Recording,
    open_dims: Mapping[tuple[int, int], Hashable] = MappingProxyType({}),
    opened: Opened = NOTHING_OPENED,
) -> Export:
    """Run the model on fake tensors. The (tensor, dim) pairs in `open_dims` get symbolic sizes, one for each key."""
    made, real = (
        Export(recording, ties={place: repr(key) for place, key in open_dims.items()}),
        dict(zip(subject.tensors, subject.held(), strict=True)),
    )

    # A closure, because export would search, copy and restore whatever a module refers to.
    def run(states: list[torch.Tensor], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        _share_symbols(inputs, open_dims)
        stand_ins = dict(zip(subject.tensors, states, strict=True))
        names = {id(tensor): name for tensors in (real, stand_ins) for name, tensor in tensors.items()}
        recording.entry_frame, constants = sys._getframe(), dict(batch.constants)
        examples = Examples(
            recording.device, batch.size, lambda: [*zip(inputs, batch.examples(), strict=True), *known()]
        )
        islands = IslandMaker(recording, subject, real, examples, names)

        def known() -> list[tuple[torch.Tensor, torch.Tensor]]:
            buffers = [name for name, entry in subject.tensors.items() if not entry.is_parameter]
            return [
                (stand_ins[name], real[name]) for name in buffers if has_memory(real[name]) and not real[name].is_meta
            ]

        for name in (name for name in subject.hooked_tensors() if stand_ins[name].requires_grad):
            stand_ins[name] = with_hooks_of(real[name], stand_ins[name], name, recording)
            names[id(stand_ins[name])] = name
        with subject.holding(stand_ins), ExitStack() as stack:
            observer = Observer(subject.roots(constants), names, opened, recording.device, subject.keeps_gradients)
            pairs = [(real[name], stand_ins[name]) for name in real]
            tracer = Tracer(recording, observer, pairs, subject.aliased, examples, islands)
            scopes = Scopes(tracer, observer, subject, islands)
            stack.callback(islands.undo)
            with observer.observing(), tracing(tracer, scopes.call_module):
                try:
                    results, made.output = scopes.call_step(batch.with_tensors(inputs).unflatten(constants), task)
                    now = {name: entry.tensor for name, entry in subject.tensors.items()}
                    islands.refuse_shared_state(observer)
                finally:
                    with tracer.standing_aside():
                        islands.undo()
        if recording.failure is not None:
            raise recording.failure
        made.assumptions = observer.assumptions
        made.rebound += [name for name, tensor in now.items() if tensor is not stand_ins[name]]
        for name in made.rebound:
            if not isinstance(now[name], torch.Tensor):
                raise CaptureError(f"forward sets {name} to {now[name]!r}.\n  Keep it a tensor of one shape.")
        kept = made.assumptions.writes.kept
        results |= recording.fetched | {
            name: (tensor if subject.keeps_gradients else tensor.detach()).clone() for name, tensor in kept.items()
        }
        kept.clear()
        made.results += results
        return [*results.values(), *(now[name] for name in made.rebound)]

    def fake(like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device=recording.device)

    # Fresh fakes: export would merge a tensor that is passed twice, as in `labels=input_ids`.
    with FakeTensorMode(allow_non_fake_inputs=True):
        states = [fake(entry.tensor).requires_grad_(name in trainable) for name, entry in subject.tensors.items()]
        inputs = [fake(tensor).requires_grad_(i in batch.with_gradient) for i, tensor in enumerate(batch.tensors)]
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
            counts_taken_for_several(),
            without_fx_extras(),
            modules_called_unprinted(),
            size_arithmetic_remembered(),
        ):
            exported = torch.export.export(_Step(run), (states, inputs), dynamic_shapes=dynamic, strict=False)
            with choosing(with_math(chosen_backends())):
                made.graph = functional(exported)
    except MeshpassError:
        raise
    except Exception as error:
        raise recording.failure or explain(error) from error
    finally:
        current.reset(token)
        recording.entry_frame = recording.call_eagerly = None
    return made


def _share_symbols(inputs: list[torch.Tensor], open_dims: Mapping[tuple[int, int], Hashable]) -> None:
    """Dims that have always been equal are taken to stay so, which makes the symbolic algebra far cheaper."""
    first: dict[Hashable, int] = {}
    for (position, dim), key in open_dims.items():
        size = inputs[position].shape[dim]
        assume(size == first.setdefault(key, size))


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
