"""Print SIMULATED step times as Markdown. No GPU ran any of them.

steps      the time of a step in ms, and the targets. It exits with 1 if one is missed and --strict is given
memory     the peak memory of each GPU, and pinned memory, measured on virtual GPUs
hosts      dpfast over DDP under other hosts
explain    where each step's time goes
published  the simulator against published times
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import gc
import itertools
import json
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from ..harness.tables import markdown
from . import goals, published, results, store
from .cases import CONTESTANTS, LOOPS, WORKLOADS, Case
from .explain import explain
from .hosts import HOSTS
from .machines import MACHINES
from .replay import Replay, chrome_trace

Entrants = list[tuple[str, Case, list[str]]]  # a machine's name, a case on it, and its contestants
_SHOWN = {
    "steps": ["one", "ddp", "dp", "dpfast", "graphs"],
    "memory": ["one", "dp", "dpfast"],
    "hosts": ["ddp", "dpfast"],
    "explain": ["dpfast"],
}


def entrants(options: argparse.Namespace) -> Entrants:
    """Unless they are asked for, graphs are left out of the cases where they have no target."""
    found = []
    for machine, workload, loop in itertools.product(options.machines, options.workloads, options.loops):
        shown = [
            name for name in _SHOWN[options.table] if name != "graphs" or goals.counts_graphs(machine, workload, loop)
        ]
        case = Case(workload, MACHINES[machine], HOSTS[options.host], options.keep, loop, options.recordings)
        found.append((machine, case, options.contestants or shown))
    return found


def report(cases: Entrants, options: argparse.Namespace) -> bool:
    """Whether every target is met."""
    timed = options.table == "steps"
    row_of = functools.partial(results.row_of, timed=timed)
    with ProcessPoolExecutor(options.jobs) if options.jobs > 1 else contextlib.nullcontext() as pool:
        rows = list((pool.map if pool else map)(row_of, *zip(*cases, strict=True)))
    if timed:
        print(f"Simulated milliseconds for a step, with the {options.host} host.", end=" ")
        print(f"Each is a median, with the range of its recordings ({options.recordings} of each):")
    else:
        print("Peak GiB on virtual GPUs, as the first GPU / the fullest of the others:")
    figures = goals.figures(rows)
    print("", (results.times if timed else results.memory)(rows), sep="\n")
    print("", results.extremes(rows), "", results.goals(figures), sep="\n")
    for row in rows:
        for name, warnings in row["warnings"].items():
            for text in warnings:
                print(f"\n{row['machine']}, {row['workload']}, {row['loop']}, {name} warned: {text}")
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(rows, indent=1) + "\n")
    return all(figure.met for figure in figures)


def other_hosts(cases: Entrants) -> str:
    rows = []
    for machine, case, contestants in cases:
        row: dict[str, Any] = {"Machine": machine, "Workload": case.workload, "Loop": case.loop}
        for title, host in HOSTS.items():
            time = dataclasses.replace(case, host=host).milliseconds
            row |= {f"{name}, {title} host": time(name) / time("ddp") for name in contestants if name != "ddp"}
        rows.append(row)
    return f"Simulated step time over DDP's, on the same host:\n\n{markdown(rows)}"


def write_traces(cases: Entrants, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for machine, case, contestants in cases:
        for name in contestants:
            spans = Replay(case.step(name), case.machine, case.host, trace=True).spans
            (folder / f"{machine}.{case.workload}.{case.loop}.{name}.json").write_text(json.dumps(chrome_trace(spans)))


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.timeline", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", nargs="?", choices=[*_SHOWN, "published"], default="steps")
    parser.add_argument("--machines", nargs="+", choices=MACHINES, default=list(MACHINES))
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, "bert-bf16-weights"], default=list(WORKLOADS))
    parser.add_argument("--loops", nargs="+", choices=LOOPS, help="default: both for steps, and else ahead")
    parser.add_argument("--recordings", type=int, help="of each case (default: 3 for steps and published, and else 1)")
    parser.add_argument(
        "--contestants", nargs="+", choices=CONTESTANTS, help="sharded and no_extension run only if named"
    )
    parser.add_argument("--host", choices=HOSTS, default="real")
    parser.add_argument("--json", type=Path, help="also write the rows of steps or memory here")
    parser.add_argument("--traces", type=Path, help="a folder for timelines, to open in ui.perfetto.dev")
    parser.add_argument("--keep", type=Path, default=store.FOLDER, help="where recordings are kept and reused")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes work at once (default: 1)")
    parser.add_argument("--strict", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args(arguments)
    is_full = options.table in ("steps", "published")
    options.loops = options.loops or (LOOPS if is_full else LOOPS[:1])
    options.recordings = (3 if is_full else 1) if options.recordings is None else options.recordings
    for name in ("jobs", "recordings"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} is {getattr(options, name)}. Give 1 or more.")
    options.keep = options.keep.resolve()
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    if options.table == "published":
        print(published.table(HOSTS[options.host], options.keep, options.jobs, options.recordings))
        return 0
    cases, also = entrants(options), ["ddp"] * (options.table == "hosts")
    keys = [key for _, case, contestants in cases for name in (*contestants, *also) for key in case.keys(name)]
    store.record_missing(keys, options.keep, options.jobs)
    if options.traces:
        write_traces(cases, options.traces)
    if options.table == "hosts":
        print(other_hosts(cases))
    elif options.table == "explain":
        for machine, case, contestants in cases:
            for name in contestants:
                print(f"## {machine}, {case.workload}, {case.loop}, {name} (simulated)\n\n{explain(case, name)}\n")
    elif not report(cases, options) and options.strict:
        return 1
    return 0


if __name__ == "__main__":
    gc.set_threshold(1_000_000)  # a replay makes many objects and few cycles
    try:
        sys.exit(main())
    except store.RecordingError as error:
        sys.exit(str(error))
