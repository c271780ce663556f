"""Time followers against Python lanes, and launches from several threads at once. `run.py` times DDP.

    python benchmarks/followers.py [--rounds 9] [--json FILE]

The simulator takes it that threads launch kernels on different GPUs without waiting for each other. If the driver has
a lock for the whole process, the time of a launch grows with the threads in the second table.
"""

from __future__ import annotations

import argparse
import copy
import functools
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.harness import machine, timing
from benchmarks.harness.extension import SKIPPED
from benchmarks.harness.tables import markdown

if TYPE_CHECKING:
    import torch

_LAUNCHES = 1000


def steps(lanes: list[torch.device], rounds: int) -> dict[str, Any]:
    """A training step of a stack of small layers, whose time is the host's."""
    import torch

    import dpfast

    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    module = torch.nn.Sequential(*(copy.deepcopy(layer) for _ in range(6))).to(lanes[0])
    x = torch.randn(2 * len(lanes), 6, 16, device=lanes[0])
    models = {name: dpfast.FastDataParallel(module, lanes) for name in ("Python lanes", "Followers")}

    def step(name: str) -> float:
        with mock.patch.dict(os.environ, DPFAST_FOLLOW=str(int(name == "Followers"))):
            return 1e3 * timing.seconds(lambda: models[name](x).sum().backward(), lanes)

    times = timing.medians({name: functools.partial(step, name) for name in models}, rounds, warmup=3)
    if models["Followers"].report().followed < rounds:
        raise RuntimeError(f"The lanes did not follow:\n{models['Followers'].report()}")
    return {"Lanes": len(lanes)} | {f"{name}, ms": time for name, time in times.items()}


def launches(lanes: list[torch.device], rounds: int) -> dict[str, Any]:
    """Each thread repeats a finished tape of tiny kernels, so no Python and no other thread sets its pace."""
    import torch

    from dpfast.follow import Ending, Seat, Tape

    tensors, tape = [torch.zeros(1, device=device) for device in lanes], Tape()
    try:
        tape.open([], [], [], [])
        tape.lead(tensors[:1], [], lanes[0])
        for _ in range(_LAUNCHES):
            tensors[0].add_(1)
        tape.finish([])

        def follow(own: torch.Tensor) -> None:
            seat = Seat([own], [], own.device, torch.cuda.current_stream(own.device).stream_id)
            if tape.follow(seat)[0] != Ending.UNTRIED:
                raise RuntimeError("A thread could not follow the tape.")

        with ThreadPoolExecutor(len(lanes)) as pool:
            sample = functools.partial(timing.seconds, lambda: list(pool.map(follow, tensors)), lanes)
            seconds = timing.medians({"": sample}, rounds, warmup=1)[""]
    finally:
        tape.drop()
    return {"Threads": len(lanes), "GPUs": len(set(lanes)), "µs a launch": 1e6 * seconds / _LAUNCHES}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9, help="each time is the median of these (default: 9)")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}. Give 1 or more.")
    here = machine.choose(real_gpus=1)
    from dpfast.follow import binary

    if lack := binary.lack(wait=True) if here.gpus else "there is no GPU":
        print(f"there are no followers, since {lack}")
        return SKIPPED
    counts = [count for count in (1, 2, 4, 8) if count <= max(here.gpus, 2)]
    figures = {
        "training": [steps(here.lanes(count), options.rounds) for count in counts[1:]],
        "launches": [launches(here.lanes(count), options.rounds) for count in counts],
    }
    print(here.heading(here.lanes(counts[-1])), *map(markdown, figures.values()), sep="\n\n")
    if options.json:
        here.save(options.json, figures)
    return 0


if __name__ == "__main__":
    sys.exit(main())
