"""Build the extension, then run the benchmarks and the GPU tests on real GPUs. One GPU is enough.

    python benchmarks/gpu.py [--only PART ...] [--minutes 9] [--out DIRECTORY]
    python benchmarks/gpu.py --dry-run [--gpus 2]      # a rehearsal: each part at a tiny size, on virtual GPUs

It needs no network and installs nothing: what is not installed is skipped, with the reason. Each part has a share of
the time, passes what it leaves to the next, and saves results as it goes. It exits with 1 if a part fails or hangs.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.harness.extension import SKIPPED
from benchmarks.harness.machine import FORCED, RESULTS, ROOT
from tests import vgpu

SHARES = {"build": 60, "kernels": 25, "followers": 60, "run": 140, "calibrate": 120, "memory": 35, "tests": 160}
GRACE = 180  # seconds past its share in which a part may finish the case that it is on
# These take long, and would do nothing on a real GPU that they do not do without one.
NO_GPU_TESTS = (
    "benchmarks/*.py",
    "test_install.py",
    "test_vgpu*.py",
    "kernels/test_builds.py",
    "follow/test_binary.py",
)
OFFLINE = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}


@dataclasses.dataclass(frozen=True)
class Ending:
    """How a part went."""

    status: str  # "passed", "failed", "hung" or "skipped"
    seconds: float = 0.0
    note: str = ""


def lack(part: str, gpus: int) -> str | None:
    """Why this machine cannot run the part at all."""
    if part == "memory" and gpus < 4:
        return "it needs 4 GPUs; run benchmarks/memory.py for virtual ones"
    missing = [name for name in ("pytest", "hypothesis") if part == "tests" and not importlib.util.find_spec(name)]
    return f"it needs {' and '.join(missing)}" if missing else None


def arguments_of(part: str, budget: float, gpus: int, real: bool, out: Path) -> list[str]:
    """What follows `python`. A rehearsal differs only in how much each part takes on."""
    results, limit = ["--json", str(out / f"{part}.json")], ["--budget", f"{budget:.0f}"]
    # Two lanes on one GPU have the targets, and the most GPUs come next: the rest may not fit the budget.
    counts = ["1", *(str(count) for count in (8, 4, 2) if count <= gpus)]
    workers = [f"-n{min(8, os.cpu_count() or 1)}", "--dist=loadgroup"] if importlib.util.find_spec("xdist") else []
    pytest = ["-m", "pytest", "-q", "-p", "benchmarks.harness.installed", "-p", "benchmarks.harness.bare_machine"]
    pytest += ["-m", "not virtual", f"--outcomes={out / 'tests.jsonl'}", f"--deadline={time.time() + budget:.0f}"]
    pytest += [f"--ignore-glob=tests/{pattern}" for pattern in NO_GPU_TESTS]
    arguments, in_earnest, in_rehearsal = {
        "build": (["-m", "benchmarks.harness.extension"], [], []),
        "kernels": (["benchmarks/kernel_speed.py", *results], [], []),
        "followers": (["benchmarks/followers.py", *results], [], ["--rounds=1"]),
        "run": (["benchmarks/run.py", "--devices", *counts, *limit, *results], [], ["--workloads=gru", "--rounds=1"]),
        "calibrate": (["benchmarks/calibrate.py", *limit, *results], [], ["--workloads=infer-resnet50"]),
        "memory": (["benchmarks/memory.py", "--skip-batches", *results], [], ["--only=Segmentation"]),
        "tests": (pytest, workers, ["tests/kernels/test_training.py"]),
    }[part]
    if real:
        return [*arguments, *in_earnest]
    virtual = ["-m", "tests.vgpu", "--devices", str(gpus), *["--no-race-checks"] * (part != "tests")]
    return [*virtual, *arguments, *in_rehearsal]


def run_within(arguments: list[str], seconds: float, kind: str, log: Path) -> Ending:
    """The output is shown, and kept in `log`. A part that skips itself gives the reason on its last line."""
    start = time.monotonic()
    command, environment = [sys.executable, *arguments], os.environ | OFFLINE | {FORCED: kind}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
    with (
        log.open("w", buffering=1, encoding="utf-8") as file,
        subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes) as process,  # type: ignore[call-overload]
    ):
        (echo := threading.Thread(target=_echo, args=(process.stdout, file))).start()
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return Ending("hung", seconds, f"what it had done is in {log.name}")
        finally:
            if sys.platform == "win32":
                process.kill()
            else:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # DDP's ranks and pytest's workers too
            echo.join()
    if code == SKIPPED:
        return Ending("skipped", time.monotonic() - start, log.read_text("utf-8").splitlines()[-1])
    return Ending("failed" if code else "passed", time.monotonic() - start, f"exit status {code}" if code else "")


def _echo(lines: Iterable[str], file: TextIO) -> None:
    for line in lines:
        print(line, end="", flush=True)
        file.write(line)


def left_out(part: str, out: Path) -> str:
    """What a part skipped, by reason, from the results that it wrote."""
    rows = []
    if part == "tests" and (path := out / "tests.jsonl").exists():
        outcomes = map(json.loads, path.read_text().splitlines())
        rows = [{"skipped": outcome["reason"]} for outcome in outcomes if outcome["outcome"] == "skipped"]
    elif (path := out / f"{part}.json").exists():
        results = json.loads(path.read_text())
        rows = [row for key in ("cases", "steps", "peaks") for row in results.get(key, ())]
    reasons = collections.Counter(row["skipped"] for row in rows if "skipped" in row)
    return "; ".join(f"{count} skipped: {reason}" for reason, count in reasons.most_common())


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SHARES, default=list(SHARES), help="these get all of the time")
    parser.add_argument("--minutes", type=float, default=9, help="after these, no more cases start (default: 9)")
    parser.add_argument("--dry-run", action="store_true", help="check that each part runs; it measures no GPU")
    parser.add_argument("--gpus", type=int, default=1, help="how many virtual GPUs a dry run has (default: 1)")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the directory for figures, charts and test results")
    options = parser.parse_args(arguments)
    if options.minutes <= 0 or options.gpus < 1:
        parser.error(f"--minutes is {options.minutes:g} and --gpus is {options.gpus}. Both must be above 0.")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    real = not options.dry_run
    if not (gpus := vgpu.real_devices() if real else options.gpus):
        sys.exit("There is no real GPU here. Pass --dry-run to try each part on virtual GPUs, which show no GPU speed.")
    out, kind = options.out.resolve(), "real" if real else "virtual"
    out.mkdir(parents=True, exist_ok=True)
    hardware = f"{gpus} {kind} GPU{'s' * (gpus > 1)}" + ("" if real else " (a dry run, with no GPU speed)")
    parts = [part for part in SHARES if part in options.only]
    deadline, endings = time.monotonic() + 60 * options.minutes, dict[str, Ending]()
    for position, part in enumerate(parts):
        if reason := lack(part, gpus):
            endings[part] = Ending("skipped", note=reason)
        else:
            shares = sum(SHARES[later] for later in parts[position:] if not lack(later, gpus))
            budget = max(deadline - time.monotonic(), 0) * SHARES[part] / shares
            print(f"\n== {part}, on {hardware}: about {budget:.0f} s at most", flush=True)
            for suffix in (".json", ".jsonl"):  # an earlier run's results must not pass for this one's
                (out / part).with_suffix(suffix).unlink(missing_ok=True)
            ending = run_within(arguments_of(part, budget, gpus, real, out), budget + GRACE, kind, out / f"{part}.log")
            endings[part] = dataclasses.replace(
                ending, note="; ".join(filter(None, (ending.note, left_out(part, out))))
            )
        summary = {"hardware": hardware, "parts": {name: dataclasses.asdict(each) for name, each in endings.items()}}
        (out / "gpu.json").write_text(json.dumps(summary, indent=1) + "\n")
    print(f"\nOn {hardware}, with the results in {out}:")
    for part, ending in endings.items():
        print(f"  {part:<11}{ending.status:<9}{ending.seconds:4.0f} s  {ending.note}".rstrip())
    return 0 if all(ending.status in ("passed", "skipped") for ending in endings.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
