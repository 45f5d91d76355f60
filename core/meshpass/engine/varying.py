"""Which dims of a stream of batches vary, and so are compiled for as symbols."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Sequence

from meshpass.capture import Batch
from meshpass.layout import ProcessMesh, Shape
from meshpass.layout.symbolic import Symbols

_REMEMBERED = 16
Dim = tuple[int, int]


class VaryingDims:
    """The shapes that one kind of step was compiled for. A dim stays static until it has varied."""

    def __init__(self) -> None:
        self._seen: deque[tuple[Shape, ...]] = deque(maxlen=_REMEMBERED)
        self._varied: set[Dim] = set()
        self._closed: set[Dim] = set()
        self._dims_of: dict[str, list[Dim]] = {}

    def note(self, shapes: Iterable[Sequence[Shape]]) -> None:
        """Batches of these shapes have come."""
        for one in map(tuple, shapes):
            if one not in self._seen:
                self._seen.append(one)
                first = self._seen[0]
                self._varied |= {(i, d) for i, shape in enumerate(one) for d, n in enumerate(shape) if n != first[i][d]}

    def close(self, names: Iterable[str] | None = None) -> bool:
        """Keep these symbols of the last `shapes_of` static from now on, or all. Returns whether any was open."""
        dims = {dim for name, dims in self._dims_of.items() if names is None or name in names for dim in dims}
        self._closed |= dims
        return bool(dims)

    @property
    def closed(self) -> set[Dim]:
        """The dims that stay static."""
        return self._closed

    def shapes_of(self, batch: Batch, mesh: ProcessMesh, is_share: bool) -> list[Shape] | None:
        """The batch's shapes with a symbol for each dim that varies, or None if none does."""
        shapes, self._dims_of = [list(shape) for shape in batch.shapes], {}
        rows = {(i, 0) for i, per_sample in enumerate(batch.per_sample) if per_sample}
        dims = self._varied | (rows if is_share or rows & self._varied else set())
        # A second batch size is most often the short end of an epoch, and a static program is quicker to make.
        if not is_share and dims <= rows and len(self._seen) < 3:
            return None
        alike: dict[object, list[Dim]] = {}
        for i, d in sorted(dims - self._closed):
            if shapes[i][d] > 1:
                history = tuple(seen[i][d] for seen in self._seen)
                alike.setdefault("samples" if (i, d) in rows else (shapes[i][d], history), []).append((i, d))
        symbols = Symbols(mesh)
        for key, members in alike.items():
            i, d = members[0]
            name = "samples" if key == "samples" else re.sub(r"\W|^\d", "_", f"{batch.names[i]}_{d}", flags=re.ASCII)
            name += "_" * (name in self._dims_of) * len(self._dims_of)
            self._dims_of[name], size = members, symbols.new(name, shapes[i][d])
            for i, d in members:
                shapes[i][d] = size
        return list(map(tuple, shapes)) if alike else None
