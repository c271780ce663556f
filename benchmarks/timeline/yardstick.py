"""How fast this CPU runs Python just now. Even CPU time doubles while another program shares the core.

It is read in a process of its own. In the heap that earlier recordings have left, it would take a quarter longer, and
so make the later ones seem faster.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

REFERENCE = 0.83e-3  # seconds that `_seconds` takes under Python 3.11 on an idle 2.0 GHz Xeon
_PERIOD = 0.02  # seconds between samples


class _Thing:
    """Like the objects that a model or a wrapper handles."""

    def __init__(self) -> None:
        self.table, self.items = {"x": 1, "y": 2}, [1, 2, 3]


def _seconds() -> float:
    start = time.thread_time()
    things = [_Thing() for _ in range(1000)]
    _ = [{**thing.table, "z": len(thing.items)} for thing in things]
    _ = sorted(map(id, things))
    return time.thread_time() - start


@contextlib.contextmanager
def _readings() -> Iterator[Iterator[float]]:
    """From a new process, which inherits this thread's cores."""
    with subprocess.Popen([sys.executable, "-I", "-S", __file__], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield map(float, process.stdout or ())
        finally:
            process.kill()


def slowness() -> float:
    """Python's time here, over its time on the reference CPU."""
    with _readings() as readings:
        return statistics.median(itertools.islice(readings, 5))


@contextlib.contextmanager
def sampling(tell: Callable[[float], None]) -> Iterator[None]:
    """Tell the slowness again and again during the block, from another thread: it changes several times a second."""
    started, ended = threading.Event(), threading.Event()

    def sample() -> None:
        sys.setprofile(None)
        try:
            with _readings() as readings:
                while not ended.is_set():
                    tell(next(readings))
                    started.set()
        finally:
            started.set()

    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(sample)
        try:
            started.wait()
            yield
        finally:
            ended.set()
        sampler.result()


@contextlib.contextmanager
def no_collector() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


if __name__ == "__main__":
    gc.disable()
    while True:
        _seconds()  # which fills the caches, as they were for the reference
        print(_seconds() / REFERENCE, flush=True)
        time.sleep(_PERIOD)
