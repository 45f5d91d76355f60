"""Any layout to any layout, by the cheapest communication."""

from meshpass.plugin import ReshardFunction, Section, hookimpl
from meshpass_reshard.across_meshes import SameLayout, Shards
from meshpass_reshard.one_mesh import Collectives
from meshpass_reshard.sub_meshes import FromSubMesh, ToSubMesh

__all__: list[str] = []


class ReshardSection(Section):
    """On once installed."""

    name = "reshard"

    enable: bool = True


@hookimpl
def meshpass_sections() -> list[type[Section]]:
    return [ReshardSection]


@hookimpl
def meshpass_reshard_functions() -> list[ReshardFunction]:
    return [Collectives(), SameLayout(), ToSubMesh(), FromSubMesh(), Shards()]
