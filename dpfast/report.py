"""The answer to "is it working?", as text or HTML."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Any

import torch

from . import kernels
from .call.advice import advise
from .call.history import Figures, History
from .findings import Finding, listing
from .links import Route
from .options import Options
from .thresholds import MIB


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A wrapper's run so far. It prints the figures of a typical call, and the findings.

    The fields from `rows` to `route` describe the last call, and those of `typical` the median of the typical calls.
    Each list of figures has one entry for each of `device_ids`, and is empty before the first call.
    """

    devices: list[torch.device]
    rows: list[int]
    weights: list[float]  # pass these as `balance` to repeat the split
    seconds: list[float]  # the lane's forward, on its device
    peak_bytes: list[int]  # of its device, since torch.cuda.reset_peak_memory_stats; 0 on the CPU
    sent_bytes: list[int]  # by its device, in the call and its backward
    received_bytes: list[int]
    phases: dict[str, float]  # host seconds
    route: str  # "peer", "host", "mixed" or "local"
    backend: str
    findings: list[Finding]
    calls: int = 0
    row_range: tuple[int, int] = (0, 0)  # the smallest batch and the largest
    typical: Report | None = None
    replayed: int = 0  # calls that `graphs=True` replayed
    not_replayed: dict[str, int] = dataclasses.field(default_factory=dict)  # the other calls, by their reason
    ran_once: dict[str, int] = dataclasses.field(default_factory=dict)  # calls that had no replicas, by their reason
    joined: list[str] = dataclasses.field(default_factory=list)  # the ops for which they needed all rows on one device
    followed: int = 0  # calls in which other lanes followed the first, and ran no Python
    not_followed: dict[str, int] = dataclasses.field(default_factory=dict)  # calls that could not, by their reason

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The class has the other defaults."""
        vars(self).update({"not_replayed": {}, "ran_once": {}, "joined": [], "not_followed": {}} | state)

    def brief(self) -> str:
        """A line or two on the run, and the findings."""
        lines = []
        if self.typical is not None:
            shown = self.typical
            split = ", ".join(f"{rows} on {device}" for rows, device in zip(shown.rows, shown.devices, strict=True))
            lines.append(f"{self._run()}, typically cut as {split}; forward takes {max(shown.seconds) * 1000:.1f} ms")
            if any(self.peak_bytes):
                lines.append(f"peak MiB: {', '.join(f'{peak / MIB:.0f}' for peak in self.peak_bytes)}")
        return "\n".join([*lines, *self._ways(), *(f"- {finding}" for finding in self.findings)])

    def __repr__(self) -> str:
        table = [_HEADINGS, *(self.typical or self)._cells()] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in table]
        return "\n".join([*lines, *self._summary(), *(f"- {finding}" for finding in self.findings)])

    def _repr_html_(self) -> str:
        shown = self.typical or self
        columns = (None, None, shown.rows, shown.seconds, shown.peak_bytes, shown.sent_bytes, shown.received_bytes)
        rows = [f"<tr>{''.join(f'<th>{heading}</th>' for heading in _HEADINGS)}</tr>"]
        for lane, cells in enumerate(shown._cells()):
            bars = (_bar(cell, column, lane) for cell, column in zip(cells, columns, strict=True))
            rows.append(f"<tr>{''.join(bars)}</tr>")
        summary = "".join(f"<p>{html.escape(line)}</p>" for line in self._summary())
        items = "".join(f"<li>{html.escape(f.seen)} <b>{html.escape(f.fix)}</b></li>" for f in self.findings)
        return f"<table>{''.join(rows)}</table>{summary}<ul>{items}</ul>"

    def _cells(self) -> Iterator[tuple[str, ...]]:
        for lane, rows in enumerate(self.rows):
            sizes = (f"{column[lane] / MIB:.1f}" for column in (self.peak_bytes, self.sent_bytes, self.received_bytes))
            yield str(lane), str(self.devices[lane]), str(rows), f"{self.seconds[lane] * 1000:.1f}", *sizes

    def _summary(self) -> Iterator[str]:
        shown = self.typical or self
        if self.typical is not None and self.calls > 1:
            yield f"{self._run()}; the table has the median of {shown.calls} with {sum(shown.rows)} rows"
        if shown.phases:
            yield "host ms: " + ", ".join(f"{name} {seconds * 1000:.1f}" for name, seconds in shown.phases.items())
        yield f"route: {shown.route}, kernels: {self.backend}"
        if self.followed or self.not_followed:
            yield f"followers: in {self.followed} of {self.calls} calls, the first lane ran Python for the others"
            yield from (f"  {count} had none because {reason}" for reason, count in self.not_followed.items())
        yield from self._ways()

    def _run(self) -> str:
        rows = " to ".join(map(str, dict.fromkeys(self.row_range)))
        return f"{self.calls} {'call' if self.calls == 1 else 'calls'} of {rows} {'row' if rows == '1' else 'rows'}"

    def _ways(self) -> Iterator[str]:
        if self.ran_once:
            joined = f"joined for {listing(self.joined, 8)}" if self.joined else "nothing was joined"
            yield f"{sum(self.ran_once.values())} of {self.calls} calls ran once, on the whole batch; {joined}"
            yield from (f"  {count} because {reason}" for reason, count in self.ran_once.items())
        if self.replayed or self.not_replayed:
            yield f"graphs: {self.replayed} of {self.replayed + sum(self.not_replayed.values())} calls replayed"
            yield from (f"  {count} ran eagerly because {reason}" for reason, count in self.not_replayed.items())


_HEADINGS = ("lane", "device", "rows", "forward ms", "peak MiB", "sent MiB", "received MiB")


def _bar(cell: str, column: Sequence[float] | None, lane: int) -> str:
    if not column or not max(column):
        return f"<td>{cell}</td>"
    percent = f"{100 * column[lane] / max(column):.0f}%"
    return f'<td style="background: linear-gradient(90deg, #4c78a866 {percent}, transparent {percent})">{cell}</td>'


def describe(history: History) -> Report:
    """It waits for the devices."""
    devices = list(history.options.devices)
    backend = kernels.backend() if any(device.type == "cuda" for device in devices) else "torch"
    known = list(history.findings)
    if (last := history.last) is None:
        if len(devices) < 2:
            seen = f"Nothing is split: the module runs as it is, on {'one device' if devices else 'no GPU'}."
            known.append(Finding(seen, "If you expected more, run python -m dpfast doctor."))
        elif not known:
            known.append(
                Finding("No call has gone through the wrapper yet.", "Call it, not its .module, then ask again.")
            )
        return Report(devices, [], [], [], [], [], [], {}, "local", backend, known)
    typical = _median(history.typical()[1], history.options, backend)
    return dataclasses.replace(
        _median([last], history.options, backend),
        findings=[*known, *advise(history, typical.peak_bytes, typical.route, backend)],
        calls=history.calls,
        row_range=history.row_range,
        typical=typical,
        replayed=history.replayed,
        not_replayed=history.not_replayed.copy(),
        ran_once=history.ran_once.copy(),
        joined=list(history.joined),
        followed=history.followed,
        not_followed=history.not_followed.copy(),
    )


def _median(calls: Sequence[Figures], options: Options, backend: str) -> Report:
    """The median of each figure, over calls that have the same split."""
    devices, route = list(options.devices), Route(options.peer_access)
    seconds = [{watch.lane.index: watch.seconds() for watch in call.watches} for call in calls]
    traffic = [{link: n for link, n in dict(call.traffic).items() if link[0] != link[1]} for call in calls]
    phases = [dict(call.phases) for call in calls]
    links = {link for sent in traffic for link in sent if link[0].type == link[1].type}
    routes = {"peer" if route.is_direct(*link) else "host" for link in links}

    def through(device: torch.device, end: int) -> int:
        return median_low(sum(n for link, n in sent.items() if link[end] == device) for sent in traffic)

    return Report(
        devices,
        list(calls[-1].plan.sizes),
        list(calls[-1].plan.shares),
        [median_low(call.get(lane, 0.0) for call in seconds) for lane in range(len(devices))],
        [torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0 for device in devices],
        [through(device, 0) for device in devices],
        [through(device, 1) for device in devices],
        {name: median_low(call[name] for call in phases if name in call) for name in max(phases, key=len)},
        "mixed" if len(routes) > 1 else next(iter(routes), "local"),
        backend,
        [],
        calls=len(calls),
    )
