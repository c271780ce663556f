"""Recordings on disk, and the processes that make the missing ones.

A file's name has a digest of the code that it depends on, so those of one device and of nn.DataParallel outlive a
change to dpfast, and dpfast's do not.
"""

from __future__ import annotations

import functools
import gc
import hashlib
import importlib.metadata
import itertools
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests import vgpu

from .entries import Recording
from .machines import Machine

ROOT = Path(__file__).resolve().parents[2]
FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dpfast-timeline"
_RECORDER = ("entries", "kernels", "parsing", "recorder", "scopes", "steps", "workloads", "yardstick")


class RecordingError(RuntimeError):
    """A process that records has failed."""


class Key(NamedTuple):
    """What one recording is of. Machines with as many GPUs and the same peer access share it."""

    workload: str
    contestant: str
    devices: int
    peer_access: bool
    loop: str
    number: int  # among the recordings of the same thing

    @classmethod
    def of(cls, workload: str, contestant: str, machine: Machine, loop: str = "ahead", number: int = 0) -> Key:
        if contestant in ("one", "ddp"):
            return cls(workload, "one", 1, True, loop, number)
        if contestant == "sharded" and workload.startswith("infer"):  # there is no optimizer step
            contestant = "dpfast"
        # nn.DataParallel makes the same calls without peer access, and leaves the way to the driver.
        return cls(workload, contestant, machine.devices, bool(machine.peer) or contestant == "dp", loop, number)

    @property
    def has_dpfast(self) -> bool:
        return self.contestant not in ("one", "dp")

    def path(self, folder: Path) -> Path:
        return folder / ".".join(map(str, (*self, _digest(self.has_dpfast))))


@functools.cache
def _digest(with_dpfast: bool) -> str:
    files = [Path(__file__).with_name(f"{name}.py") for name in _RECORDER]
    files += [ROOT / "benchmarks/harness/mixing.py", *sorted(ROOT.glob("tests/vgpu/kernels/*"))]
    if with_dpfast:
        patterns = "dpfast/**/*.py", "dpfast/follow/*.cpp", "dpfast/follow/*.h", "csrc/*"
        files += [file for pattern in patterns for file in sorted(ROOT.glob(pattern))]
    digest = hashlib.sha256(repr([importlib.metadata.version("torch"), sys.version]).encode())
    for file in files:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def load(key: Key, folder: Path) -> Recording:
    recording: Recording = pickle.loads(key.path(folder).read_bytes())
    return recording


def record_missing(keys: Iterable[Key], folder: Path, jobs: int = 1) -> None:
    """Peer access needs a process of its own for each setting, since torch remembers it."""
    try:
        vgpu.build.require_platform()
    except vgpu.UnavailableError as error:
        raise RecordingError(f"Recordings are made on virtual GPUs, but {error}.") from None
    folder.mkdir(parents=True, exist_ok=True)
    kinds: dict[bool, list[Path]] = {True: [], False: []}
    # dpfast leaves hooks in a process, so it comes last. Recordings of one thing lie far apart in time.
    for key in sorted(dict.fromkeys(keys), key=lambda key: (key.has_dpfast, key.number)):
        if not key.path(folder).exists():
            kinds[key.peer_access].append(key.path(folder))
    cpus = itertools.cycle(sorted(os.sched_getaffinity(0)))
    # A thread's children inherit its one CPU, so the yardstick is read on the core that runs the step.
    with ThreadPoolExecutor(jobs, initializer=lambda: os.sched_setaffinity(0, {next(cpus)})) as pool:
        list(pool.map(_record, [paths[job::jobs] for paths in kinds.values() for job in range(jobs)]))


def _record(paths: list[Path]) -> None:
    while missing := [str(path) for path in paths if not path.exists()]:
        command = [sys.executable, "-m", __name__, *missing]
        if subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode:
            raise RecordingError("A recording failed, with the error above.")


def _serve(paths: list[Path]) -> None:
    """Record each path in turn. It stops early if a wrapper leaves memory that would spoil the next."""
    fields = [path.name.split(".") for path in paths]
    vgpu.install(max(int(field[2]) for field in fields), 1024 * vgpu.GIB, fields[0][3] == "True", check_races=False)
    import torch

    from ..harness import peaks, probes
    from .recorder import record
    from .workloads import WORKLOADS

    torch.backends.cuda.enable_flash_sdp(True)  # these have no CPU kernel, but dry mode needs none
    torch.backends.cuda.enable_mem_efficient_sdp(True)
    for path, (workload, contestant, devices, _, loop, *_) in zip(paths, fields, strict=True):
        start = time.process_time()
        partial = path.with_name(f"{path.name}.{os.getpid()}")
        partial.write_bytes(pickle.dumps(record(WORKLOADS[workload], contestant, int(devices), loop)))
        partial.replace(path)
        print(f"Recorded {path.stem} in {time.process_time() - start:.1f} s of CPU time.", file=sys.stderr)
        probes.forget_rings()
        peaks.release()
        gc.freeze()  # or each later collection would go through the libraries again
        held = max(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))
        if max(held, vgpu.pinned_bytes()) > 4 * vgpu.MIB:
            return


if __name__ == "__main__":
    _serve(list(map(Path, sys.argv[1:])))
