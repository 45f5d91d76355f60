"""The user's few lines of strategy."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, field_validator

from meshpass.errors import PluginError, StrategyError, suggest
from meshpass.hooks.registry import PluginInfo, Registry, available_plugins
from meshpass.hooks.section import Options, Section, unknown_key
from meshpass.hooks.strategy_file import read_strategy_file, write_strategy_file
from meshpass.ir import OpTable
from meshpass.layout import BATCH_AXIS, ProcessMesh


class CoreOptions(Options):
    """The keys that belong to no plugin."""

    mesh: dict[str, int] | None = None
    """Axis sizes, outermost first; one may be -1. The batch is split over `dp`. By default `dp` is all ranks."""
    accumulate_steps: Annotated[int, Field(ge=1)] = 1
    """Micro-batches in one step, cut as `torch.chunk` does."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = None
    """Clip the global gradient norm to this."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """Keys dropout, shuffling and initialisers. By default, rank 0's `torch.initial_seed()`."""
    rng: Literal["fast", "exact"] = "fast"
    """With `exact`, random ops give the same result under every mesh and micro-batch count."""
    device: str | None = None
    """`cpu` or `cuda`. By default a GPU for each rank, if the process group can use them."""
    cuda_graphs: bool = False
    """On GPUs, record each program's kernels in its second step, and replay them from then on."""
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 600.0
    """Seconds that a rank waits for another before the job ends."""
    plugins: list[str] = Field(default_factory=list)
    """Names of installed plugins to block."""
    annotate: dict[str, list[str | None] | dict[str, str]] = Field(default_factory=dict)
    """Globs over parameter names or op addresses, each with a layout."""
    per_sample: list[str] = Field(default_factory=list)
    """Globs over module names. Each such module runs eagerly on a rank's own samples; see `auto.per_sample`."""

    @field_validator("mesh")
    @classmethod
    def _check_mesh(cls, sizes: dict[str, int] | None) -> dict[str, int] | None:
        if sizes is not None:
            given = list(sizes.values())
            if given.count(-1) > 1 or any(size < 1 and size != -1 for size in given):
                raise ValueError("Give each axis a positive size, or one of them -1 to take the remaining ranks")
        return sizes or None

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str | None) -> str | None:
        try:
            if device is None or torch.device(device.lower()).type in ("cpu", "cuda"):
                return device and device.lower()
        except RuntimeError:
            pass
        raise ValueError("Use 'cpu' or 'cuda', or leave it out to take GPUs when there are any")

    @field_validator("annotate", mode="before")
    @classmethod
    def _placements_as_text(cls, annotations: Any) -> Any:
        def as_text(spec: Any) -> Any:
            if isinstance(spec, Mapping):
                return {axis: str(placement) for axis, placement in spec.items()}
            if isinstance(spec, list | tuple):
                # TOML has no null.
                return [None if str(entry).lower() in ("none", "null", "") else str(entry) for entry in spec]
            return spec

        if not isinstance(annotations, Mapping):
            return annotations
        return {glob: as_text(spec) for glob, spec in annotations.items()}


