"""What the user's optimizer keeps and does for each parameter, found by letting a copy update a small one."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch

from meshpass._torch import TorchDispatchMode, tree_leaves
from meshpass.cost.cluster import Cluster
from meshpass.hooks import StateHome, masters_of, steps_in_parts
from meshpass.ir import Op, RankProgram

_PROBE_SHAPE = (64, 64)
_PYTHON_CALLS = 4
"""The optimizer's own Python for one parameter takes about as long as this many kernel calls."""


@dataclass(frozen=True)
class OptimizerCost:
    """In tensors of a parameter's size. The defaults are fused Adam's.

    Attributes:
        state: those that it keeps.
        passes: those that an update reads or writes.
        calls: kernels for one parameter, where they are not batched.
        home: where the state and the master weights lie, if not in the device's memory.
        in_parts: it can update some of the parameters at a time.
    """

    state: float = 2
    passes: float = 7
    calls: int = 1
    fused: bool = True
    foreach: bool | None = None
    home: StateHome | None = None
    in_parts: bool = True

    def housed(self, home: StateHome | None, optimizer: torch.optim.Optimizer | None) -> OptimizerCost:
        """The cost with the state in a plugin's home."""
        members = getattr(optimizer, "members", [optimizer]) if optimizer else ()
        return replace(self, home=home if home and home.is_apart else None, in_parts=all(map(steps_in_parts, members)))

    def masters_at_home(self, program: RankProgram) -> set[str]:
        """The program's states that take none of the device's memory."""
        return masters_of(program) if self.home else set()

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer | None) -> OptimizerCost | None:
        """The cost under the settings of its largest group, or None if a copy of it cannot take a step."""
        if optimizer is None:
            return cls()
        members: list[torch.optim.Optimizer] = getattr(optimizer, "members", [optimizer])
        optimizer = max(members, key=lambda one: sum(p.numel() for group in one.param_groups for p in group["params"]))
        group = max(optimizer.param_groups, key=lambda group: len(group["params"]))
        try:
            with torch.device("cpu"), torch.random.fork_rng([]):
                return cls._probe(optimizer, group)
        except Exception:  # Any class may come here, and fail in its own way.
            return None

    @classmethod
    def _probe(cls, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> OptimizerCost:
        parameter = torch.nn.Parameter(torch.ones(_PROBE_SHAPE))
        parameter.grad = torch.ones(_PROBE_SHAPE)
        # A copy has none of the hooks, nor the `step` that a scheduler wraps.
        probe = copy.copy(optimizer)
        settings = {key: value.item() if torch.is_tensor(value) else value for key, value in group.items()}
        probe.param_groups = [
            {**settings, "params": [parameter], "foreach": False, "fused": False, "capturable": False}
        ]
        probe.state = defaultdict(dict)
        probe.step()
        with _Counter() as counted:  # type: ignore[no-untyped-call]
            probe.step()
        state = _probe_sized(probe.state[parameter])
        if group.get("fused"):
            return cls(state, 3 + 2 * state)
        return cls(state, counted.passes, counted.calls, False, group.get("foreach"))

    def state_bytes(self, update: Op, rank: int) -> int:
        """What the optimizer keeps for a rank's parameters. Float16 ones are updated in float32."""
        return round(self.state * sum(_sizes(update, rank)))

    def scratch_bytes(self, update: Op, program: RankProgram, cluster: Cluster) -> int:
        """An update's temporaries, such as Adam's denominator, widened float16 tensors and state that is fetched."""
        sizes = _sizes(update, program.rank)
        everything = [size for op in program.find("update") for size in _sizes(op, program.rank)]
        at_a_time = sum(sizes if self.in_parts else everything)
        if self.home and self.in_parts:
            at_a_time = min(at_a_time, self.home.part_bytes(sum(everything)) + max(sizes, default=0))
        narrow = sum(n for n, v in zip(sizes, update["parameters"], strict=True) if v.dtype is torch.float16)
        held = 2 * min(narrow, at_a_time) + round(self.state * at_a_time) * bool(self.home and cluster.device != "cpu")
        if self.fused or self.state < 2:
            return held
        return held + (at_a_time if self._is_batched(cluster) else 2 * max(sizes, default=0))

    def seconds(self, update: Op, rank: int, cluster: Cluster) -> tuple[float, float]:
        """The host's time and the device's."""
        sizes = _sizes(update, rank)
        calls = _PYTHON_CALLS + (0 if self._is_batched(cluster) else 2 * self.calls)
        passes = self.passes + (2 if update["scale"] else 0)
        return len(sizes) * calls * cluster.call_overhead, cluster.device_seconds(0, passes * sum(sizes), torch.float32)

    def _is_batched(self, cluster: Cluster) -> bool:
        return self.fused or (cluster.device != "cpu" if self.foreach is None else self.foreach)


def _sizes(update: Op, rank: int) -> list[int]:
    return [
        math.prod(value.local_shape(rank)) * (4 if value.dtype is torch.float16 else value.tensor_dtype.itemsize)
        for value in update["parameters"]
    ]


def _probe_sized(item: Any) -> float:
    """The tensors in `item`, in units of the probe's parameter, without counters and factored moments."""
    whole = math.prod(_PROBE_SHAPE)
    return sum(t.nbytes for t in tree_leaves(item) if torch.is_tensor(t) and t.numel() >= whole // 2) / (4 * whole)


class _Counter(TorchDispatchMode):
    calls, passes = 0, 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **(kwargs or {}))
        self.calls += 1
        self.passes += 0 if func.is_view else _probe_sized((args, returned))
        return returned
