"""This rank's shards of the model's tensors and of the other lasting state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from meshpass.capture import CapturedModule
from meshpass.capture.placeholders import free, restore, track
from meshpass.distributed.consistency import all_or_none
from meshpass.hooks import masters_of
from meshpass.ir import Program, State
from meshpass.ir.signature import mutated_by
from meshpass.layout import Box, DistAttr, Shape, held_box
from meshpass.state.in_turn import InTurn
from meshpass.state.nesting import nested_views
from meshpass.state.optimizer_state import OptimizerStates
from meshpass.state.shards import Shards
from meshpass.state.sources import InMemory, Source, whole_box


@dataclass(frozen=True)
class Copy:
    """One state that stands for a tensor."""

    name: str
    dtype: torch.dtype
    dist: DistAttr


@dataclass(frozen=True)
class Arrangement:
    """How one tensor is kept. The first copy is the true one; with none, no rank has read it in yet."""

    shape: Shape
    dtype: torch.dtype
    copies: tuple[Copy, ...] = ()


class Store:
    """Keeps states as the running program wants them.

    Where a rank holds a tensor whole and in the model's dtype, it is the model's own tensor, and so
    always current. Otherwise the model's tensor is absent.

    Attributes:
        tensors: this rank's shard of each copy, by the copy's name.
        arrangements: by the name of a tensor of the model, or of a state that a plugin added.
        pending: values that wait for a program to say where they go: a meta tensor's, or loaded ones.
        written: the tensors that steps change.
        updated: those that the last training program gives to the optimizer.
        has_sources: something may wait in a file, on some rank.
        shared: the tensors that another Engine has too.
        changed: those that have been given new values since that one last looked.
        generation: grows whenever a shard moves to other memory.
    """

    def __init__(
        self, subject: CapturedModule, shards: Shards, optimizer: OptimizerStates, given: Mapping[str, Source]
    ) -> None:
        self.subject, self.shards, self.optimizer = subject, shards, optimizer
        self.tensors: dict[str, torch.Tensor] = {}
        self.arrangements: dict[str, Arrangement] = {}
        self.pending: dict[str, Source] = {}
        self.written: set[str] = set()
        self.shared: set[str] = set()
        self.changed: set[str] = set()
        self.generation = 0
        self.updated: set[str] = set()
        self.has_sources = bool(given)
        self._masters: set[str] = set()
        for name in subject.tensors:
            self.add(name)
            if name in given:
                self.assign(name, given[name])

    def add(self, name: str) -> None:
        """Start keeping a tensor of the model, as rank 0 has it. Collective."""
        tensor, shards = self.subject.tensors[name].tensor, self.shards
        self.arrangements[name] = kept = Arrangement(tuple(tensor.shape), tensor.dtype)
        if tensor.is_meta:
            free(tensor, name, shards.device)
            return
        tensor.data = shards.broadcast(tensor.detach().to(shards.device).contiguous(), 0)
        self.arrangements[name] = replace(kept, copies=(Copy(name, tensor.dtype, shards.everywhere),))
        self.tensors[name] = tensor.detach()
        if shards.world.size > 1:
            track(tensor)

    def remove(self, name: str) -> None:
        """Stop keeping a tensor that the model no longer has."""
        for copy in self.arrangements.pop(name).copies:
            del self.tensors[copy.name]
        self.pending.pop(name, None)
        self.written.discard(name)

    def check_sources(self) -> None:
        """Refuse values that wait in files which have changed since they were loaded. Collective."""
        if self.has_sources:
            sources = [*self.pending.values(), *self.optimizer.sources()]

            def check() -> None:
                for source in sources:
                    source.check()

            all_or_none(self.shards.world, check)
            self.has_sources = any(self.shards.world.gather_objects(bool(sources)))

    @property
    def updates_pieces(self) -> bool:
        """Whether on some rank the optimizer updates other tensors than the model's own."""
        trues = ((self.arrangements[name], self.arrangements[name].copies[0]) for name in self.updated)
        return any(true.dist != self.shards.everywhere or true.dtype != kept.dtype for kept, true in trues)

    @property
    def has_more_than_the_model(self) -> bool:
        """Whether one rank's model and optimizer lack some of what a resumed run needs."""
        return self.updates_pieces or not self.arrangements.keys() <= self.subject.tensors.keys()

    def is_spread(self, name: str) -> bool:
        """Whether some rank's model lacks the tensor, so that reading it takes every rank."""
        kept = self.arrangements[name]
        return not any(copy.dtype == kept.dtype and copy.dist == self.shards.everywhere for copy in kept.copies)

    def is_plain(self, name: str) -> bool:
        """Whether the model's own tensor is the only copy, on every rank."""
        return len(self.arrangements[name].copies) == 1 and not self.is_spread(name)

    def shown_copy(self, name: str) -> Copy | None:
        """The copy that the model's own tensor is on this rank, if there is one."""
        kept = self.arrangements[name]
        whole = (copy for copy in kept.copies if copy.dist.is_whole and self.shards.rank in copy.dist.mesh)
        return next((copy for copy in whole if copy.dtype == kept.dtype and name in self.subject.tensors), None)

    def adopt(self, program: Program) -> set[str]:
        """Rearrange what `program` keeps differently from those before it, and return what it writes. Collective."""
        self.optimizer.take_edits()
        updated = {value.name for op in program.find("update") for value in op["parameters"]}
        changed = updated | {op["state"].name for op in program.find("write_state")}
        changed |= {value.name for op in program.ops for value in mutated_by(op)}
        states: dict[str, list[State]] = defaultdict(list)
        for name, state in sorted(program.states.items(), key=lambda item: item[0] not in updated):
            if state.kind != "constant":
                states[state.source or name].append(state)
        made_whole = [name for name in states if name in self.pending and self.pending[name].is_made_whole]
        in_turn = InTurn(self.shards, {name: self.pending[name] for name in made_whole if self.shards.world.size > 1})
        if updated and self.optimizer.home is not None:
            self._masters |= (masters := masters_of(program))
            self.optimizer.reserve({name: s.value for name, (s, *_) in states.items() if s.name in updated}, masters)
        for name, group in states.items():
            first = group[0]
            if name not in self.arrangements and first.initial is not None:
                self.arrangements[name] = Arrangement(first.value.shape, first.value.tensor_dtype)
                if getattr(self.pending.get(name), "shape", None) != first.value.shape:
                    self.pending[name] = InMemory(first.initial)
            wanted = tuple(Copy(s.name, s.value.tensor_dtype, self.shards.plain(s.value.layout)) for s in group)
            writes = any(state.name in changed for state in group)
            self._arrange(name, wanted if writes else self._for_reading(name, wanted), first.name in updated, in_turn)
            if writes:
                self.written.add(name)
                self.pending.pop(name, None)
        if updated:
            self.updated = {name for name, group in states.items() if group[0].name in updated}
        self.optimizer.point_at_targets()
        return {name for name, group in states.items() if any(state.name in changed for state in group)}

    def _for_reading(self, name: str, wanted: tuple[Copy, ...]) -> tuple[Copy, ...]:
        """A program that only reads a tensor neither disturbs training's copies nor costs it precision."""
        kept = self.arrangements[name]
        if set(wanted) <= set(kept.copies):
            return kept.copies
        precise = self.pending[name].dtype if name in self.pending else kept.copies[0].dtype
        if not (self.optimizer.trains(name) or name in self.shared) or precise.itemsize <= wanted[0].dtype.itemsize:
            return wanted
        return (Copy(f"kept:{name}", precise, wanted[0].dist), *wanted)

    def _arrange(self, name: str, copies: tuple[Copy, ...], trains: bool, in_turn: InTurn) -> None:
        old = self.arrangements[name]
        if moves := old.copies != copies:
            if name in in_turn:
                source = in_turn.receive(name, self._boxes_read(old, copies))
            else:
                source = self.pending[name].opened() if name in self.pending else InMemory(self._true_values(name))
            if old.copies:
                self.optimizer.take_out(name)
            for copy in old.copies:
                del self.tensors[copy.name]
            self.arrangements[name] = replace(old, copies=copies)
            self._distribute(name, source)
        if moves or trains:
            self.pending.pop(name, None)
            self._point_optimizer_at(name, trains)

    def _boxes_read(self, kept: Arrangement, copies: tuple[Copy, ...]) -> set[Box]:
        rank = self.shards.rank
        return {held_box(kept.shape, copy.dist, rank) for copy in copies if rank in copy.dist.mesh}

    def _point_optimizer_at(self, name: str, trains: bool) -> None:
        kept = self.arrangements[name]
        true = kept.copies[0]
        target = self.subject.tensors[name].tensor if self.shown_copy(name) == true else self.tensors[true.name]
        self.optimizer.put_in(name, target, kept.shape, true.dist, trains)

    def _distribute(self, name: str, source: Source) -> None:
        kept, shown = self.arrangements[name], self.shown_copy(name)
        if shown is not None:
            whole = source.read(whole_box(kept.shape)).to(self.shards.device, kept.dtype).contiguous()
            whole = self._kept_for(shown, whole)
            restore(self.subject.tensors[name].tensor, whole)
            if len(kept.copies) > 1 or self.shards.world.size > 1:
                track(self.subject.tensors[name].tensor)
        elif name in self.subject.tensors:
            free(self.subject.tensors[name].tensor, name, self.shards.device)
        for copy in kept.copies:
            # A shard of the model's tensor stays a view of it where it can; any other must not pin the whole.
            shares = shown is not None and copy.dtype == kept.dtype
            shard = self.shards.own(InMemory(whole) if shares else source, copy.dist)
            shard = shard.to(self.shards.device, copy.dtype, copy=not shares).contiguous()
            self.tensors[copy.name] = shard if shares else self._kept_for(copy, shard)
        layouts = {copy.name: copy.dist for copy in kept.copies}
        self.tensors |= nested_views(self.tensors, layouts, kept.shape, self.shards.rank)
        self.generation += 1

    def _kept_for(self, copy: Copy, values: torch.Tensor) -> torch.Tensor:
        return self.optimizer.at_home(values, is_master=True) if copy.name in self._masters else values

    def _true_values(self, name: str, dtype: torch.dtype | None = None, root: int | None = None) -> torch.Tensor:
        """The full tensor, from the handiest copy that has `dtype`, or else the true one's precision."""
        kept = self.arrangements[name]
        if not kept.copies and root not in (None, self.shards.rank):
            return torch.empty(0, device=self.shards.device)
        if not kept.copies:
            return self.pending[name].read(whole_box(kept.shape)).to(self.shards.device)
        exact = [copy for copy in kept.copies if copy.dtype in (dtype, kept.copies[0].dtype)]
        best = max(exact, key=lambda copy: copy.dist == self.shards.everywhere)
        return self.shards.gather(self.tensors[best.name], kept.shape, best.dist, root)

    def whole(self, name: str, root: int | None = None) -> torch.Tensor:
        """The full tensor in the model's dtype, on every rank or just on `root`. Collective if it is spread."""
        dtype = self.arrangements[name].dtype
        return self._true_values(name, dtype, root).to(dtype)

    def assign(self, name: str, source: Source) -> None:
        """Give a tensor new values, reading only this rank's shards; none, if no program has placed it yet."""
        copies = self.arrangements[name].copies if name in self.arrangements else ()
        self.pending.pop(name, None)
        self.changed.add(name)
        # Until a step has run, a program may yet want more precision than the copies have.
        if not copies or (name not in self.written and source.dtype.itemsize > copies[0].dtype.itemsize):
            self.pending[name] = source
        for copy in copies:
            self.tensors[copy.name].copy_(self.shards.own(source, copy.dist))

    def follow_memory(self, name: str) -> None:
        """After `.data = other`, move to the new memory. The user may still hold the old, to put it back later."""
        shown, own = self.shown_copy(name), self.subject.tensors[name].tensor
        if shown is None or own.data_ptr() == self.tensors[shown.name].data_ptr():
            return
        before = {copy.name: self.tensors[copy.name] for copy in self.arrangements[name].copies}
        self._distribute(name, InMemory(own.detach()))
        for key, held in before.items():
            if held.dtype != own.dtype:
                self.tensors[key].copy_(held)
        self._point_optimizer_at(name, trains=False)

    def take_edit(self, name: str, whole: torch.Tensor) -> None:
        """Follow the user's version of a tensor. What is unchanged keeps any precision beyond the model's dtype."""
        copies = self.arrangements[name].copies
        if name in self.pending and not torch.equal(self.pending[name].read(whole_box(whole.shape)).to(whole), whole):
            self.pending[name] = InMemory(whole)
        self.changed.add(name)
        for copy in copies:
            held, new = self.tensors[copy.name], self.shards.own(InMemory(whole), copy.dist)
            held.copy_(merged(held, new))


def merged(held: torch.Tensor, edited: torch.Tensor) -> torch.Tensor:
    """`edited`, with any further precision of `held` where it is unchanged."""
    return edited if held.dtype == edited.dtype else torch.where(held.to(edited.dtype) == edited, held, edited)
