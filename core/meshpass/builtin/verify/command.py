"""`meshpass verify`."""

from __future__ import annotations

from typing import Annotated

import typer

from meshpass.builtin.verify import verifier
from meshpass.builtin.verify.verifier import default_ranks
from meshpass.plugin import (
    BATCH_AXIS,
    BatchSizeOption,
    JobArgument,
    SequenceLengthOption,
    Strategy,
    StrategyOption,
    load_job,
)
from meshpass.plugin.tools import share_mesh


def verify(
    job: JobArgument,
    strategy: StrategyOption = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="For a mesh that leaves its size open.")] = None,
    batch_size: BatchSizeOption = None,
    sequence_length: SequenceLengthOption = None,
) -> None:
    """Run a strategy on simulated ranks and compare it with plain PyTorch. Exits with 1 if they differ."""
    chosen = Strategy(strategy)
    shares = (
        share_mesh(chosen.process_mesh(ranks or default_ranks(chosen)), chosen).size(BATCH_AXIS)
        * chosen.accumulate_steps
    )
    loaded = load_job(job, batch_size=batch_size, sequence_length=sequence_length, default_batch_size=max(shares, 2))
    report = verifier.verify(*loaded, chosen, ranks=ranks)
    typer.echo(report)
    raise typer.Exit(0 if report.ok else 1)
