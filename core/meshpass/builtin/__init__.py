"""The tools that ship with the core. They register as a plugin does, and are imported when they are first used."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any

from meshpass.plugin import hookimpl

_COMMANDS = ("demo", "explain", "export", "import_", "inspect", "new_plugin", "verify")
_TOOLS = {
    "verify": "verify.verifier:verify",
    "Report": "verify.report:Report",
    "facts": "explain.views:plan_facts",
    "tables": "explain.views:plan_tables",
    "page": "explain.views:plan_page",
    "profile": "profile.profiler:profile_step",
}


@hookimpl
def meshpass_commands() -> list[Any]:
    return [resolve_name(f"{__name__}.{name}.command:{name}") for name in _COMMANDS]


@hookimpl
def meshpass_tools(name: str) -> list[Any]:
    return [resolve_name(f"{__name__}.{_TOOLS[name]}")] if name in _TOOLS else []
