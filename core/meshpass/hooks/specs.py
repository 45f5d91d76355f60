"""The hooks that a plugin may implement.

A plugin that declares a section is asked for passes and reshard functions only while that section is on.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import pluggy

hookspec = pluggy.HookspecMarker("meshpass")
hookimpl = pluggy.HookimplMarker("meshpass")


class Hooks:
    """Hooks return objects, and the core orders them, so the order of installation never matters."""

    @hookspec
    def meshpass_hookspecs(self) -> Iterable[Any] | None:
        """Return classes or modules with further hook specs, for other plugins to implement."""

    @hookspec
    def meshpass_sections(self) -> Iterable[Any] | None:
        """Return the `Section` classes that this plugin adds to the strategy."""

    @hookspec
    def meshpass_resolvers(self, strategy: Any) -> Iterable[Any] | None:
        """Return a `Resolver`, which completes the strategy once the first batch is known."""

    @hookspec
    def meshpass_choices(self, outline: Any) -> Iterable[Any] | None:
        """Return `Choice` objects, of which a planner takes at most one. It is asked while the section is off too."""

    @hookspec
    def meshpass_pre_passes(self, strategy: Any) -> Iterable[Any] | None:
        """Return `PrePass` objects, which rewrite the whole program before it is partitioned."""

    @hookspec
    def meshpass_post_passes(self, strategy: Any) -> Iterable[Any] | None:
        """Return `PostPass` objects, which rewrite each rank's program."""

    @hookspec
    def meshpass_reshard_functions(self, strategy: Any) -> Iterable[Any] | None:
        """Return `ReshardFunction` objects, which move a value from one layout to another."""

    @hookspec
    def meshpass_kernel_passes(self, strategy: Any) -> Iterable[Any] | None:
        """Return `KernelPass` objects, which rewrite the calls that a rank's program has been lowered to."""

    @hookspec
    def meshpass_runtimes(self, strategy: Any, device: Any) -> Iterable[Any] | None:
        """Return a function like the class `Runtime`, to run a rank's generated code in another way. One may be on."""

    @hookspec
    def meshpass_weight_followers(self, strategy: Any) -> Iterable[Any] | None:
        """Return `WeightFollower` objects, each of which keeps a second version of the weights."""

    @hookspec
    def meshpass_state_homes(self, strategy: Any, device: Any) -> Iterable[Any] | None:
        """Return a `StateHome`, which keeps the optimizer's state and master weights. One may be on."""

    @hookspec
    def meshpass_data_axes(self, strategy: Any) -> Iterable[str] | None:
        """Return the names of mesh axes that the batch is split over, besides `dp`."""

    @hookspec
    def meshpass_tools(self, name: str) -> Iterable[Any] | None:
        """Return what stands behind one of the core's tools, in the place of the built-in one.

        The names are `verify` and `Report` of `auto`; `facts`, `tables` and `page` of a plan; an Engine's `profile`.
        """

    @hookspec
    def meshpass_ops(self) -> Mapping[str, Any] | None:
        """Return an `OpRecord` for each op kind, such as `mylib.my_op`."""

    @hookspec
    def meshpass_sharding_rules(self) -> Mapping[str, Any] | None:
        """Return a function from op to `Rule` for each op kind. It is short for a record with just that rule."""

    @hookspec
    def meshpass_code_backends(self, strategy: Any) -> Iterable[Any] | None:
        """Return a `CodeBackend` object, which compiles the compute between communication. One may be on."""

    @hookspec
    def meshpass_commands(self) -> Iterable[Any] | None:
        """Return functions for typer to make commands of, each under the function's name."""
