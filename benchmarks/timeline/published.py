"""The simulator against times that others have published. Nothing was fitted to them. ../README.md has the sources."""

from __future__ import annotations

import dataclasses
import functools
import operator
from pathlib import Path

from ..harness.tables import markdown
from . import store
from .cases import Case
from .hosts import Host
from .machines import GB, MACHINES, TERA, Machine

_RTX_3090 = Machine(1, 71 * TERA, 35.6 * TERA, 0.85, 936 * GB, 24 * GB, None)
_TITANS = Machine(2, 130 * TERA, 16.3 * TERA, 0.75, 672 * GB, 12 * GB, 47 * GB)
_V100S = Machine(4, 125 * TERA, 15.7 * TERA, 0.75, 900 * GB, 12 * GB, 47 * GB)
_A100 = MACHINES["8xA100-NVLink"]
# Workload, contestant, machine, and the published milliseconds or ratio.
PUBLISHED = {
    "ResNet-50, 512, AMP, RTX 3090": ("timm", "one", _RTX_3090, 619),
    "GPT-2, 16 x 1024, float32, A100": ("nanogpt-fp32", "one", _A100, 1000),
    "GPT-2, 16 x 1024, bf16, A100": ("nanogpt-bf16", "one", _A100, 300),
    "GPT-2, 2 x TITAN RTX, DDP, NVLink": ("run_clm", "ddp", _TITANS, 510),
    "GPT-2, 2 x TITAN RTX, DP, NVLink": ("run_clm", "dp", _TITANS, 553),
    "GPT-2, 2 x TITAN RTX, DDP, no peer access": ("run_clm", "ddp", dataclasses.replace(_TITANS, peer=None), 657),
    "GPT-2, 2 x TITAN RTX, DP over DDP": ("run_clm", "dp/ddp", _TITANS, 1.085),
    "Short sentence pairs, 4 x V100, DP over DDP": ("sbert", "dp/ddp", _V100S, 1.90),
    "Short sentence pairs, 4 x V100, DDP over one": ("sbert", "ddp/one", _V100S, 1.56),
}


def table(host: Host, folder: Path, jobs: int, recordings: int) -> str:
    case_of = functools.partial(Case, host=host, folder=folder, recordings=recordings)
    cases = {name: (case_of(row[0], row[2]), row[1].split("/")) for name, row in PUBLISHED.items()}
    keys = [key for case, sides in cases.values() for side in sides for key in case.keys(side)]
    store.record_missing(keys, folder, jobs)
    rows = []
    for name, (case, sides) in cases.items():
        simulated, published = functools.reduce(operator.truediv, map(case.milliseconds, sides)), PUBLISHED[name][3]
        error = f"{simulated / published - 1:+.0%}"
        rows.append({"Case": name, "Published (ms, or a ratio)": published, "Simulated": simulated, "Error": error})
    return markdown(rows)
