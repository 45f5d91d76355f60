"""For an optimizer that needs full matrices: the one rank that keeps each one's state, and updates it."""

from __future__ import annotations

from meshpass.plugin import DistAttr, Op, ProcessMesh, Program, Value


def owners_of(program: Program, update: Op) -> dict[Value, DistAttr]:
    """The largest goes first, to the rank with least so far among those that compute with it."""
    load = dict.fromkeys(program.mesh.ranks, 0)
    whole = [
        pair for pair in zip(update["parameters"], update["names"], strict=True) if pair[1] in program.whole_parameters
    ]
    owners = {}
    for value, name in sorted(whole, key=lambda pair: -pair[0].numel):
        rank = min(program.states[name].value.layout.mesh.ranks, key=load.__getitem__)
        load[rank] += value.numel
        owners[value] = DistAttr(ProcessMesh([rank], ["owner"]))
    return owners
