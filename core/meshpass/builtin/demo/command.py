"""`meshpass demo`."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table

from meshpass import auto
from meshpass.builtin.demo.model import batches, continue_text, make_job, next_token_loss
from meshpass.builtin.verify.verifier import default_ranks

_TOLERANCE = 0.02
"""Rounding differs between the two runs and training amplifies it; a wrong step differs by far more."""

_AXES = {"mpu": "mp", "pipeline": "pp"}
"""The mesh axis that each of these strategy sections works along."""


def demo(
    ranks: Annotated[
        int | None, typer.Option(min=1, help="Local ranks. By default one a GPU, or on CPUs two along each axis.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Updates to train for.")] = 300,
    strategy: Annotated[Path | None, typer.Option(help="A strategy file, in place of all installed plugins.")] = None,
) -> None:
    """Train a small GPT on local ranks with the installed plugins, and compare it with plain PyTorch."""
    console, chosen = Console(highlight=False, markup=False), auto.Strategy(strategy)
    ranks = ranks or torch.cuda.device_count() or None
    if strategy is None:
        chosen = auto.Strategy(_all_together(chosen.registry.sections, ranks))
    ranks = ranks or default_ranks(chosen)
    plugins = ", ".join(chosen.registry.plugins) or "none"
    console.print(f"A small GPT learns Python's help text on {ranks} ranks. Plugins: {plugins}.")
    console.print(f"{chosen}\n", soft_wrap=True)
    ours, sample, device = auto.launch(_train, ranks, (chosen, steps))[0]
    plain = _train_plainly(steps, chosen.max_grad_norm, device, console)
    table = Table("step", "Meshpass", "plain PyTorch", "difference", title="Loss", title_justify="left", box=None)
    for step in sorted({round(i * (steps - 1) / 6) for i in range(7)}):
        table.add_row(str(step + 1), f"{ours[step]:.4f}", f"{plain[step]:.4f}", f"{abs(ours[step] - plain[step]):.0e}")
    console.print("", table, f"\nIt now writes: {sample}")
    if not abs(ours[-1] - plain[-1]) <= _TOLERANCE * plain[-1]:
        console.print(f"The last losses differ by more than {_TOLERANCE:.0%}.")
        raise typer.Exit(1)


def _all_together(installed: Collection[str], ranks: int | None) -> dict[str, Any]:
    """A strategy with every installed section that `ranks` leaves room for. Each axis takes a factor of two."""
    mesh, settings = {"dp": ranks or 2}, dict[str, Any]()
    for section, axis in _AXES.items():
        if section in installed and (ranks is None or mesh["dp"] % 2 == 0):
            mesh["dp"] //= 2 if ranks else 1
            mesh[axis], settings[section] = 2, {}
    settings |= {section: {} for section in ("amp", "recompute") if section in installed}
    if "sharding" in installed and mesh["dp"] > 1:
        settings["sharding"] = {"stage": 1}
    outermost_first = {axis: mesh[axis] for axis in ("pp", "dp", "mp") if axis in mesh}
    return {"mesh": outermost_first, "accumulate_steps": mesh.get("pp", 1), **settings}


def _train(strategy: auto.Strategy, steps: int) -> tuple[list[float], str, str]:
    model, optimizer = make_job()
    engine = auto.Engine(model, next_token_loss, optimizer, strategy=strategy)
    first = torch.distributed.get_rank() == 0
    console, data = Console(highlight=False, markup=False, quiet=not first), list(batches(steps))
    losses = [engine.step(data[0])]
    console.print(str(engine.plan(data[0])), "", sep="\n", soft_wrap=True)
    losses += [engine.step(batch) for batch in track(data[1:], "Meshpass     ", console=console, disable=not first)]
    with engine.gathered():
        sample = continue_text(model, "The class ", 120) if first else ""
    return [loss.item() for loss in losses], sample, losses[0].device.type


def _train_plainly(steps: int, max_grad_norm: float | None, device: str, console: Console) -> list[float]:
    (model, optimizer), losses = make_job(device), []
    for tokens, targets in track(batches(steps), "plain PyTorch", total=steps, console=console):
        optimizer.zero_grad()
        loss = next_token_loss(model(tokens.to(device)), targets.to(device))
        loss.backward()
        if max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        losses.append(loss.item())
    return losses
