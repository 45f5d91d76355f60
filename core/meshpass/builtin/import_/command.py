"""`meshpass import`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer


def import_(
    checkpoint: Annotated[Path, typer.Argument(help="A torch.distributed.checkpoint folder that you trust.")],
    output: Annotated[Path, typer.Argument(help="A .safetensors file, or a folder, for an Engine's weights=.")],
    key: Annotated[str | None, typer.Option(help="Where the model's state dict is in it, such as app.model.")] = None,
) -> None:
    """Convert the weights of an FSDP2 job. That format is pickled, so reading it can run code."""
    from meshpass.builtin.import_.weights import import_weights

    typer.echo(f"Wrote {import_weights(checkpoint, output, key)}")
