"""The targets that the simulator judges. Each is skipped where a contestant that it needs was not run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..harness.tables import Figure
from .cases import PLAIN, WORKLOADS

Row = Mapping[str, Any]
MIB = 1 << 20
PINNED_MIB = 64
# Step time over DDP's with the default options, on every machine.
OVER_DDP = {
    "ahead": {
        **dict.fromkeys(("resnet50", "bert-32x512", "gpt2"), 1.03),
        **dict.fromkeys(("bert-16x128", "bert-padded", "lora", "infer-resnet50"), 1.30),
        "infer-bert": 1.75,
        "resnet50-codebook": 1.15,
    },
    "usual": {"resnet50": 1.50, "bert-32x512": 1.15, "gpt2": 1.15},
}
OVER_DP = dict.fromkeys(WORKLOADS, 1.0) | {"resnet50-codebook": 1.10}  # which nn.DataParallel gets wrong
AT_DDP, AT_DDP_MACHINES = 10, ("4x4090", "4xA100-PCIe", "8xA100-NVLink")
SHARDED = ("bert-32x512", "gpt2")


def figures(rows: Sequence[Row]) -> list[Figure]:
    """The part of a name before its colon is the goal, and the rest is the case."""
    return [*(figure for goal in (_of_times, _of_memory) for row in rows for figure in goal(row)), *_at_ddp(rows)]


def counts_graphs(machine: str, workload: str, loop: str) -> bool:
    return machine in AT_DDP_MACHINES and workload in PLAIN and loop == "ahead"


def _case(row: Row) -> str:
    return f"{row['machine']}, {row['workload']}, {row['loop']}"


def _of_times(row: Row) -> Iterator[Figure]:
    workload, is_ahead = row["workload"], row["loop"] == "ahead"
    limits = {
        ("dpfast", "ddp"): OVER_DDP[row["loop"]].get(workload),
        ("dpfast", "dp"): OVER_DP.get(workload),
        ("no_extension", "dp"): 1.05 if is_ahead and workload in PLAIN else None,
        ("sharded", "dpfast"): 1.15 if is_ahead and workload in SHARDED else None,
    }
    for (ours, other), limit in limits.items():
        if limit and ours in row and other in row:
            detail = f"{row[ours]:.1f} against {row[other]:.1f} ms"
            yield Figure(f"{ours} over {other}: {_case(row)}", row[ours] / row[other], "<=", limit, detail)


def _at_ddp(rows: Sequence[Row]) -> Iterator[Figure]:
    own = [row for row in rows if counts_graphs(row["machine"], row["workload"], row["loop"])]
    own = [row for row in own if {"ddp", "dpfast", "graphs"} <= row.keys()]
    if len(own) == len(PLAIN) * len(AT_DDP_MACHINES):
        count = sum(min(row["dpfast"], row["graphs"]) <= row["ddp"] for row in own)
        yield Figure(f"cases at or below ddp, with or without graphs: of {len(own)}", count, ">=", AT_DDP, "")


def _of_memory(row: Row) -> Iterator[Figure]:
    peaks, case = row["peak_bytes"], _case(row)
    if "dpfast" not in peaks:
        return
    if "dp" in peaks:
        ours, theirs = max(peaks["dpfast"]) / MIB, max(peaks["dp"]) / MIB
        yield Figure(f"fullest GPU over dp's: {case}", ours / theirs, "<=", 1, f"{ours:.0f} against {theirs:.0f} MiB")
    pinned = row["pinned_bytes"]["dpfast"] / MIB
    yield Figure(f"pinned MiB a GPU: {case}", pinned / len(peaks["dpfast"]), "<", PINNED_MIB, f"{pinned:.0f} in all")
