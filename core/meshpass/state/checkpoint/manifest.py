"""The manifest: what a checkpoint holds, and in which files."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import BaseModel, Field, ValidationError, model_validator

from meshpass.distributed.collectives import as_bytes
from meshpass.errors import CheckpointError
from meshpass.layout import Box, Shape, box_shape
from meshpass.state.checkpoint.format_1 import migrated
from meshpass.state.checkpoint.values import named_dtype

FORMAT = 2
MANIFEST = "manifest.json"
DATA_FOLDER = r"data-[0-9a-f]{16}"

FileName = Annotated[str, Field(pattern=rf"^{DATA_FOLDER}/rank-\d+\.safetensors$")]


def checksum(tensor: torch.Tensor) -> str:
    """The SHA-256 of a contiguous CPU tensor's bytes."""
    return hashlib.sha256(as_bytes(tensor).numpy().data).hexdigest()


class NewerFormatError(CheckpointError):
    """The checkpoint is not damaged, so an older one is no substitute."""


def file_name(data: str, rank: int) -> str:
    """Where, inside a checkpoint, a rank's pieces are."""
    return f"{data}/rank-{rank:05}.safetensors"


class Tiling(BaseModel):
    """Boxes that fill a shape, each with the ranks that held it. Tensors that were laid out alike share one."""

    shape: Shape
    boxes: list[tuple[Box, Annotated[list[int], Field(min_length=1)]]]

    @model_validator(mode="after")
    def _check(self) -> Self:
        for box, _ in self.boxes:
            dims = zip(box, self.shape, strict=True)
            if not all(0 <= start < stop <= size for runs, size in dims for start, stop in runs):
                raise ValueError("a piece lies outside the tensor")
        if sum(math.prod(box_shape(box)) for box, _ in self.boxes) != math.prod(self.shape):
            raise ValueError("the pieces do not fill the tensor")
        return self

    @cached_property
    def _by_rank(self) -> dict[int, tuple[Box, list[int]]]:
        return {rank: (box, holders) for box, holders in self.boxes for rank in holders}

    def written_by(self, rank: int, turn: int) -> Box | None:
        """The box that a rank writes of a tensor with this turn, if any."""
        box, holders = self._by_rank.get(rank, (None, [None]))
        return box if holders[turn % len(holders)] == rank else None


class StoredTensor(BaseModel):
    """A whole tensor. Each box of its tiling is under `key`, in the file of the holder whose `turn` it was."""

    shape: Shape
    dtype: str
    key: str
    tiling: Annotated[int, Field(ge=0)]
    turn: int

    @model_validator(mode="after")
    def _check(self) -> Self:
        named_dtype(self.dtype)
        return self


class Origin(BaseModel):
    """What wrote a checkpoint. Loading does not depend on it."""

    time: str
    ranks: int
    mesh: dict[str, int]
    strategy: dict[str, Any]
    versions: dict[str, str]


class StoredWeight(StoredTensor):
    """A tensor of the model, in its best precision. `keys` are its names in the model's state dict."""

    model_dtype: str
    keys: list[str]


class StoredOptimizer(BaseModel):
    """The state of each parameter is split into its tensors and its other entries.

    `own` is the rest of the state dict of a class that defines its own.
    """

    kind: str
    groups: list[tuple[list[str], Any]]
    tensors: dict[str, dict[str, StoredTensor]]
    others: dict[str, dict[str, Any]]
    own: Any = None


class StoredAdapter(BaseModel):
    """A peft model's configuration, and the state-dict key behind each key of its file, if each has one."""

    config_json: str
    keys: dict[str, str] | None


class Manifest(BaseModel):
    """Fields typed `Any` hold the JSON of `values.encode`. Only format 1 has `checksums` here, by file and key."""

    format: int = Field(FORMAT, exclude=True)
    checksums: dict[str, dict[str, str]] = Field({}, exclude=True)
    data: Annotated[str, Field(pattern=f"^{DATA_FOLDER}$")]
    files: dict[FileName, int]
    tilings: list[Tiling]
    origin: Origin | None = None
    model: dict[str, StoredWeight]
    trainable_only: bool
    model_config_json: str | None
    model_class: str | None = None
    plugins: dict[str, StoredTensor]
    optimizer: StoredOptimizer | None
    scheduler: tuple[str, Any] | None
    seed: int
    steps: int
    loop: Any
    extra: Any
    extra_state: dict[str, Any] = {}
    adapter: StoredAdapter | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, stored in self.stored_tensors(True):
            if stored.tiling >= len(self.tilings) or self.tilings[stored.tiling].shape != stored.shape:
                raise ValueError(f"no tiling has the shape of {name}")
        return self

    def file_of(self, rank: int) -> str:
        """The name of the file that a rank wrote."""
        return file_name(self.data, rank)

    def stored_tensors(self, with_optimizer: bool) -> Iterator[tuple[str, StoredTensor]]:
        """Every tensor, with a name for messages."""
        yield from self.model.items()
        yield from self.plugins.items()
        for name, entries in self.optimizer.tensors.items() if self.optimizer and with_optimizer else ():
            yield from ((f"{key} of {name}", stored) for key, stored in entries.items())

    def to_text(self) -> str:
        """The file's contents, with the format and a checksum around the fields."""
        contents = self.model_dump(mode="json")
        return json.dumps({"format": FORMAT, "sha256": _checksum_of(contents), "contents": contents})


def _checksum_of(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def holds_checkpoint(folder: Any) -> bool:
    """Whether a save into `folder` has ever been completed."""
    return Path(folder, MANIFEST).is_file()


def read_manifest(folder: Path) -> Manifest:
    """The manifest of a checkpoint, checked against its own checksum."""
    file = folder / MANIFEST
    if not holds_checkpoint(folder) and (folder / ".metadata").is_file():
        raise CheckpointError(
            f"{folder} is in torch.distributed.checkpoint's format, which is pickled.\n"
            "  If you trust it, convert it with `meshpass import`, and pass the result as weights=."
        )
    if not holds_checkpoint(folder):
        raise CheckpointError(f"{file} is missing.\n  Pass a folder that engine.save has written.")
    try:
        document = json.loads(file.read_bytes())
        if document["format"] not in (1, FORMAT):
            raise NewerFormatError(
                f"{file} has format {document['format']}, and this Meshpass reads up to {FORMAT}.\n  Upgrade Meshpass."
            )
        if _checksum_of(document["contents"]) != document["sha256"]:
            raise ValueError("its checksum does not match")
        contents = migrated(document["contents"]) if document["format"] == 1 else document["contents"]
        return Manifest.model_validate(contents | {"format": document["format"]})
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"{type(error).__name__}: {error}"
    raise damaged(file, cause)


def damaged(file: Path, cause: str) -> CheckpointError:
    """The error for a file that is not as it was written."""
    return CheckpointError(f"{file} is damaged ({cause}).\n  Restore it from a copy, or load another checkpoint.")
