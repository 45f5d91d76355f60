"""Format 1 listed each piece of each tensor, with its checksum, in the manifest."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any


def migrated(contents: dict[str, Any]) -> dict[str, Any]:
    """The same checkpoint in today's terms. No file changes."""
    tilings: list[Any] = []
    checksums: dict[str, dict[str, str]] = defaultdict(dict)
    states = contents["optimizer"]["tensors"].values() if contents["optimizer"] else ()
    for group in (contents["model"], contents["plugins"], *states):
        for stored in group.values():
            pieces = stored.pop("pieces")
            stored.update(key=pieces[0]["key"] if pieces else "", tiling=len(tilings), turn=0)
            boxes = [(piece["box"], re.findall(r"rank-(\d+)", piece["file"])) for piece in pieces]
            tilings.append({"shape": stored["shape"], "boxes": boxes})
            for piece in pieces:
                checksums[piece["file"]][piece["key"]] = piece["sha256"]
    data = next(iter(contents["files"]), f"data-{0:016}").rpartition("/")[0].rpartition("/")[2]
    return contents | {"data": data, "tilings": tilings, "checksums": checksums}
