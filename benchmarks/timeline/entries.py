"""What a recording holds. It knows sizes, order and the CPU time of Python, and nothing of any GPU's speed."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

HOST = -1  # as a copy's source or target
MAIN = "main"

Kind = Literal[
    "kernel", "copy", "ring", "record", "wait", "sync", "replay", "fork", "join", "signal", "await", "grad", "host"
]


class Stream(NamedTuple):
    """A queue of one device."""

    device: int
    id: int | str  # a number from the runtime, or a name from the model of DDP


class Work(NamedTuple):
    """What a kernel does."""

    nbytes: int  # read and written
    flops: float = 0.0
    unit: Literal["", "matmul", "unaligned", "convolution", "attention"] = ""
    itemsize: int = 4
    extra_bytes: int = 0  # moved by helper kernels, so not hidden behind the arithmetic


class Effort(NamedTuple):
    """What the host does before it issues an entry."""

    calls: int = 0  # ATen calls, views and CPU ops included
    nodes: int = 0  # autograd nodes
    functions: int = 0  # forwards and backwards of autograd Functions written in Python
    native_calls: int = 0  # from the wrapper's Python into its C++, which lets go of the GIL
    taped: int = 0  # ATen calls that are written on the followers' tape
    wakes: int = 0  # of the followers
    copied_bytes: int = 0  # within host memory
    measured: float = 0.0  # CPU seconds of all Python, and of the wrapper's C++


@dataclasses.dataclass(slots=True)  # a frozen one is slow to make and to load
class Entry:
    """One call of one thread.

    "fork" and "join" bracket the part of the main thread during which other threads run. A thread may "await" the
    "signal" of another, which is one of dpfast's events, or a batch of the followers' tape if `event` is negative.
    "ring" is an NCCL collective, "replay" launches a graph, "grad"
    says that a parameter's gradient is complete, and "host" is effort alone.
    """

    kind: Kind
    thread: str
    stream: Stream
    tag: str = "model"  # the code that issued it
    python: bool = True  # issued with the GIL, rather than from C++
    free: bool = False  # issuing it costs the host nothing, as inside a graph
    effort: Effort = Effort()  # noqa: RUF009 (a tuple)
    name: str = ""
    event: int = 0
    lag: int = 0  # how many steps earlier the awaited event was recorded
    work: Work = Work(0)  # noqa: RUF009
    count: int = 0  # a kernel's tensors, or a graph's nodes
    nbytes: int = 0
    source: int = HOST
    target: int = HOST
    pageable: bool = False


Step = list[Entry]


@dataclasses.dataclass(frozen=True)
class Recording:
    """One steady step of one contestant, and the memory that its run took."""

    step: Step
    peak_bytes: list[int]  # on each GPU
    pinned_bytes: int  # besides the batch
    warnings: list[str]  # dpfast's, and its calls that did not run in the way that the workload is meant to show
