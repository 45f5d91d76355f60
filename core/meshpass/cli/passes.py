"""`meshpass passes`."""

from __future__ import annotations

from meshpass.codegen.kernel_passes import kernel_passes_of
from meshpass.compiler.pass_runner import offered_passes
from meshpass.engine.jobs import StrategyOption
from meshpass.hooks import POINTS, Strategy
from meshpass.hooks.passes import order_with_points, turn_of


def passes(strategy: StrategyOption = None) -> None:
    """List the passes that a strategy turns on, in the order in which they run, and the points between them."""
    chosen = Strategy(strategy)
    rows: dict[str, list[tuple[str, str]]] = {turn: [] for turn in POINTS}
    for step in order_with_points(offered_passes(chosen)):
        if isinstance(step, str):
            turn = next(turn for turn, points in POINTS.items() if step in points)
            rows[turn].append((f"[{step}]", POINTS[turn][step]))
        else:
            rows[turn_of(step[1])].append((step[1].name, f"from {step[0]}"))
    rows["kernel"] = [(one.name, f"from {plugin}") for plugin, one in kernel_passes_of(chosen)]
    for turn, listed in rows.items():
        print(f"{turn}:", *(f"  {name:<24}{note}" for name, note in listed), sep="\n")
