"""The arithmetic and the memory traffic of ops and kernel calls."""

from __future__ import annotations

import math

import torch

from meshpass._torch import schema
from meshpass.codegen.calls import Call, Intrinsic
from meshpass.cost.cluster import Cluster
from meshpass.ir import Op, OpDist, OpRecord
from meshpass.ir.signature import kind_of, name_arguments
from meshpass.layout import local_shape, typical
from meshpass.ops import Meta

_CPU_ATTENTION_EFFICIENCY = 0.45
"""Its share of the rate of a large matmul."""


def tensor_bytes(meta: Meta) -> int:
    """The bytes of a tensor's elements, of which an expanded dim repeats one."""
    shape = typical(meta.shape)
    sizes: list[int] = [size if stride else min(size, 1) for size, stride in zip(shape, meta.stride, strict=True)]
    return math.prod(sizes) * meta.dtype.itemsize


def op_seconds(op: Op, cluster: Cluster, dist: OpDist | None = None) -> float:
    """A quick estimate for one run of a forward op on its busiest rank, as it is laid out or under `dist`."""
    dist = dist or op.dist
    values = (*op.operands, *op.results)
    shapes = [value.shape for value in values]
    if dist is not None:
        layouts = (*dist.operands, *dist.results)
        shapes = [local_shape(shape, one, one.mesh.ranks[0]) for shape, one in zip(shapes, layouts, strict=True)]
    if not op.results or (record := op.record).is_view:
        return 0.0
    count, shapes = len(op.operands), typical(shapes)
    sizes = [math.prod(shape) * (v.dtype.itemsize if v.dtype else 0) for shape, v in zip(shapes, values, strict=True)]
    nbytes = 2 * sum(sizes[count:]) if record.is_lookup else sum(sizes)
    flops = record.flops(shapes[:count], shapes[count:], op.args) if record.flops else 0.0
    seconds = cluster.device_seconds(flops, nbytes, op.results[0].dtype or torch.float32)
    return seconds + cluster.call_overhead if cluster.device == "cpu" else max(seconds, cluster.call_overhead)


def call_seconds(call: Call, cluster: Cluster) -> float:
    """The device's time for one line of generated code."""
    read = [var.tensor for var in call.read if var.meta]
    made = [var.tensor for var in call.made if var.meta]
    kernel, memories = call.kernel, {var.memory for var in call.read}
    fresh = sum(tensor_bytes(var.meta) for var in call.made if var.meta and var.memory not in memories)
    is_free = call.function in (Intrinsic.TOTAL, Intrinsic.STORE) or not (read or made)
    if is_free or (made and not fresh and not call.name.endswith("_")):
        return 0.0
    if call.function is Intrinsic.ACCUMULATE_PRODUCT:
        kernel = torch.ops.aten.mm.default
    record = OpRecord() if kernel is None or call.op is None else call.op.table.of(kind_of(kernel), kernel)
    flops = 0.0
    if kernel is not None and record.flops is not None:
        named = {argument.name for argument in schema(kernel).arguments}  # `mm` may have been given an `out`.
        kwargs = {name: arg for name, arg in call.kwargs.items() if name in named}
        args = name_arguments(kernel, call.args, kwargs) if call.kernel else {}
        # A CPU's attention works in blocks too large to skip the masked half of a short sequence.
        is_cpu_attention = cluster.device == "cpu" and "is_causal" in args
        args |= {"is_causal": False} if is_cpu_attention else {}
        flops = record.flops([typical(meta.shape) for meta in read], [typical(meta.shape) for meta in made], args)
        flops /= _CPU_ATTENTION_EFFICIENCY if is_cpu_attention else 1
    nbytes = 2 * sum(map(tensor_bytes, made)) if record.is_lookup else _traffic(call, read, made)
    return cluster.device_seconds(flops, nbytes, (read or made)[0].dtype) + cluster.allocation_seconds(fresh)


def _traffic(call: Call, read: list[Meta], made: list[Meta]) -> int:
    """The bytes that a kernel reads and writes."""
    if call.function in (Intrinsic.ACCUMULATE, Intrinsic.ACCUMULATE_ROWS, Intrinsic.ADD_ROWS):
        return 3 * tensor_bytes(read[call.function is Intrinsic.ADD_ROWS])
    if call.function is Intrinsic.ACCUMULATE_PRODUCT:
        left, right = read[:2]
        elements: int = typical(left.shape[0] * right.shape[1])
        return tensor_bytes(left) + tensor_bytes(right) + 2 * elements * left.dtype.itemsize
    return sum(map(tensor_bytes, (*read, *made)))
