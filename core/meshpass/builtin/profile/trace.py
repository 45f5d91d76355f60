"""From what torch's profiler recorded on one rank to that rank's part of a trace, in the Trace Event Format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from meshpass.builtin.profile.labels import START, WAIT, Communication

MEETING, STEP = "meshpass meeting", "step"

Event = dict[str, Any]
Span = tuple[int, int]
"""A start and an end on a rank's own clock, in nanoseconds."""

_THREADS_A_RANK = 1000
"""Perfetto takes a thread's number to be unique in the whole trace."""


def clock_offset(first: Sequence[Span], other: Sequence[Span]) -> tuple[int, int]:
    """What to add to a rank's times to get the first rank's, and the most that this can be off by.

    No rank leaves a meeting before all have come to it, which bounds the offset from both sides. Clocks that agree
    within those bounds, as those of one host do, are left alone.
    """
    if first is other:
        return 0, 0
    least = max(came - left for (came, _), (_, left) in zip(first, other, strict=True))
    most = min(left - came for (_, left), (came, _) in zip(first, other, strict=True))
    offset = 0 if least <= 0 <= most else (least + most) // 2
    return offset, max(most - offset, offset - least)


class RankTrace:
    """One rank as one process: the thread of its step, its communication in flight, other threads and GPU streams."""

    def __init__(self, exported: Mapping[str, Any], started: Sequence[Communication], rank: int) -> None:
        self._started, self._rank = started, rank
        self._base = int(exported.get("baseTimeNanoseconds", 0))
        self._recorded = [event for event in exported["traceEvents"] if event.get("cat") != "Trace"]
        ranges = [event for event in self._recorded if event.get("cat") == "user_annotation"]
        self.meetings = sorted(self._span(event) for event in ranges if event["name"] == MEETING)
        self._step = max((event for event in ranges if event["name"] == STEP), key=lambda event: event["dur"])

    def _span(self, event: Event) -> Span:
        start = self._base + round(event["ts"] * 1000)
        return start, start + round(event.get("dur", 0) * 1000)

    def events(self, origin: int) -> list[Event]:
        """The events of the step, timed from `origin` on this rank's clock."""
        main = (self._step["pid"], self._step["tid"])
        tracks: dict[str, list[Event]] = {"step": []}
        flights: dict[int, list[Event]] = {}
        for recorded in self._recorded:
            if recorded.get("ph") not in ("X", "s", "f") or recorded["ts"] < self._step["ts"]:
                continue
            on_main, name = (recorded["pid"], recorded["tid"]) == main, recorded["name"]
            if on_main and name.startswith("gloo:"):  # These end on another thread, so they do not nest.
                continue
            event = {**recorded, "ts": (self._span(recorded)[0] - origin) / 1000}
            if "id" in event:
                event["id"] = event["id"] * 2**20 + self._rank
            for prefix, verb in ((START, "start"), (WAIT, "wait for")):
                if name.startswith(prefix):
                    number = int(name.removeprefix(prefix))
                    what = self._started[number]
                    event.update(name=f"{verb} {what.name}", cat="communication", args=_details(what, number))
                    if on_main:
                        flights.setdefault(number, []).append(event)
            kind = "thread" if recorded["pid"] == main[0] else "GPU stream"
            tracks.setdefault("step" if on_main else f"{kind} {recorded['tid']}", []).append(event)
        return self._as_process({"step": tracks["step"], **self._in_flight(flights), **tracks})

    def _in_flight(self, flights: Mapping[int, list[Event]]) -> dict[str, list[Event]]:
        """A slice from each start to the end of its wait. Slices that overlap take further tracks."""
        lanes: list[list[Event]] = []
        for number, events in sorted(flights.items()):
            start, end = min(event["ts"] for event in events), max(event["ts"] + event["dur"] for event in events)
            lane = next((lane for lane in lanes if lane[-1]["ts"] + lane[-1]["dur"] < start), [])
            if not lane:
                lanes.append(lane)
            name = self._started[number].name
            lane.append({**events[0], "name": name, "cat": "in flight", "ts": start, "dur": round(end - start, 3)})
        return {f"in flight {index + 1}": lane for index, lane in enumerate(lanes)}

    def _as_process(self, tracks: Mapping[str, list[Event]]) -> list[Event]:
        pid = self._rank + 1  # Perfetto takes process 0 for the system's idle task.
        found: list[Event] = [
            {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"rank {self._rank}"}},
            {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": self._rank}},
        ]
        for index, (name, events) in enumerate(tracks.items()):
            place = {"pid": pid, "tid": (2**20 + pid * _THREADS_A_RANK) + index}
            found.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})
            found.append({"ph": "M", "name": "thread_sort_index", **place, "args": {"sort_index": index}})
            found += [event | place for event in events]
        return found


def _details(what: Communication, number: int) -> dict[str, Any]:
    return {"bytes": what.nbytes, "origin": what.origin, "number": number}
