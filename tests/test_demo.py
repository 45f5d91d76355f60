"""`meshpass demo` turns on what is installed, as far as the ranks go."""

import pytest

from meshpass import auto
from meshpass.builtin.demo.command import _all_together

EVERY_SECTION = ("amp", "mpu", "pipeline", "recompute", "sharding")


@pytest.mark.parametrize(
    ("installed", "ranks", "mesh", "sections"),
    [
        ((), None, {"dp": 2}, set()),
        (("mpu", "sharding"), None, {"dp": 2, "mp": 2}, {"mpu", "sharding"}),
        (EVERY_SECTION, None, {"pp": 2, "dp": 2, "mp": 2}, set(EVERY_SECTION)),
        (EVERY_SECTION, 6, {"dp": 3, "mp": 2}, set(EVERY_SECTION) - {"pipeline"}),
        (EVERY_SECTION, 1, {"dp": 1}, {"amp", "recompute"}),
    ],
)
def test_the_strategy_follows_the_plugins_and_the_ranks(installed, ranks, mesh, sections):
    strategy = auto.Strategy(_all_together(installed, ranks))
    assert strategy.mesh == mesh
    assert {name for name in EVERY_SECTION if getattr(strategy, name).enable} == sections
