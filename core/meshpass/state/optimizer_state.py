"""The optimizer's state for each parameter, following the parameter from layout to layout.

All of it is in `optimizer.state`, so whatever a user does there is the truth. A tensor in it is one of three things:
a plain one, which is replicated; a sealed shard; or a placeholder for a full tensor that waits in a file.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any, NamedTuple, NoReturn

import torch

from meshpass.capture.placeholders import Placeholder, placeholder, seal, values_of
from meshpass.distributed.consistency import all_or_none_slowly
from meshpass.errors import MeshpassError
from meshpass.hooks import StateHome
from meshpass.ir import Value
from meshpass.layout import DistAttr, Shape, box_index, held_box, local_shape
from meshpass.state.housing import Housing
from meshpass.state.optimizer import WHOLE_STATE_REMEDY, LocalOptimizer
from meshpass.state.shards import Shards
from meshpass.state.sources import InMemory, Source, whole_box


def is_per_element(key: str, entry: Any, shape: Shape) -> bool:
    """Whether an entry of the state, such as a momentum, is cut like its parameter."""
    return key != "step" and getattr(entry, "shape", None) == shape


class Placed(NamedTuple):
    """How the state of a parameter lies, once a program trains it."""

    shape: Shape
    dist: DistAttr


class _Incomplete:
    """Takes the place of the groups in a state dict that lacks other ranks' parameters, so it cannot be stored."""

    def _refuse(self, *_args: Any) -> NoReturn:
        raise MeshpassError(f"This rank's optimizer has the state of its own parameters only.\n  {WHOLE_STATE_REMEDY}")

    __iter__ = __len__ = __getitem__ = __reduce_ex__ = _refuse


