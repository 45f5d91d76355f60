"""The report as one HTML file that loads nothing else.

Whatever comes from the user's model travels as JSON, and the script shows it only as text nodes.
"""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from string import Template

from meshpass.builtin.explain.charts import memory_curve, timeline_bars
from meshpass.builtin.explain.facts import Facts
from meshpass.builtin.explain.sheets import headline, sheets
from meshpass.plugin import Estimate
from meshpass.plugin.tools import KINDS, Snapshot, rank_ranges


def page(facts: Facts, estimate: Estimate, history: Sequence[Snapshot], title: str) -> str:
    """The page's HTML, in ASCII."""
    data = {
        "title": title,
        "headline": list(headline(facts).items()),
        "mesh": list(facts["mesh"].items()),
        **{key: facts[key] for key in ("cluster", "step_seconds", "notes", "warnings")},
        "kinds": KINDS,
        "classes": [
            {
                "ranks": one.ranks,
                "label": rank_ranges(one.ranks),
                "peak": one.peak_bytes,
                "memory": memory_curve(one),
                "bars": timeline_bars(one, estimate.step_seconds),
            }
            for one in estimate.classes
        ],
        "folded": [asdict(sheet) for sheet in sheets(facts)],
        "unfolded": [asdict(sheet) for sheet in sheets(facts, fold=False)],
        "passes": [{"name": snapshot.name, "plugin": snapshot.plugin} for snapshot in history],
        "ir": _packed(history),
    }
    folder = files(__package__)
    script = "".join((folder / name).read_text("ascii") for name in ("page.js", "charts.js", "passes.js"))
    return Template((folder / "page.html").read_text("ascii")).substitute(
        style=(folder / "page.css").read_text("ascii"),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _packed(history: Sequence[Snapshot]) -> str:
    """Passes leave most lines alone, so each distinct line is stored once and a program as a list of numbers."""
    lines: dict[str, int] = {}
    programs = [
        [[rank, [lines.setdefault(line, len(lines)) for line in text.split("\n")]] for rank, text in s.programs.items()]
        for s in history
    ]
    text = json.dumps({"lines": list(lines), "programs": programs}, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
