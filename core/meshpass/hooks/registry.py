"""Finding plugins, and calling their hooks so that each failure names its plugin."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib import import_module
from typing import Any

import importlib_metadata
import pluggy
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from meshpass import __version__
from meshpass.errors import MeshpassError, PluginError, StrategyError, suggest
from meshpass.hooks.section import Section
from meshpass.hooks.specs import Hooks
from meshpass.ir import OpRecord, OpTable
from meshpass.ops import BUILTIN_RECORDS, RuleTable

ENTRY_POINT_GROUP = "meshpass"
BUILTIN = "meshpass"
"""The name of the tools that ship with the core. They are always there."""


@dataclass(frozen=True)
class PluginInfo:
    """An installed plugin, not yet imported. `requires` is what its distribution depends on."""

    name: str
    distribution: str
    version: str
    load: Callable[[], object]
    requires: tuple[str, ...] = ()


_isolated: ContextVar[tuple[PluginInfo, ...] | None] = ContextVar("isolated_plugins", default=None)


@contextmanager
def only_plugins(**plugins: object) -> Iterator[None]:
    """Within this, new strategies see just these plugins (modules or objects), whatever is installed."""

    def info(name: str, plugin: object) -> PluginInfo:
        return PluginInfo(name, name, "", lambda: plugin)

    token = _isolated.set(tuple(info(name, plugin) for name, plugin in plugins.items()))
    try:
        yield
    finally:
        _isolated.reset(token)


@lru_cache(maxsize=1)
def _installed() -> tuple[PluginInfo, ...]:
    return tuple(
        PluginInfo(entry.name, entry.dist.name, entry.dist.version, entry.load, tuple(entry.dist.requires or ()))
        for entry in importlib_metadata.entry_points(group=ENTRY_POINT_GROUP)
        if entry.dist is not None
    )


def isolated_plugins() -> dict[str, object] | None:
    """The arguments of the `only_plugins` that this is called within, if any."""
    isolated = _isolated.get()
    return None if isolated is None else {info.name: info.load() for info in isolated}


def available_plugins() -> tuple[PluginInfo, ...]:
    """The plugins that a new strategy would see."""
    isolated = _isolated.get()
    return _installed() if isolated is None else isolated


@contextmanager
def blame(plugin: str, doing: str, passing: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Report a failure inside as the plugin's. An error that it meant for the user keeps its type.

    Errors of the class `passing` are not the plugin's: it only called what raised them.
    """
    try:
        yield
    except passing:
        raise
    except Exception as error:
        if isinstance(error, StrategyError | PluginError):
            error.add_note(f"(reported by the plugin {plugin!r} while {doing})")
            raise
        cause = str(error) if isinstance(error, MeshpassError) else f"{type(error).__name__}: {error}"
        raise PluginError(
            f"The plugin {plugin!r} failed while {doing}: {cause}\n"
            f"  Fix or uninstall it, or block it with the strategy key plugins: [{plugin!r}].",
            plugin,
        ) from error


