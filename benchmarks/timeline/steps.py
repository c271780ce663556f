"""Make one step's lines out of those of several steps in a row.

The first step is marked with scopes, which slows Python down. The later ones supply its real CPU times, and show which
of its records they wait for.
"""

from __future__ import annotations

import collections
import functools
import itertools
import statistics
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tests.vgpu.recording import Line

from .entries import MAIN

# Lines that every step has. Records are not among them, since the allocators make theirs as blocks happen to be freed.
_ANCHORS = {"call", "node", "kernel", "copy", "wait", "sync", "nccl", "replay", "replayed", "begin", "end"}
NEXT_NODE = "autograd::engine::evaluate_function"
_NAMED = ("call", "node", "kernel")


class _Place(NamedTuple):
    """What finds the same anchor in another step."""

    thread: str
    kind: str
    calls: tuple[str, str]  # the anchor before, and this one
    devices: tuple[int, int]  # of those two
    number: int  # among the anchors that are alike in all that


def at_reference_speed(lines: Sequence[Line]) -> list[Line]:
    """Take out the lines of the kind `slowness`, and divide each other's time by the mean of the two around it."""
    readings = [float(line.fields[0]) for line in lines if line.kind == "slowness"] or [1.0]
    around = map(statistics.fmean, itertools.pairwise([readings[0], *readings, readings[-1]]))
    scaled, slowness = [], next(around)
    for line in lines:
        if line.kind == "slowness":
            slowness = next(around)
        else:
            scaled.append(_taking(line, line.spent / slowness))
    return scaled


def _taking(line: Line, seconds: float) -> Line:
    """`_replace` is slow, and a step has tens of thousands of lines."""
    return Line(*line[:-1], seconds)


def split(lines: Sequence[Line]) -> list[list[Line]]:
    """Each step lies between the main thread's notes `begin` and `end`."""
    steps: list[list[Line]] = []
    for line in lines:
        if line.kind == "begin":
            steps.append([])
        if steps:
            steps[-1].append(line)
    return steps


def thread_names(step: Sequence[Line]) -> dict[int, str]:
    """A lane's thread is named for its last kernel's device, since nn.DataParallel starts new threads at each call."""
    devices = {line.thread: line.device for line in step} | {x.thread: x.device for x in step if x.kind == "kernel"}
    return {thread: f"lane {device}" for thread, device in devices.items()} | {step[0].thread: MAIN}


def retimed(marked: Sequence[Line], timed: Sequence[Sequence[Line]]) -> list[Line]:
    """Give each stretch between two calls its median CPU time in the `timed` steps, shared among its scopes as before.

    The profile hook swells a short visit to the wrapper from within the model. So where the model also runs between
    the same two calls with no visit, the wrapper's part is the difference.
    """
    samples: dict[_Place, list[float]] = collections.defaultdict(list)
    for step in timed:
        for place, stretch in _stretches(step):
            samples[place].append(sum(step[at].spent for at in stretch))
    lines, own = list(marked), _in_wrapper(marked)
    for at in {line.thread: at for at, line in reversed(list(enumerate(marked)))}.values():
        lines[at] = _taking(lines[at], 0.0)  # a thread's first line has the time of steps that were not recorded
    stretches = [(place, ats, statistics.median(samples[place])) for place, ats in _stretches(marked) if samples[place]]
    undisturbed: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    for place, stretch, seconds in stretches:
        if not any(own[at] for at in stretch):
            undisturbed[place.calls].append(seconds)
    usual = {calls: statistics.median(times) for calls, times in undisturbed.items()}
    for place, stretch, seconds in stretches:
        visits = [at for at in stretch if own[at]]
        shares = [(stretch, seconds)]
        if visits and place.calls in usual and not own[stretch[0]] and not own[stretch[-1]]:
            added = max(seconds - usual[place.calls], 0.0)
            shares = [(visits, added), ([at for at in stretch if not own[at]], seconds - added)]
        for part, share in shares:
            if total := sum(lines[at].spent for at in part):
                for at in part:
                    lines[at] = _taking(lines[at], lines[at].spent * share / total)
    return lines


def _in_wrapper(step: Sequence[Line]) -> list[bool]:
    """For each line, whether the time before it was spent in a wrapper's own code."""
    owners: dict[int, str] = collections.defaultdict(str)
    flags = []
    for line in step:
        flags.append(bool(owners[line.thread]))
        if line.kind == "scope":
            owners[line.thread] = line.fields[1]
    return flags


def earlier_events(steps: Sequence[Sequence[Line]]) -> dict[int, tuple[int, int]]:
    """For each event that the first step awaits but does not record: its twin in that step, and how old it is."""
    recorded = {int(line.fields[0]) for line in steps[0] if line.kind == "record"}
    awaited_in = functools.cache(lambda number: _awaited(steps[number]))
    twins: dict[int, tuple[int, int]] = {}
    for place, event in awaited_in(0).items():
        for lag in range(1, len(steps)):
            if event not in recorded and event not in twins and (awaited := awaited_in(lag)).get(place) in recorded:
                twins[event] = awaited[place], lag
    return twins


def _awaited(step: Sequence[Line]) -> dict[_Place, int]:
    return {place: int(step[ats[-1]].fields[0]) for place, ats in _stretches(step) if place.kind in ("wait", "sync")}


def _stretches(step: Sequence[Line]) -> Iterator[tuple[_Place, list[int]]]:
    """Each anchor's place, with the positions of its thread's lines since the anchor before."""
    names = thread_names(step)
    seen: dict[Hashable, int] = {}
    stretches: dict[int, list[int]] = collections.defaultdict(list)
    previous: dict[int, tuple[str, int]] = collections.defaultdict(lambda: ("", 0))
    for at, (thread, device, _, kind, fields, _) in enumerate(step):
        stretches[thread].append(at)
        if kind in _ANCHORS:
            name = f"{kind} {fields[0]}" if kind in _NAMED else kind
            if NEXT_NODE in name:  # the order in which lanes take turns in backward differs between steps
                name, device = NEXT_NODE, 0
            before, its_device = previous[thread]
            key = names[thread], kind, (before, name), (its_device, device)
            previous[thread] = name, device
            number = seen[key] = seen.get(key, 0) + 1
            yield _Place(*key, number), stretches.pop(thread)
