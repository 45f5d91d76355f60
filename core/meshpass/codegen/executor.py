"""Running generated code: what it calls as `rt`, and the loop over a rank's jobs."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import math
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch

from meshpass._torch import below_autograd, foreach_norm
from meshpass.codegen.emit import Code
from meshpass.distributed.buffers import flat_runs
from meshpass.distributed.collectives import Group, Pending, as_bytes
from meshpass.distributed.communicator import Communicator, Transfer
from meshpass.errors import CaptureError, StrategyError
from meshpass.hooks import Strategy
from meshpass.hooks.registry import blame
from meshpass.ir import Exchange, RankProgram
from meshpass.layout import Box, ProcessMesh, Shape, box_index
from meshpass.ops import with_strides

Update = Callable[[Sequence[str], Sequence[torch.Tensor], torch.Tensor | None, torch.Tensor | None], None]
_Graph = tuple[list[torch.Tensor], list[torch.Tensor]]

Runner = Callable[[Callable[[Any], None], Any], None]
"""Given a step and its inputs, does what `step(inputs)` does."""

_MASK = 2**64 - 1


def run_directly(step: Callable[[Any], None], inputs: Any) -> None:
    """The plain runner."""
    step(inputs)


def mixed_seed(*numbers: int) -> int:
    """A seed in which every bit depends on every number; the CPU generator reads only the low 32."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) & _MASK
        state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _MASK
        state ^= state >> 31
    return state


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """A sum's last bit depends on how many threads share it, and every rank must get the same."""
    if (threads := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


class Checks(Protocol):
    """Says from a step's outputs whether its program was the right one."""

    def fail_early(self, outputs: Mapping[str, torch.Tensor]) -> bool:
        """Whether the step ends here."""

    def to_update(self, names: Sequence[str], outputs: Mapping[str, torch.Tensor]) -> list[bool] | None:
        """Which of the parameters are updated, or None for no update at all."""


class EarlyUpdates(Protocol):
    """Updates some of the parameters while the step goes on."""

    def start_early(self, names: Sequence[str], gradients: Sequence[torch.Tensor]) -> bool:
        """False, with nothing changed, if they have to wait for the rest."""

    def wait(self) -> None:
        """Return when none is under way."""


class Runtime:
    """One rank's side of one engine. Generated code calls its methods, in set-up or in a job."""

    symbolic_sizes: ClassVar[bool] = True
    """Whether one program may run on many shapes."""

    def __init__(self, world: Communicator, seed: int, update: Update) -> None:
        self.world, self.device, self.seed, self._optimizer_step = world, world.device, seed, update
        self.checks: Checks | None = None
        self.agreement: Callable[[], bool] | None = None
        self.early: EarlyUpdates | None = None
        self._put_off: dict[str, torch.Tensor] = {}
        self.steps = 0
        self.first_micro = 0
        self.states: Mapping[str, torch.Tensor] = {}
        self.outputs: dict[str, torch.Tensor] = {}
        self.cotangents: Mapping[str, torch.Tensor | None] = {}
        self.unwaited: list[Pending] = []
        self.held: list[tuple[Transfer, Pending]] | None = None
        self._totals: dict[str, torch.Tensor] = {}
        self._buckets: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()
        self._users_random_state: torch.Tensor | None = None

    def admit(self, program: RankProgram, code: Code) -> None:
        """Raise if this runtime cannot run the code."""

    def runner(self) -> Runner:
        """What runs the steps of one program, for as long as its states stay where they are."""
        return run_directly

    def is_wanted(self) -> bool:
        """Whether the ranks agree on this step. Ask before a weight or optimizer state is written ahead of `update`.

        It says nothing of `checks`, which can drop a step up to its end.
        """
        return self.agreement is None or self.agreement()

    def update_early(self, names: Sequence[str], gradients: Sequence[torch.Tensor]) -> None:
        """Start on parameters that the step reads no more, or else leave them to `update`, which has to follow."""
        may_start = self.early is not None and self.checks is None and self.is_wanted()
        if not (may_start and self.early and self.early.start_early(names, gradients)):
            self._put_off.update(zip(names, gradients, strict=True))

    def update(self, names: Sequence[str], gradients: Sequence[torch.Tensor], *flags: Any) -> None:
        """The optimizer's step, as far as the checks allow."""
        if self._put_off:
            names, gradients, self._put_off = (*self._put_off, *names), [*self._put_off.values(), *gradients], {}
        if self.checks is not None:
            if (wanted := self.checks.to_update(names, self.outputs)) is None:
                return
            names, gradients = tuple(itertools.compress(names, wanted)), list(itertools.compress(gradients, wanted))
        self._optimizer_step(names, gradients, *flags)

    def buckets(self) -> list[torch.Tensor]:
        """The flat buffers that outlast a step."""
        return list(self._buckets.values())

    def finish_step(self) -> dict[str, torch.Tensor]:
        """Hand over the outputs, and leave nothing of the step behind, even of one that failed."""
        outputs, self.outputs, self._totals, self.unwaited, self.held = self.outputs, {}, {}, [], None
        if self._users_random_state is not None:
            self._generator.set_state(self._users_random_state)
            self._users_random_state = None
        self._put_off = {}
        if self.early is not None:
            self.early.wait()
        return outputs

    # Set-up.

    def state(self, name: str) -> torch.Tensor:
        return self.states[name].detach()

    updated = state

    def constant(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def group(self, mesh: ProcessMesh, axes: tuple[str, ...]) -> Group:
        return Group(self.world, mesh.group(self.world.rank, axes))

    def shard_number(self, mesh: ProcessMesh, axes: tuple[str, ...]) -> int:
        return mesh.group(self.world.rank, axes).index(self.world.rank)

    def peer(self, mesh: ProcessMesh, other: ProcessMesh) -> int:
        return other.ranks[mesh.ranks.index(self.world.rank)]

    def root(self, group: Group, source: ProcessMesh) -> int:
        return next(rank for rank in group.members if rank in source)

    def index(self, box: Box) -> tuple[Any, ...]:
        return tuple(i if isinstance(i, slice) else torch.as_tensor(i, device=self.device) for i in box_index(box))

    def bucket(self, key: Hashable, shapes: tuple[Shape, ...], dtype: torch.dtype) -> list[torch.Tensor]:
        """A flat buffer and its slots, with zeros between them. Programs for other batch shapes get the same one."""
        unit = max(self.world.alignment // dtype.itemsize, 1)
        sizes = [-(-math.prod(shape) // unit) * unit for shape in shapes]
        flat = self._buckets.get((key, shapes, dtype))
        if flat is None:
            flat = self._buckets[key, shapes, dtype] = torch.zeros(sum(sizes), dtype=dtype, device=self.device)
        return [flat, *(slot[: math.prod(s)].view(s) for slot, s in zip(flat.split(sizes), shapes, strict=True))]

    # Compute.

    def full(self, shape: Shape, fill: float, dtype: torch.dtype) -> torch.Tensor:
        return torch.full(shape, fill, dtype=dtype, device=self.device)

    @staticmethod
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    with_strides = staticmethod(with_strides)

    @staticmethod
    def resized(tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
        """A contiguous tensor of `shape`, cut off or padded with zeros at the end of each dim."""
        if tensor.shape == tuple(shape):
            return tensor.contiguous()
        common = tuple(slice(min(sizes)) for sizes in zip(tensor.shape, shape, strict=True))
        result = tensor.new_zeros(shape)
        result[common] = tensor[common]
        return result

    @staticmethod
    def store(slot: torch.Tensor, tensor: torch.Tensor) -> None:
        if slot.data_ptr() != tensor.data_ptr():
            slot.copy_(tensor)

    @staticmethod
    def take(tensor: torch.Tensor, index: tuple[Any, ...]) -> torch.Tensor:
        return tensor[index].contiguous()

    def assemble(
        self, shape: Shape, dtype: torch.dtype, pieces: list[torch.Tensor], indices: list[Any]
    ) -> torch.Tensor:
        whole = torch.empty(shape, dtype=dtype, device=self.device)
        for shard, index in zip(pieces, indices, strict=True):
            whole[index] = shard
        return whole

    def accumulate(self, key: str, term: torch.Tensor, slot: torch.Tensor | None, may_keep: bool) -> None:
        if key in self._totals:
            self._totals[key].add_(term)
        elif slot is not None:
            self._totals[key] = slot.copy_(term)
        else:
            self._totals[key] = term.contiguous() if may_keep else self.copy(term)

    def accumulate_product(
        self,
        key: str,
        left: torch.Tensor,
        right: torch.Tensor,
        slot: torch.Tensor | None,
        product: Callable[..., torch.Tensor] | None = None,
    ) -> None:
        """A kernel pass may give `product(left, right, out, adds)`, which writes or adds to `out` if there is one."""
        if product is not None:
            self._totals[key] = product(left, right, self._totals.get(key, slot), key in self._totals)
        elif key in self._totals:
            self._totals[key].addmm_(left, right)
        else:
            self._totals[key] = torch.mm(left, right, out=slot)

    def accumulate_rows(
        self, key: str, rows: torch.Tensor, indices: torch.Tensor, count: int, padding: int, slot: torch.Tensor | None
    ) -> None:
        if fresh := key not in self._totals:
            self._totals[key] = rows.new_empty(count, rows.shape[-1]) if slot is None else slot
        self.add_rows(self._totals[key], rows, indices, padding, fresh)

    @staticmethod
    def add_rows(table: torch.Tensor, rows: torch.Tensor, indices: torch.Tensor, padding: int, fresh: bool) -> None:
        rows, indices = rows.reshape(-1, rows.shape[-1]), indices.reshape(-1)
        if padding >= 0:
            rows = rows.masked_fill((indices == padding)[:, None], 0)
        (table.zero_() if fresh else table).index_add_(0, indices, rows)

    def total(self, key: str, only_use: bool) -> torch.Tensor:
        return self._totals.pop(key) if only_use else self._totals[key]

    def output(self, name: str, tensor: torch.Tensor) -> None:
        self.outputs[name] = self.copy(tensor)

    def give(self, name: str, tensor: torch.Tensor) -> None:
        self.outputs[name] = tensor

    def cotangent(self, name: str, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        given = self.cotangents.get(name)
        return self.full(shape, 0, dtype) if given is None else given.to(self.device, dtype).reshape(shape).contiguous()

    def square_sum(self, tensors: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        if self.device.type == "cpu" and all(tensor.dtype == dtype for tensor in tensors):
            # On a CPU, a dot product is several times faster than a norm.
            with _one_thread():
                return torch.stack([torch.dot(flat, flat) for flat in flat_runs(tensors)]).sum()
        norms = foreach_norm(tensors, 2, None if any(t.is_complex() for t in tensors) else dtype)
        return torch.stack([norm.to(dtype) for norm in norms]).square().sum()

    @cached_property
    def _generator(self) -> torch.Generator:
        return (
            torch.cuda.default_generators[self.device.index] if self.device.type == "cuda" else torch.default_generator
        )

    def reseed(self, key: int, piece: int, micro: int | None) -> None:
        """Key the next op's draws by seed, step, op, shard and micro-batch, whatever ran before it."""
        if self._users_random_state is None:
            self._users_random_state = self._generator.get_state()
        self._generator.manual_seed(
            mixed_seed(self.seed, self.steps, key, piece, 0 if micro is None else self.first_micro + micro)
        )

    @staticmethod
    def eager_forward(
        function: Callable[[list[torch.Tensor]], list[torch.Tensor]],
        tensors: list[torch.Tensor],
        differentiated: tuple[int, ...],
        expected: tuple[tuple[Shape, torch.dtype], ...],
    ) -> list[Any]:
        leaves = [tensor.detach().requires_grad_(i in differentiated) for i, tensor in enumerate(tensors)]
        with torch.enable_grad():
            results = function(leaves)
        if (found := tuple((tuple(result.shape), result.dtype) for result in results)) != expected:
            raise CaptureError(f"An op returned {found}, but {expected} when it was captured.\n  Give it fixed shapes.")
        return [(leaves, results), *(result.detach().contiguous() for result in results)]

    @staticmethod
    def eager_backward(
        graph: _Graph, wrt: tuple[int, ...], cotangents: list[torch.Tensor | None]
    ) -> list[torch.Tensor]:
        leaves, results = graph
        pairs = [(r, c) for r, c in zip(results, cotangents, strict=True) if c is not None and r.requires_grad]
        if not pairs:
            return [leaves[i].new_zeros(leaves[i].shape) for i in wrt]
        # A backward may write to its cotangent, which other ops may share.
        outputs, seeds = [result for result, _ in pairs], [Runtime.copy(cotangent) for _, cotangent in pairs]
        gradients = torch.autograd.grad(
            outputs, [leaves[i] for i in wrt], seeds, retain_graph=True, materialize_grads=True
        )
        return [gradient.detach().contiguous() for gradient in gradients]

    # Point to point.

    def send(self, tensor: torch.Tensor, peer: int) -> Pending:
        return self._transfer(tensor.contiguous(), peer, True)

    def recv(self, shape: Shape, dtype: torch.dtype, peer: int) -> Pending:
        return self._transfer(torch.empty(shape, dtype=dtype, device=self.device), peer, False)

    def _transfer(self, tensor: torch.Tensor, peer: int, sends: bool) -> Pending:
        pending = Pending(None, lambda: [] if sends else [tensor], tensor)
        if tensor.numel():
            transfer = Transfer(as_bytes(tensor), peer, sends)
            if self.held is None:
                pending.work = self.world.transfer([transfer])
            else:
                self.held.append((transfer, pending))
        return pending

    def wait_after_job(self, pending: Pending) -> None:
        self.unwaited.append(pending)


def runtime_for(strategy: Strategy, world: Communicator, seed: int, update: Update) -> Runtime:
    """The runtime that a plugin offers for the rank's device, or else the plain one."""
    offered = strategy.collect("meshpass_runtimes", device=world.device)
    if len(offered) > 1:
        raise StrategyError(
            f"The plugins {offered[0][0]!r} and {offered[1][0]!r} both offer a runtime.\n  Turn one off."
        )
    plugin, make = offered[0] if offered else ("meshpass", Runtime)
    with blame(plugin, "making its runtime"):
        runtime: Runtime = make(world, seed, update)
    return runtime


_file_numbers = itertools.count()


class Executable:
    """A rank's code, set up for its present states."""

    def __init__(self, code: Code, program: RankProgram, runtime: Runtime) -> None:
        self._code, self._runtime = code, runtime
        self._file = f"<meshpass step {next(_file_numbers)}>"
        linecache.cache[self._file] = (len(code.source), None, code.source.splitlines(True), self._file)
        weakref.finalize(self, linecache.cache.pop, self._file, None)
        namespace = {**code.names, "rt": runtime}
        with torch.no_grad():
            exec(compile(code.source, self._file, "exec"), namespace)
        # The functions and their globals form a cycle, which would keep old states and buckets alive.
        weakref.finalize(self, namespace.clear)
        self._functions = namespace["JOBS"]
        self._schedule = [(e.jobs, True) if isinstance(e, Exchange) else ((e,), False) for e in program.schedule]
        self._last_run = {job.name: job for job in program.jobs}

    def position_of(self, jobs: Collection[str]) -> int:
        """Where in the schedule the first of these jobs stands, or else the schedule's length."""
        found = (i for i, (some, _) in enumerate(self._schedule) if any(job.name in jobs for job in some))
        return next(found, len(self._schedule))

    def run(
        self, shared: dict[str, Any], frames: list[dict[str, Any]], ends_step: bool, part: slice = slice(None)
    ) -> bool:
        """Run the schedule, or a part of it, on these inputs, and return whether that went to its end.

        Only the segment that ends the step runs its `AFTER` ops.
        """
        runtime, goes_on = self._runtime, True
        try:
            with torch.no_grad(), contextlib.nullcontext() if self._code.uses_autograd else below_autograd():
                for jobs, batched in self._schedule[part]:
                    runtime.held = [] if batched else None
                    for job in jobs:
                        last = ends_step and self._last_run[job.name] is job
                        if function := self._functions.get(job.name, (None, None))[last]:
                            function(shared, None if job.micro is None else frames[job.micro], job.micro)
                    if runtime.held:
                        work = runtime.world.transfer([transfer for transfer, _ in runtime.held])
                        for _, pending in runtime.held:
                            pending.work = work
                    while runtime.unwaited:
                        runtime.unwaited.pop(0).wait()
                    has_failed = runtime.checks and jobs[0].micro is None and runtime.checks.fail_early(runtime.outputs)
                    if has_failed and runtime.is_wanted():  # Ranks that disagree may not all find that.
                        goes_on = False
                        break
                for left in shared.values():
                    if isinstance(left, Pending):
                        left.wait()
        except Exception as error:
            self._point_at_model(error)
            raise
        return goes_on

    def _point_at_model(self, error: Exception) -> None:
        traceback = error.__traceback__
        while traceback is not None:
            if traceback.tb_frame.f_code.co_filename == self._file and (
                call := self._code.calls.get(traceback.tb_lineno)
            ):
                error.add_note(f"On rank {self._runtime.world.rank}, while running {call.op}")
            traceback = traceback.tb_next
