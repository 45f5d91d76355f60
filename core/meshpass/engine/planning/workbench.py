"""Resolving a strategy: a plugin tries candidates on the user's job, and answers with a complete one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from meshpass.compiler import Request, compile_step
from meshpass.cost import Cluster, Estimate, estimate
from meshpass.engine.planning.choices import Choice, allowed_choices
from meshpass.engine.planning.outline import Outline, outline
from meshpass.errors import MeshpassError, PluginError, StrategyError
from meshpass.hooks import Strategy
from meshpass.hooks.registry import blame

Timer = Callable[[Strategy, int], float]


@dataclass(frozen=True)
class Resolution:
    """A strategy that leaves nothing open, and needs no resolver. Printing it gives the `report` on its choice.

    Attributes:
        cluster, memory_limit: if given, the Engine warns of a later, larger batch that it expects not to fit.
    """

    strategy: Strategy
    report: str = ""
    cluster: Cluster | None = field(default=None, repr=False)
    memory_limit: int | None = None

    def __str__(self) -> str:
        return self.report or repr(self.strategy)


class Resolver(ABC):
    """Completes a strategy, before anything is compiled with it. Only rank 0 runs it."""

    @abstractmethod
    def resolve(self, bench: Workbench) -> Resolution:
        """Answer with `bench.strategy.merged(...)`. What `bench.strategy.given()` has must stay as it is."""


def find_resolver(strategy: Strategy) -> tuple[str, Resolver] | None:
    """The resolver that is on, if any, with its plugin's name."""
    found = strategy.collect("meshpass_resolvers")
    for plugin, resolver in found:
        if not isinstance(resolver, Resolver):
            raise PluginError(f"The plugin {plugin!r} returns {resolver!r} from meshpass_resolvers, not a Resolver.")
    if len(found) > 1:
        raise StrategyError(f"Both {found[0][0]!r} and {found[1][0]!r} would resolve the strategy.\n  Turn one off.")
    return found[0] if found else None


class Workbench:
    """One job, on which strategies can be tried. Nothing here changes the model or the optimizer.

    Attributes:
        strategy: the user's, without the resolver's own sections.
        ranks: how many the mesh must have.
        device: the one that this process would run on.
        cluster: the one to plan for, if the caller has named one.
    """

    def __init__(
        self,
        request: Request,
        optimizer: torch.optim.Optimizer | None,
        cluster: Cluster | None = None,
        timer: Timer | None = None,
        keep_alive: Callable[[], None] = lambda: None,
    ) -> None:
        self._request, self._optimizer, self._timer, self._keep_alive = request, optimizer, timer, keep_alive
        self._resolver = find_resolver(request.strategy)
        owners = request.strategy.registry.section_owners
        own = [name for name, plugin in owners.items() if self._resolver and plugin == self._resolver[0]]
        self.strategy = request.strategy.merged(dict.fromkeys(own))
        self.ranks, self.device, self.cluster = len(request.mesh.ranks), request.device, cluster

    @property
    def can_time(self) -> bool:
        """Whether the ranks are there to run steps."""
        return self._timer is not None

    def _request_for(self, strategy: Strategy, cluster: Cluster) -> Request:
        self._keep_alive()
        mesh = strategy.process_mesh(self.ranks)
        capturer, device = self._request.capturer.on(mesh), torch.device(cluster.device)
        return replace(self._request, strategy=strategy, mesh=mesh, capturer=capturer, device=device)

    def outline(self, strategy: Strategy, cluster: Cluster) -> Outline:
        """The forward program on the strategy's mesh. The model's Python runs again only if it reads the mesh."""
        return outline(self._request_for(strategy, cluster), cluster, self._optimizer)

    def choices(self, outline: Outline) -> dict[str, list[Choice]]:
        """What each plugin offers that agrees with the outline's strategy. A candidate takes one from each list.

        A choice without settings leaves its plugin as the user has it.
        """
        return allowed_choices(outline)

    def estimate(self, strategy: Strategy, cluster: Cluster) -> Estimate:
        """Compile the step in full, and price it. Micro-batches that would change the result are refused."""
        compiled = compile_step(self._request_for(strategy, cluster))
        if compiled.mixing_op is not None and strategy.accumulate_steps not in (1, self.strategy.accumulate_steps):
            raise StrategyError(f"{compiled.mixing_op} mixes samples, so micro-batches would change the result.")
        return estimate(compiled, cluster, self._optimizer)

    def time(self, strategy: Strategy, steps: int) -> float:
        """The median seconds of `steps` real steps on all ranks, on copies of the weights and the optimizer.

        It is infinite if any rank runs out of memory.
        """
        if self._timer is None:
            raise StrategyError("Timing a strategy needs its ranks.\n  Do it in a running job.")
        return self._timer(strategy, steps)

    def resolve(self) -> Resolution:
        """Have the resolver that the strategy turns on complete it."""
        if self._resolver is None:
            return Resolution(self.strategy)
        plugin, resolver = self._resolver
        with blame(plugin, "resolving the strategy", passing=MeshpassError):
            resolution = resolver.resolve(self)
        if (
            not isinstance(resolution, Resolution)
            or len(resolution.strategy.process_mesh(self.ranks).ranks) != self.ranks
        ):
            raise PluginError(f"The plugin {plugin!r} gives {resolution!r}, not a Resolution for {self.ranks} ranks.")
        return resolution
