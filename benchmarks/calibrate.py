"""Check the simulator against real GPUs: the costs that it assumes, then predicted beside measured step times.

    python benchmarks/calibrate.py [--workloads NAME ...] [--budget SECONDS]

It prints Markdown. Predictions need virtual GPUs too, for the recordings. With no real GPU it runs on virtual ones,
which checks the code and shows no GPU speed. It exits with 1 if a step fails other than by running out of memory.
"""

# ruff: noqa: E402 - the machine must be chosen before torch is imported
from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import math
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.harness import machine

MACHINE = machine.choose(real_gpus=1)

import torch

from benchmarks.harness import peaks, timing
from benchmarks.harness.costs import Costs
from benchmarks.harness.tables import markdown
from benchmarks.timeline import cases, store, workloads
from benchmarks.timeline.cases import Case
from benchmarks.timeline.hosts import Host
from tests.vgpu import recording


def measured_ms(name: str, contestant: str, gpus: list[torch.device]) -> float:
    workload, used = workloads.WORKLOADS[name], gpus[:1] if contestant == "one" else gpus
    model, optimizer = workload.prepare(contestant, [gpu.index for gpu in used])
    step = workload.stepper(model, optimizer, len(used))
    timing.seconds(step, used, workloads.WARM_UP)
    rounds, repeats = (3, 4) if MACHINE.real else (1, 1)  # several in a row, so that the host can run ahead
    return 1e3 * timing.medians({"": functools.partial(timing.seconds, step, used, repeats)}, rounds, warmup=0)[""]


def measured_rows(name: str, contestants: Sequence[str], gpus: list[torch.device]) -> Iterator[dict[str, Any]]:
    for contestant in contestants:
        row: dict[str, Any] = {"workload": name, "contestant": contestant}
        try:
            with contextlib.nullcontext() if MACHINE.real else recording.dry():
                row["measured"] = measured_ms(name, contestant, gpus)
        except (ImportError, torch.OutOfMemoryError) as error:
            row["skipped"] = str(error).partition(". ")[0]
        except Exception as error:  # noqa: BLE001 - the other rows may still run
            traceback.print_exc()
            row["failed"] = f"{type(error).__name__}: {error}".splitlines()[0]
        peaks.release()
        yield row


def predict(rows: list[dict[str, Any]], case: Case, host: Host) -> None:
    """Both predictions have this machine's GPUs and links. The first has the assumed host, and the second this one."""
    try:
        store.record_missing([key for row in rows for key in case.keys(row["contestant"])], case.folder)
    except store.RecordingError as error:
        for row in rows:
            row["skipped"] = f"no prediction: {error}"
        return
    for row in rows:
        row["predicted"] = case.milliseconds(row["contestant"])
        row["predicted_for_this_host"] = dataclasses.replace(case, host=host).milliseconds(row["contestant"])


def step_line(row: dict[str, Any]) -> dict[str, Any]:
    line = {"Workload": row["workload"], "Run as": cases.CONTESTANTS[row["contestant"]]}
    line |= {key.replace("_", " ").capitalize(): value for key, value in row.items() if isinstance(value, float)}
    if "predicted" in row:
        line["Its error"] = f"{row['predicted_for_this_host'] / row['measured'] - 1:+.0%}"
    return line | {key.capitalize(): row[key] for key in ("skipped", "failed") if key in row}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=cases.WORKLOADS, default=list(cases.PLAIN))
    parser.add_argument("--budget", type=float, default=math.inf, help="start no workload after this many seconds")
    parser.add_argument("--keep", type=Path, default=store.FOLDER, help="where recordings are kept and reused")
    parser.add_argument("--json", type=Path, default=machine.RESULTS / "calibrate.json")
    options = parser.parse_args(arguments)
    if not MACHINE.gpus:
        sys.exit("This needs a GPU, real or virtual, and there is neither.")
    deadline, gpus = time.monotonic() + options.budget, MACHINE.lanes(MACHINE.gpus)
    costs, rows = Costs(gpus, MACHINE.real), list[dict[str, Any]]()
    results = {"costs": {name: reading._asdict() for name, reading in costs.readings.items()}, "steps": rows}
    MACHINE.save(options.json, results)
    lines = [
        {"Cost": name, "Measured": measured, "Assumed": assumed or "by machine", "Unit": unit}
        for name, (measured, assumed, unit) in costs.readings.items()
    ]
    print(f"{MACHINE.heading(gpus)}\n\n{markdown(lines)}\n", flush=True)
    contestants = ["one", "graphs"] if len(gpus) == 1 else ["one", "dp", "dpfast", "sharded", "graphs"]
    for name in options.workloads:
        chosen = [each for each in contestants if each != "sharded" or workloads.WORKLOADS[name].training]
        if time.monotonic() >= deadline:
            rows.append({"workload": name, "contestant": "one", "skipped": "out of time"})
            continue
        for row in measured_rows(name, chosen, gpus):
            rows.append(row)
            MACHINE.save(options.json, results)
        measured = [row for row in rows if row["workload"] == name and "measured" in row]
        predict(measured, Case(name, costs.machine(), Host(), options.keep.resolve()), costs.host())
    MACHINE.save(options.json, results)
    caveat = "" if MACHINE.real else ". On virtual GPUs, neither these times nor their errors mean anything"
    print(f"Milliseconds for a step{caveat}:\n\n{markdown([step_line(row) for row in rows])}")
    return 1 if any("failed" in row for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
