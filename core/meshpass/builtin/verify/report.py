"""What `verify` found."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from meshpass.builtin.verify.compare import Comparison

_SHOWN_MISMATCHES = 3


@dataclass(repr=False)
class Report:
    """`print(report)` tells it all. It is true if `ok`.

    Attributes:
        precision: the lowest that the programs compute in, which the tolerances follow.
        error: what stopped the programs from compiling or running.
        failed_pass: the pass with which the result goes wrong. None if it is wrong with no pass at all.
        op, source: the kind of the first op that errs, and the module and line of the model that it comes from.
    """

    ranks: int
    precision: torch.dtype
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    failed_pass: str | None = None
    plugin: str | None = None
    op: str | None = None
    source: str | None = None
    cause: str | None = None

    @property
    def mismatches(self) -> list[Comparison]:
        """The comparisons that failed, in the order in which a step computes them."""
        return [one for one in self.comparisons if not one.ok]

    @property
    def ok(self) -> bool:
        """Whether the ranks computed what one process does."""
        return self.error is None and not self.mismatches

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        precision = "" if self.error else f", in {str(self.precision).removeprefix('torch.')}"
        verdict = "OK: the step equals" if self.ok else "MISMATCH: the step does not equal"
        lines = [f"{verdict} plain PyTorch's on {self.ranks} simulated rank{'s' * (self.ranks > 1)}{precision}."]
        lines += ["", *self._table()] if self.comparisons else []
        rows = [*([] if self.ok else self._diagnosis()), *(("note", note) for note in self.notes)]
        return "\n".join([*lines, *[""] * bool(rows), *(f"{label:<9}{text}" for label, text in rows)])

    def _table(self) -> list[str]:
        """For each kind of tensor, the one that came nearest to its tolerance, in shares of its norm."""
        lines = [f"{'':<15}{'compared':>8}{'error':>10}{'allowed':>10}  worst"]
        for kind in dict.fromkeys(one.kind for one in self.comparisons):
            alike = [one for one in self.comparisons if one.kind == kind]
            worst = max(alike, key=lambda one: (not (one.ok and one.is_vague), one.error / (one.allowed or 1e-300)))
            error, allowed = (figure / (worst.size or 1) for figure in (worst.error, worst.allowed))
            lines.append(f"{kind:<15}{len(alike):>8}{error:>10.1e}{allowed:>10.1e}  {worst.name}".rstrip())
        return lines

    def _diagnosis(self) -> list[tuple[str, str]]:
        rows = [("failure", self.error)] if self.error else []
        rows += [("differs", str(one)) for one in self.mismatches[:_SHOWN_MISMATCHES]]
        if (more := len(self.mismatches) - _SHOWN_MISMATCHES) > 0:
            rows.append(("", f"and {more} more"))
        if self.failed_pass is None:
            rows.append(("pass", "none: it goes wrong with every pass left out"))
        else:
            rows.append(("pass", f"{self.failed_pass}, of the plugin {self.plugin!r}; all is well until it runs"))
        if self.op is not None:
            rows.append(("op", f"{self.op} {self.source or ''}".strip()))
        return rows + ([("cause", self.cause)] if self.cause else [])
