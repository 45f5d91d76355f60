"""The manifest: what a checkpoint holds, and in which files."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import BaseModel, Field, ValidationError, model_validator

from meshpass.distributed.collectives import as_bytes
from meshpass.errors import CheckpointError
from meshpass.layout import Box, Shape, box_shape
from meshpass.state.checkpoint.values import named_dtype

FORMAT = 1
MANIFEST = "manifest.json"
DATA_FOLDER = r"data-[0-9a-f]{16}"

FileName = Annotated[str, Field(pattern=rf"^{DATA_FOLDER}/rank-\d+\.safetensors$")]


def checksum(tensor: torch.Tensor) -> str:
    """The SHA-256 of a contiguous CPU tensor's bytes."""
    return hashlib.sha256(as_bytes(tensor).numpy().data).hexdigest()


class Piece(BaseModel):
    """A box of a tensor, under `key` in a file."""

    file: FileName
    key: str
    box: Box
    sha256: str


class StoredTensor(BaseModel):
    """A whole tensor, as pieces that tile it."""

    shape: Shape
    dtype: str
    pieces: list[Piece]

    @model_validator(mode="after")
    def _check(self) -> Self:
        named_dtype(self.dtype)
        for piece in self.pieces:
            dims = zip(piece.box, self.shape, strict=True)
            if not all(0 <= start < stop <= size for runs, size in dims for start, stop in runs):
                raise ValueError("a piece lies outside the tensor")
        if sum(math.prod(box_shape(piece.box)) for piece in self.pieces) != math.prod(self.shape):
            raise ValueError("the pieces do not fill the tensor")
        return self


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
    """Fields typed `Any` hold the JSON of `values.encode`."""

    files: dict[FileName, int]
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
        if document["format"] != FORMAT:
            raise CheckpointError(
                f"{file} has format {document['format']}, and this Meshpass reads format {FORMAT}.\n  Upgrade Meshpass."
            )
        if _checksum_of(document["contents"]) != document["sha256"]:
            raise ValueError("its checksum does not match")
        return Manifest.model_validate(document["contents"])
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"{type(error).__name__}: {error}"
    raise damaged(file, cause)


def damaged(file: Path, cause: str) -> CheckpointError:
    """The error for a file that is not as it was written."""
    return CheckpointError(f"{file} is damaged ({cause}).\n  Restore it from a copy, or load another checkpoint.")
