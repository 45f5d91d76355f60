"""The resolver: search, tune if asked to, and report."""

from __future__ import annotations

import math
from dataclasses import dataclass

from meshpass.plugin import Cluster, Resolution, Resolver, Workbench
from meshpass_planner.report import report
from meshpass_planner.search import Priced, Search
from meshpass_planner.section import PlannerSection
from meshpass_planner.shortfall import nothing_fits
from meshpass_planner.space import Space

_NONE_RAN = "All ran out of memory when timed, which needs a second copy of the weights. The smallest is chosen."


@dataclass(frozen=True)
class Planner(Resolver):
    """Chooses the strategy with the least estimated step time that fits in memory."""

    options: PlannerSection

    def resolve(self, bench: Workbench) -> Resolution:
        options = self.options
        cluster = bench.cluster or Cluster.load(options.cluster or "host", bench.device)
        cluster.require_room_for(bench.ranks)
        limit, tunes = options.limit_on(cluster), options.tune and bench.can_time
        search = Search(bench, Space(bench, bench.strategy, cluster, bench.ranks), cluster, limit, options.compiles)
        search.run(options.tune_candidates if tunes else 1)
        ranked = search.fitting
        if not ranked:
            raise nothing_fits(bench, search, cluster)
        notes = ["Nothing was timed: tuning needs the running ranks."] * (options.tune and not tunes)
        if tunes and len(ranked) > 1:
            ranked = self._by_timing(bench, search)
            if ranked[0].measured == math.inf:
                notes.append(_NONE_RAN)
        return Resolution(ranked[0].strategy, report(search, ranked, cluster, bench.ranks, notes), cluster, limit)

    def _by_timing(self, bench: Workbench, search: Search) -> list[Priced]:
        """The fitting candidates, fastest first. One that runs out of memory gives its turn to the next."""
        fitting, turns = search.fitting, self.options.tune_candidates
        for one in search.to_time(len(fitting)):
            if turns:
                one.measured = bench.time(one.strategy, self.options.tune_steps)
                turns -= one.measured < math.inf
        timed = sorted((one for one in fitting if one.measured), key=lambda one: (one.measured, one.needs))
        return timed + [one for one in fitting if not one.measured]
