"""What a plugin offers to a planner."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from meshpass.engine.planning.outline import Outline
from meshpass.errors import PluginError
from meshpass.hooks import BATCH_AXIS
from meshpass.layout import ProcessMesh


@dataclass(slots=True)
class Sketch:
    """The rough cost of a step for its busiest rank, in seconds and bytes. Thousands are made for each compile.

    Attributes:
        share: the part of the whole batch's activations that a rank has in one micro-batch.
        communicate: the seconds of a collective of some kind and size among this rank and its nearest
            neighbours along an axis, as in `communicate("all_gather", nbytes, "dp", 8)`.
        forward, backward: for one micro-batch, with the communication that they wait for.
        traffic: communication in each micro-batch that can run beside compute.
        reduction, update: once a step, for the gradients and the optimizer.
        activations: what forward keeps for backward.
        scratch: what is held only for a moment, however many micro-batches are under way.
    """

    mesh: ProcessMesh
    micro_batches: int
    share: float
    communicate: Callable[[str, float, str, int], float]
    forward: float
    backward: float
    traffic: float
    reduction: float
    update: float
    parameters: float
    gradients: float
    optimizer: float
    activations: float
    scratch: float


@dataclass(frozen=True, eq=False)
class Choice:
    """One way to use a plugin. It may change where and how fast a step runs, and never what it computes.

    Attributes:
        settings: a part of a strategy: the plugin's own section, and under `mesh` the axes that it needs.
        effect: edits a sketch to what the choice makes of it. Those of choices with axes come last. A choice
            with neither this nor `splits` is priced by compiling it, so offer only a few of those.
        splits: says that the plugin divides ops along its axis, so as to share out the weights, or the
            activations too. The sketch then starts from such a layout, and the axis is kept inside a node.
            Or it shares out the `samples`, or the `positions` of each, and leaves weights replicated. `effect` and
            `suits` then see its axis as the innermost part of `dp`.
        suits: whether the choice can be used on a mesh.
    """

    settings: Mapping[str, Any]
    effect: Callable[[Sketch], None] | None = None
    splits: Literal["weights", "activations", "samples", "positions"] | None = None
    suits: Callable[[ProcessMesh], bool] | None = None


def allowed_choices(outline: Outline) -> dict[str, list[Choice]]:
    """By plugin, the choices that keep all that the user has set. One that is on cannot be left out."""
    strategy, registry = outline.strategy, outline.strategy.registry
    given = strategy.given()
    owned = {
        plugin: [name for name, owner in registry.section_owners.items() if owner == plugin]
        for plugin in registry.plugins
    }
    is_on = {plugin: any(getattr(strategy, name).enable for name in names) for plugin, names in owned.items()}
    turned_off = [
        plugin for plugin, names in owned.items() if not is_on[plugin] and any(name in given for name in names)
    ]
    allowed: dict[str, list[Choice]] = {}
    for plugin, choice in registry.collect("meshpass_choices", turned_off, outline=outline):
        _check(plugin, choice, owned[plugin])
        listed = allowed.setdefault(plugin, [] if is_on[plugin] else [Choice({})])
        wanted = ((name, key, value) for name in owned[plugin] for key, value in choice.settings.get(name, {}).items())
        if all(given.get(name, {}).get(key, value) == value for name, key, value in wanted):
            listed.append(choice)
    return {plugin: listed or [Choice({})] for plugin, listed in allowed.items()}


def _check(plugin: str, choice: object, sections: list[str]) -> None:
    if not isinstance(choice, Choice):
        raise PluginError(f"The plugin {plugin!r} returns {choice!r} from meshpass_choices, not a Choice.", plugin)
    for key, value in choice.settings.items():
        if key not in ("mesh", "annotate", *sections) or not isinstance(value, Mapping):
            raise PluginError(
                f"The plugin {plugin!r} offers a choice that sets {key} to {value!r}.\n"
                "  A choice may give a mapping for `mesh`, `annotate` and the plugin's own sections.",
                plugin,
            )
    axes = choice.settings.get("mesh", {})
    if BATCH_AXIS in axes or not all(type(size) is int and size > 0 for size in axes.values()):
        raise PluginError(
            f"The plugin {plugin!r} offers a choice with the mesh {axes}.\n"
            f"  Give each axis that it needs a size, and leave {BATCH_AXIS!r} to take the remaining ranks.",
            plugin,
        )
