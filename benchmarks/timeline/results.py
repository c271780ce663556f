"""A row of figures for each case, and the tables that are printed from those rows."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from ..harness.tables import Figure, cell, markdown
from .cases import CONTESTANTS, WORKLOADS, Case
from .goals import MIB, OVER_DDP, Row

GIB = 1 << 30


def row_of(machine: str, case: Case, contestants: Sequence[str], timed: bool) -> dict[str, Any]:
    """A time is the median of the recordings, and memory the highest."""
    row: dict[str, Any] = {"machine": machine, "workload": case.workload, "loop": case.loop}
    rest: dict[str, Any] = {field: {} for field in ("range", "peak_bytes", "pinned_bytes", "warnings")}
    for name in contestants:
        recordings = [case.recording(name, number) for number in range(case.recordings)]
        if timed:
            times = [case.replayed(name, recording) for recording in recordings]
            row[name], rest["range"][name] = statistics.median(times), [min(times), max(times)]
        if name != "ddp":
            rest["peak_bytes"][name] = max((recording.peak_bytes for recording in recordings), key=max)
            rest["pinned_bytes"][name] = max(recording.pinned_bytes for recording in recordings)
            rest["warnings"][name] = sorted({text for recording in recordings for text in recording.warnings})
    return row | {"recordings": case.recordings} | rest


def _title(row: Row) -> str:
    return str(WORKLOADS.get(row["workload"], row["workload"]))


def _by_machine(rows: Sequence[Row], line: Callable[[Row], dict[str, Any]]) -> str:
    tables = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: row["loop"]):
        tables[row["machine"]].append({row["machine"]: _title(row), "Loop": row["loop"], **line(row)})
    return "\n\n".join(map(markdown, tables.values()))


def times(rows: Sequence[Row]) -> str:
    def line(row: Row) -> dict[str, Any]:
        cells = {title: _time(row, name) for name, title in CONTESTANTS.items() if name in row}
        for other in ("dp", "ddp"):
            if "dpfast" in row and other in row:
                cells[f"dpfast / {CONTESTANTS[other]}"] = cell(row["dpfast"] / row[other])
        if "dpfast / DDP" in cells and (limit := OVER_DDP[row["loop"]].get(row["workload"])):
            cells["Its target"] = f"{limit:.2f}, {'met' if row['dpfast'] / row['ddp'] <= limit else 'missed'}"
        return cells

    return _by_machine(rows, line)


def _time(row: Row, name: str) -> str:
    low, high = map(cell, row["range"][name])
    return cell(row[name]) + ("" if low == high else f" ({low}-{high})")


def memory(rows: Sequence[Row]) -> str:
    def line(row: Row) -> dict[str, Any]:
        cells = {}
        for name, (first, *others) in row["peak_bytes"].items():
            cells[CONTESTANTS[name]] = f"{first / GIB:.2f}" + (f" / {max(others) / GIB:.2f}" if others else "")
        if "dpfast" in row["pinned_bytes"]:
            cells["dpfast's pinned MiB"] = f"{row['pinned_bytes']['dpfast'] / MIB:.0f}"
        return cells

    return _by_machine(rows, line)


def extremes(rows: Sequence[Row]) -> str:
    """The best, the median and the worst case of each ratio."""
    ratios: dict[str, list[tuple[float, str]]] = collections.defaultdict(list)
    for row in rows:
        peaks = {name: max(peak) for name, peak in row["peak_bytes"].items()}
        for title, figures, ours, other in (
            (f"Step time over `nn.DataParallel`'s, loop `{row['loop']}` (simulated)", row, "dpfast", "dp"),
            (f"Step time over DDP's, loop `{row['loop']}` (simulated)", row, "dpfast", "ddp"),
            (f"With `graphs=True`, over DDP's, loop `{row['loop']}` (simulated)", row, "graphs", "ddp"),
            (f"On plain torch, over `nn.DataParallel`'s, loop `{row['loop']}` (simulated)", row, "no_extension", "dp"),
            ("Peak memory of the fullest GPU over `nn.DataParallel`'s (virtual GPUs)", peaks, "dpfast", "dp"),
        ):
            if ours in figures and other in figures:
                ratios[title].append((figures[ours] / figures[other], f"{_title(row)}, {row['machine']}"))
    named, lines = "{:.2f}: {}".format, []
    for title, own in sorted(ratios.items(), key=lambda item: item[0].startswith("Peak")):
        median = statistics.median(ratio for ratio, _ in own)
        lines.append({"": title, "Best": named(*min(own)), "Median": median, "Worst": named(*max(own))})
    return markdown(lines)


def goals(figures: Sequence[Figure]) -> str:
    """For each goal, in how many cases it is met, and the case that is furthest from it."""
    groups = collections.defaultdict(list)
    for figure in figures:
        groups[figure.name.partition(": ")[0]].append(figure)
    lines = []
    for name, group in groups.items():
        worst, missed = max(group, key=lambda figure: figure.value / figure.target), sum(not own.met for own in group)
        verdict = f"MISSED in {missed} of {len(group)}" if missed else f"met in all {len(group)}"
        result = {"Its result": worst.row()["Result"], "Its target": worst.row()["Target"]}
        lines.append({"Goal": name, "Verdict": verdict, "Worst case": worst.name.partition(": ")[2], **result})
    return markdown(lines)
