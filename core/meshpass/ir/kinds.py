"""The core's own kinds of communication. `ops/core.py` has the records of all its kinds."""

COLLECTIVES = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "shift", "exchange"})
POINT_TO_POINT = frozenset({"send", "recv"})
COMMUNICATION = COLLECTIVES | POINT_TO_POINT
"""These start where they stand, and are waited for at the first use of a result."""

AFTER_UPDATE = "updated"
"""Where the caller steps the optimizer, the job that then brings the weights' other copies up to date."""
