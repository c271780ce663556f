"""Host time of 2 lanes on virtual GPUs, without the GIL and with it. It prints Markdown.

    python3.14t benchmarks/threads.py [--rounds 30]

It needs a free-threaded Python, which it starts twice, and 2 idle cores. It exits with 1 if the target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import IO, cast

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.harness import machine, timing
from benchmarks.harness.tables import Figure, verdicts

TARGET = 0.65  # for inference
MODELS = ("blocks", "encoder")
WARMUP = 5


def serve() -> None:
    """Answer each line of the form "model mode" with the seconds of one call."""
    if (chosen := machine.choose(real_gpus=None)).kind != "virtual":
        sys.exit("This needs virtual GPUs: lanes that share the CPU take turns.")
    from benchmarks.harness import peers, workloads

    made = dict(zip(MODELS, (workloads.deep_stack(full=False), workloads.encoder()), strict=True))
    wrapped = {name: peers.make(peers.OURS, workload, chosen.lanes(2)) for name, workload in made.items()}
    for request in sys.stdin:
        name, mode = request.split()
        seconds = timing.seconds(wrapped[name].work(mode == "training"))
        if detours := peers.detours(wrapped[name].model):
            sys.exit(f"{name} is meant for replicas, but {detours[0]}.")
        print(seconds, int(getattr(sys, "_is_gil_enabled", lambda: True)()), flush=True)


def sample(server: subprocess.Popen[str], request: str, gil: bool) -> float:
    print(request, file=server.stdin, flush=True)
    if not (reply := cast(IO[str], server.stdout).readline().split()):
        sys.exit("A process that takes the times has failed, with the error above.")
    if int(reply[1]) != gil:
        sys.exit("Something that was imported has turned the GIL on. Run `python -m dpfast doctor`.")
    return float(reply[0])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30, help="timed samples of each (default: 30)")
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}. Give 1 or more.")
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        parser.error(f"{sys.executable} always has the GIL. Run this with a free-threaded Python, such as python3.14t.")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHON_GIL"}
    figures = []
    with contextlib.ExitStack() as stack:

        def start(*flags: str) -> subprocess.Popen[str]:
            command = [sys.executable, *flags, "-c", "from benchmarks.threads import serve; serve()"]
            pipe = subprocess.PIPE
            server = subprocess.Popen(command, cwd=machine.ROOT, env=environment, stdin=pipe, stdout=pipe, text=True)
            return stack.enter_context(server)

        servers = {"without": start(), "with": start("-X", "gil=1")}
        for mode in ("inference", "training"):
            for name in MODELS:
                ask = functools.partial(sample, request=f"{name} {mode}")
                samplers = {
                    side: functools.partial(ask, server, gil=side == "with") for side, server in servers.items()
                }
                free, locked = timing.medians(samplers, options.rounds, WARMUP).values()
                detail = f"{free * 1e3:.1f} against {locked * 1e3:.1f} ms"
                figures.append(Figure(f"{name}, {mode}", free / locked, "<=", TARGET, detail, mode == "inference"))
    print(f"Host time of 2 lanes on virtual GPUs and {os.cpu_count()} cores, without the GIL over with it:\n")
    print(verdicts(figures))
    return 0 if all(figure.met for figure in figures if figure.judged) else 1


if __name__ == "__main__":
    sys.exit(main())
