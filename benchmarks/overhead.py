"""What one device's result costs, in host time and in memory, on 4 virtual GPUs. It prints Markdown.

    python benchmarks/overhead.py [--only NAME ...] [--models NAME ...] [--rounds 30] [--against COMMIT]

`steady` and `watched` compare this checkout with the last commit that did not watch its calls, which they take from
git. Times are CPU time, in two processes that take turns. It exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import itertools
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.harness import machine, timing
from benchmarks.harness.tables import Figure, verdicts

UNWATCHED = "24ad7f3"
MODELS = ("deep-stack", "resnet50", "bert", "bert-masked", "gpt2")
STEADY, WATCHED, CODEBOOK, FULLEST = 1.05, 3.0, 1.25, 0.6
WARMUP = 9  # the older code audits its calls 2, 4 and 8
MIB = 1 << 20
Ask = Callable[..., Any]  # takes the name of a function in harness/worker.py, and its arguments


def _serve(folder: Path, function: str, *arguments: Any) -> Any:
    if "dpfast" not in sys.modules:
        if machine.choose(real_gpus=None).kind != "virtual":
            raise RuntimeError("This needs virtual GPUs: see tests/vgpu/README.md.")
        sys.path.insert(0, str(folder))
        importlib.import_module("dpfast")
        del sys.path[0]
    return getattr(importlib.import_module("benchmarks.harness.worker"), function)(*arguments)


@contextlib.contextmanager
def process(folder: Path) -> Iterator[Ask]:
    """One that imports the dpfast in `folder`, once it is first asked."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *request: pool.submit(_serve, folder, *request).result()


def unpack(commit: str, folder: Path) -> None:
    archive = folder / "dpfast.zip"
    command = ["git", "archive", f"--output={archive}", "--end-of-options", commit, "dpfast"]
    try:
        subprocess.run(command, cwd=machine.ROOT, check=True)
    except (OSError, subprocess.CalledProcessError):
        sys.exit(f"git cannot give the commit {commit}. Use a full clone, or pass --only codebook fullest.")
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)


def ratio(name: str, ours: Callable[[], float], other: Callable[[], float], target: float, rounds: int) -> Figure:
    """The median over rounds, each of which has one sample of both, since the CPU's speed drifts."""
    first, second = timing.interleave({"ours": ours, "other": other}, rounds, warmup=0).values()
    ratios = sorted(one / two for one, two in zip(first, second, strict=True))
    times = " against ".join(f"{1e3 * statistics.median(samples):.1f}" for samples in (first, second))
    detail = f"{times} ms; half of the rounds gave {ratios[rounds // 4]:.2f} to {ratios[-1 - rounds // 4]:.2f}"
    return Figure(name, statistics.median(ratios), "<=", target, detail)


def warmed(ask: Ask, model: str) -> Callable[..., float]:
    step = functools.partial(ask, "step", model)
    for _ in range(WARMUP):
        step()
    return step


def host_times(new: Ask, old: Ask, model: str, options: argparse.Namespace) -> Iterator[Figure]:
    """A call is watched when its batch has a new size. The older code takes the same batches."""
    steps = warmed(new, model), warmed(old, model)
    if "steady" in options.only:
        yield ratio(f"A steady step, {model}", *steps, STEADY, options.rounds)
    if "watched" in options.only:
        rounds, before = min(options.rounds, 12), new("watches", model)  # each adds a row, and its arithmetic
        ours, theirs = (map(step, itertools.count(1)).__next__ for step in steps)
        yield ratio(f"A watched step, {model}", ours, theirs, WATCHED, rounds)
        if new("watches", model) < before + rounds:
            sys.exit(f"Not every new batch size of {model} was watched, so this measures no watched step.")
    require_no_detour(new, model)


def codebook(new: Ask, rounds: int) -> Figure:
    models = "resnet50-codebook", "resnet50"
    with_one, without = (warmed(new, model) for model in models)
    for model in models:
        require_no_detour(new, model)
    return ratio("ResNet-50 with a codebook, over one without", with_one, without, CODEBOOK, rounds)


def require_no_detour(new: Ask, model: str) -> None:
    if detours := new("detours", model):
        sys.exit(f"{model} did not run in the way that is measured: {'; '.join(detours)}")


def fullest(new: Ask) -> Iterator[Figure]:
    for name in new("mixing_names"):
        ours, one = new("fullest", name)
        detail = f"{ours / MIB:.1f} against {one / MIB:.1f} MiB"
        yield Figure(f"The fullest GPU over one device, with {name}", ours / one, "<=", FULLEST, detail)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measures = ["steady", "watched", "codebook", "fullest"]
    parser.add_argument("--only", nargs="+", choices=measures, default=measures, help="the measures to run")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="for steady and watched")
    parser.add_argument("--rounds", type=int, default=30, help="timed samples of each (default: 30)")
    parser.add_argument("--against", default=UNWATCHED, help=f"the commit to compare with (default: {UNWATCHED})")
    parser.add_argument("--json", type=Path, default=machine.RESULTS / "overhead.json")
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}. Give 1 or more.")
    figures: list[Figure] = []
    with tempfile.TemporaryDirectory() as folder, process(machine.ROOT) as new, process(Path(folder)) as old:
        if {"steady", "watched"} & set(options.only):
            unpack(options.against, Path(folder))
            figures += (figure for model in options.models for figure in host_times(new, old, model, options))
            figures.sort(key=lambda figure: figure.target)
        if "codebook" in options.only:
            figures.append(codebook(new, options.rounds))
        if "fullest" in options.only:
            figures += fullest(new)
    print(f"On 4 virtual GPUs. Steps are in the host's CPU time, over that of commit {options.against}:\n")
    print(verdicts(figures))
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps([figure.record() for figure in figures], indent=1) + "\n")
    return 0 if all(figure.met for figure in figures) else 1


if __name__ == "__main__":
    sys.exit(main())
