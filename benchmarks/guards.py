"""What the guards on Python state cost, as a share of a step of the `overhead` workload."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

from decoder import WORKLOADS, make_batch, token_loss
from harness import RANKS, make_model, make_optimizer

from meshpass import auto


def _median_seconds(action: Callable[[], object], between: Callable[[], object], count: int = 30) -> float:
    taken = []
    for _ in range(count):
        between()
        start = time.perf_counter()
        action()
        taken.append(time.perf_counter() - start)
    return statistics.median(taken)


def measure(name: str) -> tuple[float, float]:
    """The seconds of a step, and of its guards just after another step, when the caches are as cold as in training."""
    model, batch = make_model(WORKLOADS[name]), make_batch(WORKLOADS[name])
    engine = auto.Engine(model, token_loss, make_optimizer(model.parameters()))
    engine.step(batch)
    ((guards,),) = (running.guards for running in engine._stepper.plans)
    return _median_seconds(lambda: engine.step(batch), lambda: None), _median_seconds(
        guards.hold, lambda: engine.step(batch)
    )


if __name__ == "__main__":
    step, guards = auto.launch(measure, RANKS, ["overhead"])[0]
    print(f"overhead: the guards take {guards * 1e6:.0f} us of a step of {step * 1e3:.1f} ms, or {guards / step:.1%}")