class Registry:
    """The loaded plugins of one strategy."""

    def __init__(self, available: Collection[PluginInfo], blocked: Collection[str] = ()) -> None:
        self.available = tuple(available)
        self.plugins: dict[str, PluginInfo] = {}
        self.sections: dict[str, type[Section]] = {}
        self.section_owners: dict[str, str] = {}
        self._manager = pluggy.PluginManager("meshpass")
        self._manager.add_hookspecs(Hooks)
        self._manager.register(import_module("meshpass.builtin"), BUILTIN)
        for info in sorted(available, key=lambda info: info.name):
            if info.name not in blocked:
                self._load(info)
        for plugin, specs in self.collect("meshpass_hookspecs"):
            with blame(plugin, "adding hook specs"):
                self._manager.add_hookspecs(specs)
        for name in self.plugins:
            self._check_hook_names(name)
        for plugin, section in self.collect("meshpass_sections"):
            self._add_section(plugin, section)

    def _load(self, info: PluginInfo) -> None:
        if other := self.plugins.get(info.name):
            raise PluginError(
                f"Two plugins are named {info.name!r}, from {other.distribution} and {info.distribution}.\n"
                "  Uninstall one of them."
            )
        _require_compatible(info)
        with blame(info.name, "loading"):
            self._manager.register(info.load(), info.name)
        self.plugins[info.name] = info

    def _check_hook_names(self, name: str) -> None:
        plugin = self._manager.get_plugin(name)
        known = [hook for hook, caller in vars(self._manager.hook).items() if caller.has_spec()]
        implemented = self.hooks_of(name)
        for caller in self._manager.get_hookcallers(plugin) or []:
            optional = any(impl.optionalhook for impl in caller.get_hookimpls() if impl.plugin_name == name)
            if not caller.has_spec() and not optional:
                raise PluginError(
                    f"The plugin {name!r} implements {caller.name!r}, which is not a hook.\n"
                    f"  {suggest(caller.name, known)}",
                    name,
                )
        for hook in known:
            if hook not in implemented and hasattr(plugin, hook):
                raise PluginError(f"The plugin {name!r} defines {hook} without marking it.\n  Add @hookimpl.", name)

    def _add_section(self, plugin: str, section: Any) -> None:
        if not (isinstance(section, type) and issubclass(section, Section) and section.name.isidentifier()):
            raise PluginError(f"The plugin {plugin!r} offers {section!r}, which is not a Section with a name.", plugin)
        if section.name in self.sections:
            raise PluginError(
                f"The plugins {self.section_owners[section.name]!r} and {plugin!r} both declare the section "
                f"{section.name!r}.\n  Block one with the strategy key `plugins`."
            )
        self.sections[section.name], self.section_owners[section.name] = section, plugin

    def hooks_of(self, plugin: str) -> list[str]:
        """The names of the hooks that a plugin implements."""
        return [caller.name for caller in self._manager.get_hookcallers(self._manager.get_plugin(plugin)) or []]

    def collect(self, hook: str, skip: Collection[str] = (), /, **arguments: Any) -> list[tuple[str, Any]]:
        """Each item that the plugins return from `hook`, with its plugin's name, by plugin name."""
        found = []
        for impl in sorted(getattr(self._manager.hook, hook).get_hookimpls(), key=lambda impl: impl.plugin_name):
            if impl.plugin_name not in skip:
                with blame(impl.plugin_name, f"answering {hook}"):
                    returned = impl.function(*(arguments[name] for name in impl.argnames)) or ()
                    if isinstance(returned, str):
                        raise TypeError(f"it returns {returned!r}, not a list")
                    items = returned.items() if isinstance(returned, Mapping) else returned
                    found += [(impl.plugin_name, item) for item in items]
        return found

    def records(self, skip: Collection[str] = ()) -> OpTable:
        """The built-in records, and on top of them the plugins' records and sharding rules.

        Of the plugins in `skip`, only those for their own ops count, since a model may call these with the section off.
        """
        records, owners = dict(BUILTIN_RECORDS.records), dict[str, str]()
        for hook in ("meshpass_ops", "meshpass_sharding_rules"):
            for plugin, (kind, given) in self.collect(hook):
                kind = kind.replace("::", ".")
                if plugin in skip and kind.partition(".")[0] not in (plugin, f"meshpass_{plugin}"):
                    continue
                if owners.setdefault(kind, plugin) != plugin:
                    raise PluginError(
                        f"The plugins {owners[kind]!r} and {plugin!r} both give a rule for {kind}.\n"
                        "  Block one with the strategy key `plugins`."
                    )
                if hook == "meshpass_sharding_rules":
                    given = replace(records.get(kind, OpRecord()), rule=given)
                if not isinstance(given, OpRecord):
                    raise PluginError(f"The plugin {plugin!r} offers {given!r} for {kind}, not an OpRecord.", plugin)
                records[kind] = _blamed(plugin, kind, given)
        return OpTable(records) if owners else BUILTIN_RECORDS

    def rules(self) -> RuleTable:
        """The sharding rules of all plugins, whether or not they are on."""
        return RuleTable.of(self.records())


def sound_registry(available: Collection[PluginInfo]) -> tuple[Registry, dict[str, PluginError]]:
    """The registry of the plugins that load, and why each of the others does not."""
    failures: dict[str, PluginError] = {}
    while True:
        try:
            return Registry(available, failures), failures
        except PluginError as error:
            if error.plugin is None:
                raise
            failures[error.plugin] = error


def tool(name: str) -> Any:
    """What a plugin offers as the tool of this name, or else the built-in one."""
    offered = sound_registry(available_plugins())[0].collect("meshpass_tools", name=name)
    return min(offered, key=lambda pair: pair[0] == BUILTIN)[1]


def _require_compatible(info: PluginInfo) -> None:
    """pip only warns when an upgrade of the core leaves a plugin behind."""
    for needed in (Requirement(text) for text in info.requires if text.lower().startswith("meshpass")):
        applies = canonicalize_name(needed.name) == "meshpass" and (not needed.marker or needed.marker.evaluate())
        if applies and not needed.specifier.contains(__version__, prereleases=True):
            raise PluginError(
                f"The plugin {info.name!r} ({info.distribution} {info.version}) was built for meshpass"
                f"{needed.specifier}, and this is meshpass {__version__}.\n"
                f"  Install a version of it that fits, or block it with the strategy key plugins: [{info.name!r}].",
                info.name,
            )


def _blamed(plugin: str, kind: str, record: OpRecord) -> OpRecord:
    """The record, with functions whose failures name the plugin."""

    def blaming(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with blame(plugin, f"giving the {part} of {args[0] if part == 'rule' else kind}"):
                return function(*args)

        return call

    parts = {part: getattr(record, part) for part in ("rule", "flops", "decompose")}
    blamed: dict[str, Any] = {part: blaming(part, function) for part, function in parts.items() if function}
    return replace(record, **blamed)
