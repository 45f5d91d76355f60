"""The mesh axis, and the layouts along it that every part of the plugin asks for."""

from __future__ import annotations

import torch

from meshpass.plugin import Builder, ProcessMesh, Replicate, Shape, Shard, Value

AXIS = "cp"
POSITIONS = Shard(2)
"""In `[batch, heads, length, width]`."""

KEYS = "context.keys"
"""Tags the gather of an attention's keys or values, which is no surprise to report."""


def mesh_of(builder: Builder) -> ProcessMesh:
    """Where the builder's ops run."""
    return builder.mesh or builder.program.mesh


def split(builder: Builder, value: Value, shard: Shard = POSITIONS) -> Value:
    """`value` with its positions spread over the ranks. The ops before and after it follow suit."""
    return value if value.shape[shard.dim] == 1 else builder.annotate(value, mesh_of(builder), {AXIS: shard})


def gathered(builder: Builder, value: Value, shard: Shard = POSITIONS) -> Value:
    """`value` on every rank, though each computes only its own positions."""
    whole = builder.annotate(split(builder, value, shard), mesh_of(builder), {AXIS: Replicate()}, spread=False)
    assert whole.producer is not None
    whole.producer.tags[KEYS] = True
    return whole


def with_size(shape: Shape, dim: int, size: int) -> Shape:
    """`shape` with another size along `dim`."""
    return (*shape[:dim], size, *shape[dim + 1 :])


def longest_shard(size: int, ranks: int) -> int:
    """What each of the first ranks holds of `size` positions or heads."""
    return (size + ranks - 1) // ranks


def enter(builder: Builder, value: Value, dim: int) -> Value:
    """This rank's shard along `dim`, padded with zeros to the longest."""
    own = longest_shard(value.shape[dim], mesh_of(builder).size(AXIS))
    return builder.to_local(value, {AXIS: Shard(dim)}, with_size(value.shape, dim, own))


def leave(builder: Builder, value: Value, dim: int, size: int) -> Value:
    """The ranks' shards, less their padding, as one tensor with `size` along `dim`."""
    return builder.from_local(value, {AXIS: Shard(dim)}, with_size(value.shape, dim, size))


def numbers(builder: Builder, count: int) -> Value:
    """0, 1, and so on."""
    return builder.call(torch.ops.aten.arange.default, count, dtype=torch.int64)
