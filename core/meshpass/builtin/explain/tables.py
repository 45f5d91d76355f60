"""The report for a terminal."""

from __future__ import annotations

import io

from rich.console import Console
from rich.table import Table
from rich.text import Text

from meshpass.builtin.explain.facts import Facts
from meshpass.builtin.explain.sheets import Sheet, headline, sheets
from meshpass.plugin.tools import printable

_UNBOUNDED = 10_000


def tables(facts: Facts, styled: bool = False) -> str:
    """Every table, each row on one line. The figures to read first come last, where a terminal leaves them in view."""
    output = io.StringIO()
    console = Console(file=output, width=_UNBOUNDED, force_terminal=styled, force_jupyter=False, highlight=False)
    for sheet in sheets(facts):
        console.print(Text(sheet.title, "bold underline"))
        console.print(_table(sheet) if sheet.rows else Text(sheet.if_empty))
        console.print()
    lines = [*(("note", note) for note in facts["notes"]), *headline(facts).items()]
    for label, text in [*lines, *(("warning", " ".join(text.split())) for text in facts["warnings"])]:
        console.print(Text.assemble((f"{label:<15} ", "bold red" if label == "warning" else "bold"), printable(text)))
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _table(sheet: Sheet) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for title in sheet.columns:
        table.add_column(title.removeprefix(">"), justify="right" if title.startswith(">") else "left")
    for row in sheet.rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table
