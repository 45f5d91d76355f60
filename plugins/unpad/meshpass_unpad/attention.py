"""Attention on packed rows, within each segment. Tensors are `[1, heads, rows, width]`, and keys may be grouped."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from meshpass.plugin import Op, prefers_flash
from meshpass_unpad.segments import CAUSAL, FULL, Segment

aten = torch.ops.aten
_LARGEST_FLASH_HEAD, _MASK_ALIGNMENT = 256, 16


def has_kernel(attention: Op, device: torch.device) -> bool:
    """Whether this device attends on such packed rows, by kernels that `sdpa_kernel` allows."""
    needed = "FLASH_ATTENTION" if device.type == "cpu" else "EFFICIENT_ATTENTION"  # That is for segments with a mask.
    if not prefers_flash(attention, device) or needed not in attention.tags.get("attention.backends", [needed]):
        return False
    dtype, width = attention["query"].tensor_dtype, attention["query"].shape[-1]
    if width != attention["value"].shape[-1] or not dtype.is_floating_point:
        return False
    is_old = device.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)
    fits_flash = dtype.itemsize == 2 and width % 8 == 0 and width <= _LARGEST_FLASH_HEAD and not is_old
    return device.type == "cpu" or (device.type == "cuda" and fits_flash)


def _like(rows: Tensor) -> Tensor:
    """With the heads of a row side by side, as projections and flash attention have them."""
    return rows.new_empty(1, rows.shape[2], rows.shape[1], rows.shape[3]).transpose(1, 2)


def allocate_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The result, and the log of each softmax's sum."""
    return _like(query), query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))


def allocate_gradients(_gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """Those of query, key and value."""
    return _like(query), _like(key), _like(value)


def forward(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor, ends: Tensor, cells: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """A query that may look at no key gets zeros, as from torch."""
    segments = list(map(Segment._make, table.tolist()))
    if query.is_cuda and (settings := _flash_settings(segments, ends)):
        made = aten._flash_attention_forward(*map(_by_rows, (query, key, value)), *settings, False, scale=scale)
        return made[0][None].transpose(1, 2), made[1][None]
    result, log_sums = allocate_results(query)
    for segment, queries, keys in _ranges(segments):
        if not (segment.queries and segment.keys):
            result[queries] = log_sums[queries] = 0
            continue
        operands, mask = _operands(query[queries], key[keys], value[keys]), _mask_of(segment, cells, log_sums)
        if query.is_cuda:
            made = _efficient_forward(operands, mask, segment.mask == CAUSAL, scale)
        else:
            made = aten._scaled_dot_product_flash_attention_for_cpu(
                *operands, 0.0, segment.mask == CAUSAL, attn_mask=mask, scale=scale
            )
        result[queries], log_sums[queries] = made[0], made[1][..., : segment.queries]
    return result, log_sums


def backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_sums: Tensor,
    table: Tensor,
    ends: Tensor,
    cells: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    """The gradients of query, key and value."""
    segments = list(map(Segment._make, table.tolist()))
    if query.is_cuda and (settings := _flash_settings(segments, ends)):
        tensors = map(_by_rows, (gradient, query, key, value, result))
        made = aten._flash_attention_backward(*tensors, log_sums[0], *settings, *_no_draws(query), scale=scale)
        return tuple(one.contiguous()[None].transpose(1, 2) for one in made)
    gradients = of_query, of_key, of_value = allocate_gradients(gradient, query, key, value)
    for segment, queries, keys in _ranges(segments):
        if not (segment.queries and segment.keys):
            of_query[queries] = of_key[keys] = of_value[keys] = 0
            continue
        given = _operands(gradient[queries], query[queries], key[keys], value[keys], result[queries])
        mask, is_causal = _mask_of(segment, cells, log_sums), segment.mask == CAUSAL
        if query.is_cuda:
            made = _efficient_backward(given[0], given[1:4], mask, is_causal, scale)
        else:
            made = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *given, log_sums[queries], 0.0, is_causal, attn_mask=mask, scale=scale
            )
        of_query[queries], of_key[keys], of_value[keys] = made
    return gradients


def _ranges(segments: list[Segment]) -> Iterator[tuple[Segment, tuple[slice, ...], tuple[slice, ...]]]:
    lead = slice(None), slice(None)
    for one in segments:
        queries, keys = (
            slice(one.first_query, one.first_query + one.queries),
            slice(one.first_key, one.first_key + one.keys),
        )
        yield one, (*lead, queries), (*lead, keys)


def _operands(*tensors: Tensor) -> list[Tensor]:
    """Most CPUs emulate half precision, far more slowly than they cast."""
    dense = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors)
    return [tensor.float() if tensor.is_cpu and tensor.dtype.itemsize == 2 else tensor for tensor in dense]


def _mask_of(segment: Segment, cells: Tensor, like: Tensor) -> Tensor | None:
    if segment.mask in (FULL, CAUSAL):
        return None
    allowed = cells[segment.mask : segment.mask + segment.queries * segment.keys].view(1, 1, segment.queries, -1)
    return torch.where(allowed, like.new_zeros(()), -torch.inf)


def _flash_settings(segments: list[Segment], ends: Tensor) -> tuple[Any, ...] | None:
    """One call takes all segments, if they are all causal or all unmasked. One query and one key count as either."""
    kinds = {one.mask for one in segments if one.queries * one.keys > 1}
    if not segments or not (kinds <= {CAUSAL} or kinds == {FULL}):
        return None
    longest = max(one.queries for one in segments), max(one.keys for one in segments)
    return ends[0], ends[1], *longest, 0.0, kinds == {CAUSAL}


def _by_rows(tensor: Tensor) -> Tensor:
    return _operands(tensor[0].transpose(0, 1))[0]


def _no_draws(like: Tensor) -> list[Tensor]:
    """Without dropout, flash attention reads no state of a generator."""
    return [like.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]


def _for_efficient(operands: list[Tensor], mask: Tensor | None) -> list[Any]:
    """That kernel takes no groups, and needs each row of a mask to be aligned."""
    query, *shared = operands
    keys = [tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in shared]
    if mask is not None:
        padded = torch.nn.functional.pad(mask.to(query.dtype), (0, -mask.shape[-1] % _MASK_ALIGNMENT))
        mask = padded[..., : mask.shape[-1]].expand(1, query.shape[1], -1, -1)
    return [query, *keys, mask]


def _efficient_forward(operands: list[Tensor], mask: Tensor | None, is_causal: bool, scale: float) -> Any:
    given = _for_efficient(operands, mask)
    return aten._scaled_dot_product_efficient_attention(*given, True, 0.0, is_causal, scale=scale)


def _efficient_backward(
    gradient: Tensor, operands: list[Tensor], mask: Tensor | None, is_causal: bool, scale: float
) -> list[Tensor]:
    """Forward runs again, since its sums have a padded layout of their own."""
    given, made = _for_efficient(operands, mask), _efficient_forward(operands, mask, is_causal, scale)
    of_query, *of_copies, _ = aten._scaled_dot_product_efficient_attention_backward(
        gradient.contiguous(), *given, *made, 0.0, [True, True, True, False], is_causal, scale=scale
    )
    return [of_query, *(one.unflatten(1, (operands[1].shape[1], -1)).sum(2) for one in of_copies)]
