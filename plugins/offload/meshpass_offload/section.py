"""The strategy's `offload` section."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from meshpass.plugin import ByteSize, Section

_USUAL_PARTS = 16
_SMALLEST_USUAL_PART = 2**22


class OffloadSection(Section):
    """Keeps the optimizer's state and the master weights on the host or in a folder, and updates during backward."""

    name = "offload"

    optimizer: str = "host"
    """`host`, or the path of a folder on a local disk. Each rank expands `~` and environment variables in it."""
    overlap: bool = True
    """Update each part of the weights as soon as backward is done with it, where that gives the same result."""
    part_size: Annotated[ByteSize, Field(gt=0)] | None = None
    """How much of the weights is updated at a time, as bytes or text. By default a 16th of a rank's, or 4 MiB."""

    @field_validator("optimizer", mode="before")
    @classmethod
    def _host_or_path(cls, given: Any) -> Any:
        """A bare word such as `cpu` or `nvme` is far more often a mistake than a folder's name."""
        if isinstance(given, os.PathLike):
            return os.path.join(os.curdir, given)
        if not isinstance(given, str) or os.sep in given or given.startswith(("~", "$", ".")):
            return given
        if given.strip().lower() != "host":
            raise ValueError(f"Give 'host', or a folder as a path, such as './{given or 'offload'}'")
        return "host"

    @property
    def folder(self) -> Path | None:
        """The folder as this process finds it, or None for the host's memory."""
        return None if self.optimizer == "host" else Path(os.path.expanduser(os.path.expandvars(self.optimizer)))

    def part_bytes(self, total: int) -> int:
        """The size of a part, for a rank that updates `total` bytes of weights."""
        return self.part_size or max(total // _USUAL_PARTS, _SMALLEST_USUAL_PART)
