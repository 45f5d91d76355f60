"""`meshpass inspect`."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from meshpass.plugin.tools import Reader, kept_in

_UNKNOWN = "not recorded in format 1"


def inspect(
    checkpoint: Annotated[Path, typer.Argument(help="A folder that engine.save or fit wrote.")],
    verify: Annotated[bool, typer.Option("--verify", help="Also read every tensor, and check its checksum.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a checkpoint's step and contents, and the strategy and versions that wrote it."""
    reader = Reader(checkpoint)
    if verify:
        reader.verify(with_optimizer=True)
    facts = _facts(reader) | ({"verified": True} if verify else {})
    typer.echo(json.dumps(facts, indent=2) if as_json else yaml.safe_dump(facts, sort_keys=False).rstrip())


def _facts(reader: Reader) -> dict[str, Any]:
    manifest = reader.manifest
    elements = sum(math.prod(stored.shape) for stored in manifest.model.values())
    model = {"class": manifest.model_class} if manifest.model_class else {}
    return {
        "format": manifest.format,
        "steps": manifest.steps,
        **({} if reader.loop is None else {"epochs": reader.loop["epoch"]}),
        "model": model | {"tensors": len(manifest.model), "elements": elements},
        "trainable_only": manifest.trainable_only,
        "optimizer": manifest.optimizer and manifest.optimizer.kind,
        "scheduler": manifest.scheduler and manifest.scheduler[0],
        "files": len(manifest.files),
        "bytes": sum(manifest.files.values()),
        **(manifest.origin.model_dump() if manifest.origin else {"strategy": _UNKNOWN, "versions": _UNKNOWN}),
        "kept": [folder.name for folder in kept_in(reader.folder)],
    }
