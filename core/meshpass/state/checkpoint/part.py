"""One rank's file of a checkpoint, and the little that it tells the others about it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from meshpass.errors import CheckpointError
from meshpass.layout import DistAttr, Shape
from meshpass.state.checkpoint.folder import flush, note_not_finite, save_tensors, writing
from meshpass.state.checkpoint.manifest import Tiling, checksum, file_name
from meshpass.state.checkpoint.reader import FILE_KEY
from meshpass.state.checkpoint.values import dtype_name
from meshpass.state.shards import Shards
from meshpass.state.sources import Source

Address = tuple[str, ...]
"""Where a tensor goes in the manifest, such as `("optimizer", "head.weight", "exp_avg")`."""


class Held(NamedTuple):
    """A rank's shard of a tensor, a whole one that is yet unread, or an encoded value.

    Attributes:
        turn: picks which of the ranks that hold a piece writes it.
        must_be: what its elements are, unless the run is ruined.
    """

    address: Address
    value: Any
    shape: Shape
    dist: DistAttr
    turn: int
    must_be: Literal["finite", "a number"] | None = None


class Report(NamedTuple):
    """Only a tensor's first holder describes it, so all the reports together grow with tensors plus ranks."""

    tensors: dict[Address, dict[str, Any]]
    others: dict[Address, Any]
    tilings: list[Tiling]
    elements: int


@lru_cache(maxsize=1024)
def tiling_of(shape: Shape, dist: DistAttr) -> Tiling:
    """The pieces of a tensor in this layout."""
    return Tiling(shape=shape, boxes=list(Shards.holders(shape, dist).items()))


class Part:
    """The pieces that it is this rank's turn to write."""

    def __init__(self, rank: int, helds: Iterable[Held]) -> None:
        self._rank = rank
        self.pieces: dict[str, torch.Tensor] = {}
        self._watched: dict[str, Held] = {}
        tensors, others, tilings = {}, {}, dict[tuple[Shape, DistAttr], int]()
        for held in helds:
            if not isinstance(held.value, torch.Tensor | Source):
                others[held.address] = held.value
                continue
            key, tiling = "/".join(held.address), tiling_of(held.shape, held.dist)
            if rank == (tiling.boxes[0][1] if tiling.boxes else held.dist.mesh.ranks)[0]:
                number = tilings.setdefault((held.shape, held.dist), len(tilings))
                described = {"shape": held.shape, "dtype": dtype_name(held.value.dtype), "key": key}
                tensors[held.address] = described | {"tiling": number, "turn": held.turn}
            if (box := tiling.written_by(rank, held.turn)) is not None:
                self.pieces[key] = held.value.read(box) if isinstance(held.value, Source) else held.value.detach()
                self._watched[key] = held._replace(value=None)
        elements = sum(piece.numel() for piece in self.pieces.values())
        self.report = Report(tensors, others, [tiling_of(*layout) for layout in tilings], elements)

    def copy_into(self, staging: dict[str, torch.Tensor], may_pin: bool) -> None:
        """Leave the tensors free to change. `staging` has the last save's buffers: fresh memory is much slower."""
        for key in staging.keys() - self.pieces.keys():
            del staging[key]
        for key, piece in self.pieces.items():
            if key not in staging or (staging[key].shape, staging[key].dtype) != (piece.shape, piece.dtype):
                pinned = may_pin and piece.is_cuda
                staging[key] = torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=pinned)
            staging[key].copy_(piece, non_blocking=True)
        for device in {piece.device for piece in self.pieces.values() if piece.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        self.pieces = dict(staging)

    def write(self, data: Path) -> None:
        """The file gets its name once it is whole."""
        if not self.pieces:
            return
        name = file_name(data.name, self._rank)
        path, pieces = data.parent / name, {key: _alone_on_host(piece) for key, piece in self.pieces.items()}
        with writing(path):
            if ruined := next((held for key, held in self._watched.items() if _is_ruined(pieces[key], held)), None):
                _, tensor, *entry = ruined.address
                note_not_finite(data, self._rank, f"The optimizer's {entry[0]} of {tensor}" if entry else tensor)
            draft = path.with_suffix(".partial")
            save_tensors(pieces, draft, {FILE_KEY: name} | {key: checksum(piece) for key, piece in pieces.items()})
            flush(draft)
            os.replace(draft, path)


def _alone_on_host(piece: torch.Tensor) -> torch.Tensor:
    """safetensors refuses tensors that share memory, as views of one buffer do."""
    piece = piece.cpu().contiguous()
    return piece if piece.nbytes == piece.untyped_storage().nbytes() else piece.clone()


def _is_ruined(piece: torch.Tensor, held: Held) -> bool:
    if held.must_be is None or not (piece.is_floating_point() or piece.is_complex()):
        return False
    if piece.is_complex() or piece.itemsize == 1:
        piece = torch.view_as_real(piece) if piece.is_complex() else piece.float()
    extremes = torch.stack(piece.aminmax())  # One pass and no mask; both are NaN if any element is.
    return bool(extremes.isnan().any() if held.must_be == "a number" else not extremes.isfinite().all())


def index_of(reports: Sequence[Report]) -> tuple[dict[str, Any], list[Tiling]]:
    """The tensors by the parts of their addresses, with the encoded values under `others`; and their tilings."""
    tree: dict[str, Any] = {"model": {}, "plugins": {}, "optimizer": {}, "others": {}}
    tilings: list[Tiling] = []
    elements = 0
    for report in reports:
        for (*path, last), stored in report.tensors.items():
            branch = tree
            for step in path:
                branch = branch.setdefault(step, {})
            branch[last] = stored | {"tiling": len(tilings) + stored["tiling"]}
            elements += math.prod(stored["shape"])
        for (_, name, key), value in report.others.items():
            tree["others"].setdefault(name, {})[key] = value
        tilings += report.tilings
    if elements != sum(report.elements for report in reports):
        raise CheckpointError(
            "The ranks' shards do not add up to whole tensors, so nothing was saved.\n"
            "  If the script edits the optimizer's state, have it do so on every rank."
        )
    return tree, tilings
