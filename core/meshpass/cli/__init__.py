"""The `meshpass` command."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection

import typer
from rich.console import Console

from meshpass.cli.passes import passes
from meshpass.cli.plugins import plugins
from meshpass.cli.reference import reference
from meshpass.errors import MeshpassError, PluginError
from meshpass.hooks.registry import BUILTIN, PluginInfo, available_plugins, sound_registry

COMMANDS: list[Callable[..., None]] = [passes, plugins, reference]


def build_app() -> typer.Typer:
    """The core's commands, and those of every plugin that loads."""
    app = typer.Typer(
        help="A compiler for distributed PyTorch training.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    commands = {_name(command): command for command in COMMANDS}
    try:
        commands |= _plugin_commands(commands, available_plugins())
    except PluginError as error:  # The core's commands still work, and `meshpass plugins` is one of them.
        _show(error)
        commands |= _plugin_commands(commands, ())
    for name, command in sorted(commands.items()):
        app.command(name)(command)
    return app


def _name(command: Callable[..., None]) -> str:
    return command.__name__.removesuffix("_").replace("_", "-")


def _plugin_commands(taken: Collection[str], available: Collection[PluginInfo]) -> dict[str, Callable[..., None]]:
    commands: dict[str, Callable[..., None]] = {}
    owners = dict.fromkeys(taken, "meshpass")
    for plugin, command in sorted(
        sound_registry(available)[0].collect("meshpass_commands"), key=lambda pair: pair[0] != BUILTIN
    ):
        if not inspect.isfunction(command):
            raise PluginError(f"The plugin {plugin!r} returns {command!r} from meshpass_commands, not a function.")
        if (name := _name(command)) in owners:
            raise PluginError(
                f"{owners[name]!r} and the plugin {plugin!r} both have a command {name!r}.\n  Uninstall one plugin."
            )
        commands[name], owners[name] = command, plugin
    return commands


def _show(error: MeshpassError) -> None:
    Console(stderr=True).print(f"{type(error).__name__}: {error}", markup=False, highlight=False, soft_wrap=True)


def main() -> None:
    """Run the command line. An error that is meant for the user is shown without a traceback."""
    try:
        build_app()()
    except MeshpassError as error:
        _show(error)
        sys.exit(1)
