"""A cluster as a handful of rates, and what computing and communicating take on it."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import ConfigDict, Field, ValidationError

from meshpass.cost.host import measured_host
from meshpass.errors import StrategyError, suggest
from meshpass.hooks import ByteSize
from meshpass.hooks.section import Options
from meshpass.hooks.strategy_file import read_strategy_file

_Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Seconds = Annotated[float, Field(ge=0, lt=1)]

# From NVIDIA's data sheets for the SXM parts in a DGX node: dense rates without TF32, links in one direction.
# The data sheets give no efficiency, latency or host time, so those keep the defaults.
_PRESETS: dict[str, dict[str, Any]] = {
    "h100": {
        "memory": "80GB",
        "float32_flops": 67e12,
        "half_flops": 989e12,
        "memory_bandwidth": 3.35e12,
        "node_bandwidth": 450e9,
        "network_bandwidth": 50e9,
    },
    "a100": {
        "memory": "80GB",
        "float32_flops": 19.5e12,
        "half_flops": 312e12,
        "memory_bandwidth": 2.039e12,
        "node_bandwidth": 300e9,
        "network_bandwidth": 25e9,
    },
}
_NAMES = (*_PRESETS, "host")
_CALLS_PER_MESSAGE = {"cuda": 5, "cpu": 30}


class Cluster(Options):
    """Nodes of equal devices. Ranks fill them in order. Rates are per device and second, links in one direction."""

    model_config = ConfigDict(frozen=True)
    name = "cluster"

    title: str = "custom"
    """What reports call it."""
    device: Literal["cuda", "cpu"] = "cuda"
    """A GPU runs beside its host and its links. A CPU rank does the work of all three itself."""
    devices_per_node: Annotated[int, Field(ge=1)] = 8
    nodes: Annotated[int, Field(ge=1)] | None = None
    """By default, as many as the mesh needs."""
    memory: Annotated[ByteSize, Field(gt=0)]
    """Of one device: bytes, or text such as `80GB`."""
    float32_flops: _Rate
    half_flops: _Rate
    """For bfloat16 and float16 matrix kernels."""
    memory_bandwidth: _Rate
    node_bandwidth: _Rate
    """Bytes a second to the other devices of the node."""
    network_bandwidth: _Rate
    """Bytes a second to other nodes."""
    efficiency: Annotated[float, Field(gt=0, le=1)] = 0.7
    """The share of each of those rates that is reached."""
    node_latency: _Seconds = 5e-6
    network_latency: _Seconds = 15e-6
    call_overhead: _Seconds = 6e-6
    """The host's seconds for each kernel."""

    @classmethod
    def load(cls, given: ClusterLike = "host", device: torch.device | str | None = None) -> Cluster:
        """A preset (`h100`, `a100`, `host`), a YAML, TOML or JSON file, or a mapping, which may name a `preset`.

        `host` is measured on first use: its GPUs if it has any, unless `device` is the CPU.
        """
        if isinstance(given, Cluster):
            return given
        if isinstance(given, str) and not Path(given).suffix:
            return cls.load({"preset": given}, device)
        if isinstance(given, str | os.PathLike):
            settings = read_strategy_file(given, if_empty=None)
            try:
                return cls.load({"title": Path(given).name, **settings}, device)
            except StrategyError as error:
                raise StrategyError(f"{os.fspath(given)}: {error}") from None
        if not isinstance(given, Mapping):
            raise StrategyError(f"{given!r} is not a cluster.\n  Pass one of {', '.join(_NAMES)}, a file or a mapping.")
        settings = dict(given)
        if "preset" not in settings:
            return cls.read(settings)
        preset = str(settings.pop("preset")).lower()
        if preset not in _NAMES:
            raise StrategyError(f"There is no cluster preset {preset!r}.\n  {suggest(preset, _NAMES)}")
        kind = settings.get("device") or (device and torch.device(device).type)
        return cls.read({"title": preset, **(_PRESETS.get(preset) or measured_host(str(kind).lower())), **settings})

    @classmethod
    def _explain(cls, error: ValidationError) -> StrategyError:
        keys = {
            kind: [str(problem["loc"][0]) for problem in error.errors() if problem["type"] == kind]
            for kind in ("extra_forbidden", "missing")
        }
        if unknown := keys["extra_forbidden"]:
            remedy = suggest(unknown[0], ["preset", *cls.model_fields])
            return StrategyError(f"A cluster has no key {unknown[0]!r}.\n  {remedy}")
        if missing := keys["missing"]:
            return StrategyError(
                f"The cluster lacks {', '.join(missing)}.\n  Add those, or start from a `preset`: {', '.join(_NAMES)}."
            )
        return super()._explain(error)

    @property
    def size(self) -> int | None:
        """The number of devices, if the description gives the number of nodes."""
        return self.nodes and self.nodes * self.devices_per_node

    @property
    def message_overhead(self) -> float:
        """The host's seconds for starting a message and waiting for it."""
        return _CALLS_PER_MESSAGE[self.device] * self.call_overhead

    def require_room_for(self, ranks: int) -> None:
        """Refuse a mesh of more ranks than the cluster has devices."""
        if self.size is not None and ranks > self.size:
            raise StrategyError(
                f"The mesh has {ranks} ranks, but the cluster has {self.size} devices.\n"
                "  Shrink the mesh, or raise the cluster's `nodes` or leave it out."
            )

    def device_seconds(self, flops: float, nbytes: float, dtype: torch.dtype) -> float:
        """The time of a kernel that does `flops` of matrix arithmetic and moves `nbytes`, less `call_overhead`."""
        rate = self.half_flops if dtype.itemsize < 4 else self.float32_flops * 4 / dtype.itemsize
        arithmetic, traffic = flops / rate, nbytes / self.memory_bandwidth
        if self.device != "cpu":
            return max(arithmetic, traffic) / self.efficiency
        # A core does one thing after the other, and its matrix kernels first copy their operands into panels.
        return (arithmetic + traffic * (2 if flops else 1)) / self.efficiency

    def allocation_seconds(self, nbytes: float) -> float:
        """What a new tensor costs beyond writing it. A GPU's allocator keeps its pages, and a CPU's gives them back."""
        return self.device_seconds(0, 3 * nbytes, torch.float32) if self.device == "cpu" else 0.0

    def crosses_nodes(self, ranks: Sequence[int]) -> bool:
        """Whether these ranks lie on more than one node."""
        return min(ranks) // self.devices_per_node != max(ranks) // self.devices_per_node

    def communication_seconds(self, kind: str, nbytes: float, ranks: Sequence[int]) -> float:
        """The time of a collective among `ranks`, or of a `send` or `recv` between two, once all have started it.

        `nbytes` is a rank's tensor on the larger side: the result of an all-gather, the operand of a reduce-scatter.
        """
        count, kind = len(ranks), "all_to_all" if kind == "exchange" else kind
        if count < 2:
            return 0.0
        bandwidth, latency = self.node_bandwidth, self.node_latency
        if self.crosses_nodes(ranks):
            neighbours = min(Counter(rank // self.devices_per_node for rank in ranks).values())
            # A ring leaves a node through the adapters of all its members there. Shards of an all-to-all go direct.
            gain = (count - 1) / (count - neighbours) if kind == "all_to_all" else 1 if kind == "shift" else neighbours
            bandwidth = min(bandwidth if neighbours > 1 else math.inf, self.network_bandwidth * gain)
            latency = self.network_latency
        share = 1.0 if kind in ("send", "recv", "broadcast", "shift") else (count - 1) / count
        rounds = 2 if kind == "all_reduce" else 1
        return rounds * (
            latency * (1 if kind == "shift" else math.ceil(math.log2(count)))
            + nbytes * share / (bandwidth * self.efficiency)
        )


ClusterLike = Cluster | Mapping[str, Any] | str | os.PathLike[str]