class OptimizerStates:
    """Lays the state out. That of a parameter which is not `placed` is replicated on every rank, or waits in a file."""

    def __init__(self, optimizer: LocalOptimizer | None, shards: Shards) -> None:
        self.local, self._shards = optimizer, shards
        self.placed: dict[str, Placed] = {}
        self.home: StateHome | None = None
        self._reserved: dict[str, tuple[Placed, torch.dtype, bool]] = {}
        self._is_watchful = False
        self._entries: list[Any] = []
        self._targets: dict[str, tuple[torch.Tensor, bool]] = {}
        self._unsettled: list[str] = []
        for name in optimizer.names() if optimizer else ():
            for key, entry in (state := self._state(name)).items():
                is_real = isinstance(entry, torch.Tensor) and not entry.is_meta and not isinstance(entry, Placeholder)
                if is_real and not self._is_on_host(name, key, entry.shape):
                    state[key] = shards.broadcast(entry.to(shards.device).contiguous(), 0)
        if optimizer is not None:
            optimizer.after_update = self._seal_new_entries
            optimizer.around_state_dict(self._before_state_dict, self._after_state_dict)

    def use_home(self, home: StateHome | None) -> LocalOptimizer | None:
        """Keep the state there, from when a program trains its parameter. Returns what can then update early."""
        if home is None or self.local is None:
            return None
        self.home, self.local.housing = home, Housing(home)
        return self.local

    def reserve(self, trained: Mapping[str, Value], masters: set[str]) -> None:
        """Have room at home for these parameters' state, before anything moves. Collective if they are new."""
        if self.local is None or (housing := self.local.housing) is None:
            return
        wanted = self._reserved | {
            name: (Placed(value.shape, self._shards.plain(value.layout)), value.tensor_dtype, value.name in masters)
            for name, value in trained.items()
        }
        if wanted == self._reserved:
            return
        rank, sizes, entries, weights = self._shards.rank, {}, [], []
        for name, ((shape, dist), dtype, is_master) in wanted.items():
            count = math.prod(local_shape(shape, dist, rank)) if rank in dist.mesh else 0
            sizes[name] = count * dtype.itemsize
            entries += [count * _updated_in(dtype).itemsize] * self.local.entries_for(name)
            weights += [sizes[name]] * is_master
        all_or_none_slowly(self._shards.world, lambda: housing.home.reserve(entries, weights))
        housing.note_sizes(sizes)
        self._reserved = wanted

    def at_home(self, tensor: torch.Tensor, is_master: bool) -> torch.Tensor:
        """The tensor, or a copy of it, where such tensors are kept."""
        if self.home is None or not tensor.numel() or self.home.holds(tensor):
            return tensor
        return self.home.take(tensor, is_master)

    def _is_on_host(self, name: str, key: str, shape: Shape) -> bool:
        """torch.optim counts steps on the host, unless the update is a single kernel."""
        if shape or key not in ("step", "mu_product"):
            return False
        return not any(map(self.group_of(name).get, ("fused", "capturable")))

    @property
    def is_spread(self) -> bool:
        """Whether reading all of it takes every rank."""
        return any(placed.dist != self._shards.everywhere for placed in self.placed.values())

    def trains(self, name: str) -> bool:
        """Whether the optimizer holds this parameter."""
        return self.local is not None and self.local.holds(name)

    def _state(self, name: str) -> dict[str, Any]:
        return self.local.state_of(name) if self.local else {}

    def of(self, name: str) -> dict[str, Any]:
        """A copy of the state, with plain tensors for this rank's shards and sources for what waits in files."""
        return {key: _source_of(entry) or values_of(entry) for key, entry in self._state(name).items()}

    def sources(self) -> Iterator[Source]:
        """All that waits in files."""
        return filter(None, map(_source_of, self._current_entries()))

    def assign(self, name: str, state: dict[str, Any]) -> None:
        """Give a parameter new, whole state. A source among it is read once it is known what this rank needs."""
        assert self.local is not None
        why = f"The optimizer's state for {name} has been loaded, and is read at the next step.\n  {WHOLE_STATE_REMEDY}"

        def entry_for(key: str, entry: Any) -> Any:
            if not isinstance(entry, Source):
                return entry
            if not entry.shape:
                return self._whole(name, key, entry)
            made = placeholder(entry.shape, entry.dtype, self._shards.device, why)
            vars(made)["source"] = entry
            return made

        self.local.set_state(name, {key: entry_for(key, entry) for key, entry in state.items()})
        if name in self.placed:
            self._forget_replaced()
            self._settle(name, ())
            self._note_entries()

    def take_out(self, name: str) -> None:
        """Make the state whole, because its parameter is about to move. Collective."""
        if name not in self.placed or self.local is None:
            return
        self.take_edits()
        shape, dist = self.placed.pop(name)
        if dist != self._shards.everywhere:
            merged: dict[str, Any] = {}
            on_host = {key: e.cpu() if isinstance(e, torch.Tensor) else e for key, e in self.of(name).items()}
            for rank, entries in enumerate(self._shards.world.gather_objects(on_host)):
                for key, entry in entries.items():
                    if is_per_element(key, entry, local_shape(shape, dist, rank)):
                        merged.setdefault(key, entry.new_empty(shape))[box_index(held_box(shape, dist, rank))] = entry
                    else:
                        merged.setdefault(key, entry)
            self.local.set_state(name, merged)

    def put_in(self, name: str, target: torch.Tensor, shape: Shape, dist: DistAttr, trains: bool) -> None:
        """Have the optimizer update `target`, from `point_at_targets` on. If the program `trains` it, cut its state."""
        if self.local is None or name not in self.local.targets:
            return
        self._targets[name] = target, not dist.is_whole
        if trains and name not in self.placed:
            self.placed[name] = Placed(shape, dist)
            self._unsettled.append(name)

    def point_at_targets(self) -> None:
        """Hand the optimizer what `put_in` has prepared."""
        if self.local is not None and self._targets:
            self.local.retarget(self._targets)
            self._is_watchful = self.local.has_stand_ins or self.is_spread or self.home is not None
        self._targets, unsettled, self._unsettled = {}, self._unsettled, []
        self._forget_replaced()
        for name in unsettled:
            self._settle(name, ())
        self._note_entries()

    def take_edits(self) -> None:
        """Cut whatever whole state the user has put in since the last step, as `load_state_dict` does."""
        if self._is_watchful and not self._has_same_entries():
            self._forget_replaced()
            known = set(map(id, self._entries))
            for name in self.placed:
                self._settle(name, known)
            self._note_entries()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside, the optimizer holds the model's own parameters and whole state. Collective."""
        assert self.local is not None
        placed = dict(self.placed)
        for name in placed:
            self.take_out(name)
        self._read_sources(onto=self._shards.device if self.home is None else None)
        try:
            with self.local.showing_originals():
                yield
        finally:
            self.placed.update(placed)
            self._forget_replaced()
            for name in placed:
                self._settle(name, ())
            self._note_entries()

    def release(self) -> None:
        """As `gathered`, for good. Collective."""
        if self.local is not None:
            for name in list(self.placed):
                self.take_out(name)
            self._read_sources(onto=self._shards.device)
            self.local.retarget({name: (tensor, False) for name, tensor in self.local.originals.items()})

    def _current_entries(self) -> list[Any]:
        states = chain.from_iterable(state.values() for state in self.local.states()) if self.local else ()
        return list(chain.from_iterable(map(dict.values, filter(dict.__instancecheck__, states))))

    def _has_same_entries(self) -> bool:
        entries = self._current_entries()
        return len(entries) == len(self._entries) and all(map(is_, entries, self._entries))

    def _note_entries(self) -> None:
        self._entries = self._current_entries() if self._is_watchful else []

    def _forget_replaced(self) -> None:
        """Let go of entries that have left the state, so that those which follow them can have their memory."""
        current = set(map(id, self._current_entries()))
        self._entries = [entry for entry in self._entries if id(entry) in current]

    def _settle(self, name: str, known: Any) -> None:
        """Bring each whole entry into the parameter's layout. Those whose ids are `known` already are."""
        assert self.local is not None
        (shape, dist), target, state = self.placed[name], values_of(self.local.targets[name]), self._state(name)
        if not target.numel():
            self.local.set_state(name, {})
            return
        for key, entry in state.items():
            source = _source_of(entry)
            if source is None and (id(entry) in known or not isinstance(entry, torch.Tensor) or _is_shard(entry)):
                continue
            if not is_per_element(key, entry, shape):
                state[key] = self._whole(name, key, source or InMemory(entry))
                continue
            dtype = _updated_in(target.dtype) if entry.dtype.is_floating_point else entry.dtype
            fits = source is None and dist.is_whole and entry.dtype == dtype and entry.is_contiguous()
            if (
                fits
                and (housing := self.local.housing)
                and (entry.device == target.device or housing.home.holds(entry))
            ):
                housing.take_new([{key: entry}])
                continue
            shard = self._shards.own(source or InMemory(entry), dist)
            shard = shard.to(self._shards.device, dtype, copy=not dist.is_whole).contiguous()
            state[key] = self.at_home(shard, is_master=False) if shard.ndim else shard
            if not dist.is_whole:
                seal(state[key], _why_sealed(name, key))

    def _whole(self, name: str, key: str, source: Source) -> torch.Tensor:
        device = "cpu" if self._is_on_host(name, key, source.shape) else self._shards.device
        dtype = torch.float32 if key == "step" and self.group_of(name).get("fused") else source.dtype
        return source.read(whole_box(source.shape)).to(device, dtype, copy=True)

    def _seal_new_entries(self) -> None:
        if self._is_watchful and not self._has_same_entries():
            for name, (shape, dist) in self.placed.items():
                is_shard = not dist.is_whole and self._shards.rank in dist.mesh
                own = local_shape(shape, dist, self._shards.rank) if is_shard else ()
                for key, entry in self._state(name).items() if own else ():
                    if not isinstance(entry, Placeholder) and is_per_element(key, entry, own):
                        seal(entry, _why_sealed(name, key))
            self._note_entries()

    def _read_sources(self, onto: torch.device | None = None) -> None:
        for name in self.local.names() if self.local else ():
            for key, entry in (state := self._state(name)).items():
                if (source := _source_of(entry)) is not None:
                    state[key] = self._whole(name, key, source)
                elif onto is not None and isinstance(entry, torch.Tensor) and entry.ndim:
                    state[key] = entry.to(onto)

    def _before_state_dict(self) -> None:
        if any(not placed.dist.is_whole for placed in self.placed.values()):
            raise MeshpassError(f"The optimizer's state is spread over the ranks.\n  {WHOLE_STATE_REMEDY}")
        self._read_sources()

    def _after_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.is_spread:
            state_dict["param_groups"] = _Incomplete()

    def groups(self) -> list[tuple[list[str], dict[str, Any]]]:
        """Each parameter group, with the names of its parameters."""
        if self.local is None:
            return []
        names = iter(self.local.names())
        return [([next(names) for _ in group["params"]], group) for group in self.local.optimizer.param_groups]

    def group_of(self, name: str) -> dict[str, Any]:
        """The settings that apply to a parameter."""
        return self.local.group_of(name) if self.local else {}


def _updated_in(dtype: torch.dtype) -> torch.dtype:
    """Moments underflow in float16, so such a weight is updated in float32."""
    return torch.float32 if dtype is torch.float16 else dtype


def _source_of(entry: Any) -> Source | None:
    return vars(entry).get("source") if isinstance(entry, Placeholder) else None


def _is_shard(entry: torch.Tensor) -> bool:
    return isinstance(entry, Placeholder)


def _why_sealed(name: str, key: str) -> str:
    return f"The optimizer's {key} of {name} is spread over the ranks, and this is one shard.\n  {WHOLE_STATE_REMEDY}"
