"""`meshpass export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from meshpass.builtin.export.weights import export_weights


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A folder that engine.save or fit wrote.")],
    output: Annotated[Path, typer.Argument(help="A .safetensors file, or a folder for from_pretrained.")],
) -> None:
    """Merge a checkpoint's weights into one plain safetensors state dict."""
    typer.echo(f"Wrote {export_weights(checkpoint, output)}")