class Strategy:
    """How a step is spread over ranks: a mapping, or the path of a YAML, TOML or JSON file.

    Keys are also attributes, as in `strategy.accumulate_steps = 4` or `strategy.overlap.enable = False`.
    docs/strategy-keys.md lists them.
    """

    registry: Registry
    _core: CoreOptions
    _sections: dict[str, Section]

    def __init__(self, config: Mapping[str, Any] | str | os.PathLike[str] | Strategy | None = None) -> None:
        if isinstance(config, Strategy):
            self._read(config.given(), config.registry.available)
        elif isinstance(config, str | os.PathLike):
            settings = read_strategy_file(config)
            try:
                self._read(settings, available_plugins())
            except StrategyError as error:
                raise StrategyError(f"{os.fspath(config)}: {error}") from None
        elif config is None or isinstance(config, Mapping):
            self._read(config or {}, available_plugins())
        else:
            raise StrategyError(f"{config!r} is not a strategy.\n  Pass a mapping or the path of a file.")

    def _read(self, settings: Mapping[str, Any], available: tuple[PluginInfo, ...]) -> None:
        core = CoreOptions.read({key: value for key, value in settings.items() if key in CoreOptions.model_fields})
        installed = [info.name for info in available]
        for name in core.plugins:
            if name not in installed and get_close_matches(name, installed, cutoff=0.75):
                raise StrategyError(f"plugins blocks {name!r}, which is not installed.\n  {suggest(name, installed)}")
        registry = Registry(available, core.plugins)
        for name, plugin in registry.section_owners.items():
            if is_reserved(name):
                raise PluginError(f"The plugin {plugin!r} declares the section {name!r}, a name the core uses.")
        sections = {name: section() for name, section in registry.sections.items()}
        for key, given in settings.items():
            if key in sections:
                sections[key] = _read_section(registry.sections[key], given)
            elif key not in CoreOptions.model_fields:
                raise _missing(key, given, registry, core.plugins)
        vars(self).update(registry=registry, _core=core, _sections=sections)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        if key in self._sections:
            return self._sections[key]
        if key in CoreOptions.model_fields:
            return getattr(self._core, key)
        raise AttributeError(str(_missing(key, {}, self.registry, self._core.plugins)))

    def __setattr__(self, key: str, value: Any) -> None:
        if key == "plugins":
            self._read({**self.given(), key: value}, self.registry.available)
        elif key in CoreOptions.model_fields:
            setattr(self._core, key, value)
        elif key in self._sections:
            self._sections[key] = _read_section(self.registry.sections[key], value)
        else:
            raise _missing(key, value, self.registry, self._core.plugins)

    def to_dict(self) -> dict[str, Any]:
        """What differs from the defaults, in a form that `Strategy` reads back."""
        settings = self._core.model_dump(exclude_defaults=True)
        for name, section in self._sections.items():
            if changed := section.model_dump(mode="json", exclude_defaults=True):
                settings[name] = {**changed, "enable": section.enable}
            elif "enable" in section.model_fields_set:
                settings[name] = {"enable": section.enable}
        return settings

    def given(self) -> dict[str, Any]:
        """As `to_dict`, with the keys that were set to their defaults too. A planner leaves all of these alone."""
        settings = self._core.given()
        for name, section in self._sections.items():
            if fields := section.given():
                settings[name] = {**fields, "enable": section.enable}
        return settings

    def merged(self, settings: Mapping[str, Any]) -> Strategy:
        """A copy with these keys set. A mapping is merged into the one that is there, and None removes a key."""
        combined = self.given()
        for key, value in settings.items():
            both = isinstance(value, Mapping) and isinstance(combined.get(key), Mapping)
            combined[key] = {**combined[key], **value} if both else value
        copy = object.__new__(Strategy)
        copy._read({key: value for key, value in combined.items() if value is not None}, self.registry.available)
        return copy

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the keys that were given to a YAML or JSON file."""
        write_strategy_file(path, self.given())

    def process_mesh(self, world_size: int) -> ProcessMesh:
        """The mesh, with a size of -1 taking what remains of `world_size`."""
        sizes = self._core.mesh or {BATCH_AXIS: -1}
        fixed = math.prod(size for size in sizes.values() if size != -1)
        if -1 in sizes.values() and world_size % fixed:
            raise StrategyError(
                f"mesh is {sizes}, but {fixed} does not divide the {world_size} ranks of this job.\n"
                f"  Start a multiple of {fixed} ranks, or give every size."
            )
        return ProcessMesh.of(**{axis: world_size // fixed if n == -1 else n for axis, n in sizes.items()})

    def collect(self, hook: str, **arguments: Any) -> list[tuple[str, Any]]:
        """What the plugins that are on return from `hook`, each item with its plugin's name."""
        return self.registry.collect(hook, self._plugins_off(), strategy=self, **arguments)

    def _plugins_off(self) -> set[str]:
        owners = self.registry.section_owners
        return set(owners.values()) - {owners[name] for name, section in self._sections.items() if section.enable}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Strategy) and self.to_dict() == other.to_dict()

    def __deepcopy__(self, memo: dict[int, Any]) -> Strategy:
        return Strategy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Strategy, (self.given(),)

    def __repr__(self) -> str:
        return f"Strategy({self.to_dict()})"


def records_of(strategy: Strategy) -> OpTable:
    """The records in force: the built-in ones, and those of the plugins that are on."""
    return strategy.registry.records(strategy._plugins_off())


def data_axes_of(strategy: Strategy) -> tuple[str, ...]:
    """The axes that the batch is split over, first cut first: `dp`, then those that plugins add, by name."""
    added = strategy.collect("meshpass_data_axes")
    for plugin, axis in added:
        if not isinstance(axis, str):
            raise PluginError(f"The plugin {plugin!r} returns {axis!r} from meshpass_data_axes, not a name.", plugin)
    return (BATCH_AXIS, *sorted({axis for _, axis in added} - {BATCH_AXIS}))


def is_reserved(name: str) -> bool:
    """Whether a section of this name would hide a key or an attribute of the core's."""
    return name in CoreOptions.model_fields or hasattr(Strategy, name) or name == "registry"


def _read_section(section: type[Section], given: Any) -> Section:
    if isinstance(given, section):
        return given.model_copy(deep=True)
    if isinstance(given, bool):
        given = {"enable": given}
    if given is not None and not isinstance(given, Mapping):
        raise StrategyError(
            f"{section.name} is {given!r}.\n  Give a mapping with keys from {list(section.model_fields)}."
        )
    settings = dict(given or {})
    return section.read({**settings, "enable": True if settings.get("enable") is None else settings["enable"]})


def _missing(key: object, given: Any, registry: Registry, blocked: list[str]) -> StrategyError:
    known = [*CoreOptions.model_fields, *registry.sections]
    if key in blocked:
        return StrategyError(f"The strategy has a section {key!r} but blocks that plugin.\n  Remove one of the two.")
    is_section = given is None or isinstance(given, Mapping | bool)
    if not is_section or get_close_matches(str(key), known, cutoff=0.75):
        return unknown_key(str(key), known)
    return StrategyError(
        f"No installed plugin has the section {key!r}.\n"
        f"  Install meshpass-{key}; a bundled plugin installs with `pip install ./plugins/{key}` in the checkout."
    )
