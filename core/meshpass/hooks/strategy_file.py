"""Reading a strategy from a file, as people really save them, and writing one."""

from __future__ import annotations

import io
import json
import os
import re
import tomllib
import uuid
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from meshpass.errors import MeshpassWarning, StrategyError

_MAX_BYTES = 2**20
_MAX_DEPTH = 16
_MAX_ITEMS = 100_000
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} deep"


def read_strategy_file(
    path: str | os.PathLike[str], if_empty: str | None = "the strategy is plain data parallel"
) -> dict[str, Any]:
    """The settings in a YAML, TOML or JSON file. `if_empty` ends the warning about an empty one."""
    file = Path(path)
    reader = _READERS.get(file.suffix.lower())
    if reader is None:
        raise StrategyError(f"{file} is of no known format.\n  End its name with {', '.join(_READERS)}.")
    try:
        text = _text_of(file)
        settings = reader(text) if text.strip() else None
        if _depth(settings) > _MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
    except RecursionError:
        raise StrategyError(f"{file} cannot be read: {_TOO_DEEP}.") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise StrategyError(f"{file} cannot be read: {error}") from None
    if settings is not None and not isinstance(settings, dict):
        raise StrategyError(f"{file} holds a {type(settings).__name__}.\n  Write a mapping from keys to settings.")
    if if_empty and not text.strip():
        warnings.warn(f"{file} is empty, so {if_empty}.", MeshpassWarning, stacklevel=3)
    return settings or {}


def write_strategy_file(path: str | os.PathLike[str], settings: dict[str, Any]) -> None:
    """Write YAML or JSON, by the extension. Several ranks may write one file at once."""
    file = Path(path)
    if file.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise StrategyError(f"{file} is of no format that can be written.\n  End its name with .yaml or .json.")
    if file.suffix.lower() == ".json":
        text = json.dumps(settings, indent=2) + "\n"
    else:
        text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, width=120)
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(file)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise StrategyError(f"{file} cannot be written: {error.strerror}.") from None


def _text_of(file: Path) -> str:
    with file.open("rb") as stream:
        data = stream.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError("it is larger than 1 MB, which no strategy is")
    # Decoded here, not by the parsers: TOML's takes no UTF-16, and none takes the no-break space of a pasted snippet.
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8.\n  Save it as UTF-8.") from None
    return text.replace("\N{NO-BREAK SPACE}", " ")


def _depth(item: Any) -> int:
    inside = item.values() if isinstance(item, dict) else item if isinstance(item, list) else None
    return 0 if inside is None else 1 + max(map(_depth, inside), default=0)


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice.\n  Keep one of them.")
        mapping[key] = value
    return mapping


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<")
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-3 for text, and 010 for eight.
_YamlLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_YamlLoader.add_constructor(
    "tag:yaml.org,2002:int", lambda loader, node: int(text) if (text := node.value).isdigit() else int(text, 0)
)


def _read_yaml(text: str) -> Any:
    """Sizes are counted on the event stream, before any alias has been expanded."""
    anchored: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    items = 0
    for event in yaml.parse(text, _YamlLoader):
        items += anchored.get(event.anchor, _MAX_ITEMS) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, items))
            anchored.pop(event.anchor, None)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            anchored[anchor] = items - start
        if len(open_nodes) > _MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if items > _MAX_ITEMS:
            raise ValueError(f"it has an undefined or circular alias, or expands to over {_MAX_ITEMS:,} items")
    return yaml.load(text, _YamlLoader)


def _read_toml(text: str) -> Any:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The parser gives a position but not the key.
        position, lines = re.search(r"line (\d+)", str(error)), text.rstrip("\n").split("\n")
        raise ValueError(f"{error}: {lines[min(int(position[1]), len(lines)) - 1 if position else -1][:80]}") from None


_READERS: dict[str, Callable[[str], Any]] = {
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique),
    ".toml": _read_toml,
    ".yaml": _read_yaml,
    ".yml": _read_yaml,
}
