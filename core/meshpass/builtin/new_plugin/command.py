"""`meshpass new-plugin`."""

from __future__ import annotations

import keyword
import re
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated

import typer
from packaging.version import Version

from meshpass import __version__
from meshpass.plugin import MeshpassError
from meshpass.plugin.tools import available_plugins, is_reserved, sound_registry

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "plugin.py": "meshpass_$name/__init__.py",
    "test_plugin.py": "tests/test_$name.py",
}
"""Each template, and where it goes."""


def new_plugin(name: Annotated[str, typer.Argument(help="Of the plugin and its strategy section.")]) -> None:
    """Write a working plugin with its tests into ./meshpass-NAME, to start your own from."""
    name = name.lower().replace("-", "_").removeprefix("meshpass_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or keyword.iskeyword(name):
        raise MeshpassError(
            f"{name!r} cannot name a plugin.\n  Use letters and digits, with single dashes between words, and no "
            "keyword of Python."
        )
    available = available_plugins()
    if is_reserved(name) or name in {*(info.name for info in available), *sound_registry(available)[0].sections}:
        raise MeshpassError(f"{name!r} is taken, by the core or an installed plugin.\n  Choose another name.")
    folder, core = Path(f"meshpass-{name.replace('_', '-')}"), Version(__version__)
    words = {
        "name": name,
        "Name": name.title().replace("_", ""),
        "distribution": folder.name,
        "core": f">={core.major}.{core.minor},<{core.major}.{core.minor + 1}",
    }
    try:
        folder.mkdir()
    except OSError as error:
        raise MeshpassError(f"{folder} cannot be made: {error.strerror}.\n  Choose another name or place.") from None
    for template, place in _FILES.items():
        text = (files("meshpass.builtin.new_plugin") / "plugin_template" / f"{template}.in").read_text(encoding="utf-8")
        target = folder / Template(place).substitute(words)
        target.parent.mkdir(exist_ok=True)
        target.write_text(Template(text).substitute(words), encoding="utf-8")
    typer.echo(f"Wrote {folder}. Next:\n  pip install -e './{folder}[test]'\n  meshpass plugins\n  pytest {folder}")
