"""`meshpass explain`."""

from __future__ import annotations

import json
import math
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from meshpass.auto import Engine, Plan
from meshpass.builtin.explain.tables import tables
from meshpass.plugin import (
    BATCH_AXIS,
    BatchSizeOption,
    Cluster,
    JobArgument,
    MeshpassError,
    MeshpassWarning,
    ProcessMesh,
    SequenceLengthOption,
    Strategy,
    StrategyError,
    StrategyOption,
    TrainingJob,
    load_job,
    workbench,
)
from meshpass.plugin.tools import share_mesh


def explain(
    job: JobArgument,
    strategy: StrategyOption = None,
    cluster: Annotated[str | None, typer.Option(help="h100, a100, host, or a file. By default host.")] = None,
    ranks: Annotated[
        int | None,
        typer.Option(min=1, help="For a mesh that leaves a size open. By default the cluster's devices, or a node's."),
    ] = None,
    batch_size: BatchSizeOption = None,
    sequence_length: SequenceLengthOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write a page with charts and each pass's IR.")] = None,
) -> None:
    """Show a step's layouts, collectives, memory and estimated time, with no cluster and no weights."""
    if html is not None and (html.is_dir() or not html.parent.is_dir()):
        raise MeshpassError(f"--html is {html}.\n  Name a file in a folder that exists.")
    settings = Strategy(strategy)

    def loaded(samples: int) -> TrainingJob:
        return load_job(
            job, weights=False, batch_size=batch_size, sequence_length=sequence_length, default_batch_size=samples
        )

    # The job's own prints must not spoil the JSON, and the report repeats the compiler's warnings.
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore", MeshpassWarning)
        plan = _plan(settings, loaded, cluster, ranks, record=html is not None)
        facts = plan.to_dict()
    print(json.dumps(facts, indent=1) if as_json else tables(facts, styled=sys.stdout.isatty()))
    if html is not None:
        try:
            html.write_text(plan.to_html(job))
        except OSError as error:
            raise MeshpassError(f"{html} cannot be written: {error.strerror}.\n  Name another file.") from None
        print(f"Wrote {html}.", file=sys.stderr)


def _plan(
    strategy: Strategy, job: Callable[[int], TrainingJob], cluster: str | None, ranks: int | None, record: bool
) -> Plan:
    """A planner that the strategy turns on chooses first, for its own cluster if the command names none."""
    named = None if cluster is None else Cluster.load(cluster, strategy.device)
    mesh = _mesh(strategy, named, ranks)
    loaded = job(share_mesh(mesh, strategy).size(BATCH_AXIS) * strategy.accumulate_steps)
    resolution = workbench(loaded, strategy, len(mesh.ranks), named).resolve()
    described = named or resolution.cluster or Cluster.load("host", strategy.device)
    mesh = resolution.strategy.process_mesh(len(mesh.ranks))
    settings = resolution.strategy.merged({"device": "cpu"})
    settings.mesh = dict(zip(mesh.dim_names, mesh.shape, strict=True))
    engine = Engine(loaded.model, loaded.loss, loaded.optimizer, strategy=settings)
    return engine.plan(loaded.batch, described, record_passes=record)


def _mesh(strategy: Strategy, cluster: Cluster | None, ranks: int | None) -> ProcessMesh:
    """The strategy's mesh. An open size fills `ranks`, the cluster, or the fewest whole nodes."""
    sizes = list((strategy.mesh or {BATCH_AXIS: -1}).values())
    if ranks is None and -1 in sizes:
        cluster = cluster or Cluster.load("host", strategy.device)
        ranks = cluster.size or math.lcm(math.prod(sizes), cluster.devices_per_node)
    mesh = strategy.process_mesh(ranks or 1)
    if ranks not in (None, len(mesh.ranks)):
        raise StrategyError(
            f"--ranks is {ranks}, but the mesh {strategy.mesh} has {len(mesh.ranks)}.\n"
            "  Leave it out, or make one of the sizes -1."
        )
    if cluster is not None:
        cluster.require_room_for(len(mesh.ranks))
    return mesh
