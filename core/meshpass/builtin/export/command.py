"""`meshpass export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from meshpass.builtin.export.weights import export_weights


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A folder that engine.save or fit wrote.")],
    output: Annotated[Path, typer.Argument(help="A .safetensors file, or a folder for from_pretrained.")],
    weights: Annotated[
        str | None, typer.Option(help="What a plugin keeps in place of the weights, such as ema.")
    ] = None,
    max_shard_size: Annotated[str, typer.Option(help="Of each file of a transformers model's folder.")] = "5GB",
) -> None:
    """Merge a checkpoint's weights into a plain safetensors state dict."""
    typer.echo(f"Wrote {export_weights(checkpoint, output, weights, max_shard_size)}")
