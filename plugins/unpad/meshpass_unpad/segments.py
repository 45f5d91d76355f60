"""Cutting packed queries and keys into runs that attend only to each other, such as samples or documents."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

FULL, CAUSAL = -1, -2


class Segment(NamedTuple):
    """Ranges of packed rows. `mask` is `FULL`, `CAUSAL`, or where its own starts among the cells."""

    first_query: int
    queries: int
    first_key: int
    keys: int
    mask: int


def find_segments(
    mask: Tensor | None,
    mask_sizes: list[int],
    live_queries: Tensor,
    live_keys: Tensor,
    query_length: int,
    key_length: int,
    is_causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """A table of segments on the host, where the queries and the keys of each end, and the masks of irregular ones.

    `mask` is flat, and `mask_sizes` are its last two. Together the segments have every query and every key, in order.
    """
    device, numbers = live_queries.device, live_queries.nonzero()[:, 0]
    samples, positions = numbers // query_length, numbers % query_length
    live_keys = live_keys.view(-1, key_length)
    places = (live_keys.flatten().cumsum(0) - 1).view_as(live_keys)
    if mask is None:  # The live keys of a sample are its first ones.
        allowed, first = None, torch.zeros_like(positions)
        last = positions if is_causal else live_keys.sum(1)[samples] - 1
        counts = last + 1
    else:
        allowed = (
            mask.view(-1, *mask_sizes).expand(len(live_keys), query_length, key_length)[samples, positions]
            & live_keys[samples]
        )
        bits = allowed.view(torch.uint8)
        first, last = bits.argmax(1), key_length - 1 - bits.flip(1).argmax(1)
        counts = bits.sum(1, dtype=torch.int32).long()
    ranges = torch.stack([places[samples, first], places[samples, last] + 1, counts]).cpu()
    segments, cells, used = [], [], 0
    for segment in _cut(ranges, int(live_keys.sum())):
        if segment.mask >= 0:
            assert allowed is not None
            rows, keys = slice(segment.first_query, segment.first_query + segment.queries), _keys_of(segment)
            cells.append(allowed[rows, live_keys.flatten().nonzero()[keys, 0] % key_length].flatten())
            segment, used = segment._replace(mask=used), used + len(cells[-1])
        segments.append(segment)
    table = torch.tensor(segments, dtype=torch.int64).view(-1, len(Segment._fields))
    ends = torch.nn.functional.pad(table[:, [1, 3]].t().cumsum(1), (1, 0)).to(device, torch.int32).contiguous()
    return table, ends, torch.cat(cells) if cells else live_queries.new_empty(0)


def _keys_of(segment: Segment) -> slice:
    return slice(segment.first_key, segment.first_key + segment.keys)


def _cut(ranges: Tensor, keys: int) -> list[Segment]:
    """From the range and the number of each query's keys."""
    (starts, stops, counts), found = ranges.unbind(), list[Segment]()
    reach = torch.where(counts == 0, 0, stops).cummax(0).values
    starts, stops = torch.where(counts == 0, reach, starts), torch.where(counts == 0, reach, stops)
    later = starts.flip(0).cummin(0).values.flip(0)
    is_last = torch.cat([reach[:-1] <= later[1:], torch.ones(min(len(counts), 1), dtype=torch.bool)])
    query = key = 0
    for end in (is_last.nonzero()[:, 0] + 1).tolist():
        first, stop, own = int(later[query]), int(reach[end - 1]), counts[query:end]
        if first > key:
            found.append(Segment(query, 0, key, first - key, FULL))
        steps = torch.arange(1, end - query + 1)
        is_causal = end - query == stop - first and own.equal(steps) and stops[query:end].equal(first + steps)
        kind = CAUSAL if is_causal else FULL if bool((own == stop - first).all()) else 0
        found.append(Segment(query, end - query, first, stop - first, kind))
        query, key = end, stop
    return found + [Segment(query, 0, key, keys - key, FULL)] * (keys > key)
