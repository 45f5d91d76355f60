"""The typer parameters that every command on a job shares."""

from pathlib import Path
from typing import Annotated

import typer

JobArgument = Annotated[
    str,
    typer.Argument(
        help="FILE:FUNCTION, returning model, loss, optimizer and a batch; or a transformers name, folder or config.",
        show_default=False,
    ),
]
StrategyOption = Annotated[Path | None, typer.Option(help="A strategy file, in YAML, TOML or JSON.")]
BatchSizeOption = Annotated[
    int | None, typer.Option(min=1, help="Samples in the global batch. A function's own batch is repeated or cut.")
]
SequenceLengthOption = Annotated[int | None, typer.Option(min=2, help="Tokens in a sample, for a transformers model.")]
