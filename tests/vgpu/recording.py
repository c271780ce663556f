"""Record what a program asks of the virtual GPUs, one line for each call, in the order of issue.

| kind | fields |
|---|---|
| `kernel` | name, bytes read, bytes written, number of tensors, JSON of the arguments, `null` and the results |
| `copy` | source and target device (-1 is the host), bytes, 1 if one end is pageable, target address |
| `record`, `wait`, `sync` | the number of an event's record. A wait for a stream is a record and a sync |
| `nccl` | number of ranks, bytes. There is one line for each rank |
| `replay`, `replayed` | number of nodes; none. The graph's own lines lie between the two, forks on their own streams |
| `call` | name, bytes copied from host to host. It is an outermost ATen call, or a named scope such as a `Function` |
| `node` | name of an autograd node, 0 |

The calls that a `__torch_dispatch__` makes are outermost too, except on torch 2.8.
In a kernel's JSON a tensor is `[element size, shape, address]`, and the only other values are flags.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import NamedTuple

from tests import vgpu


class Line(NamedTuple):
    """One call. Host work has the current device and its default stream."""

    thread: int
    device: int
    stream: int
    kind: str
    fields: tuple[str, ...]
    spent: float = 0.0  # the thread's CPU seconds since its last line, outside ATen calls and the CUDA runtime


@contextlib.contextmanager
def record() -> Iterator[list[Line]]:
    """The list is filled as the block ends. Recordings do not nest."""
    lines: list[Line] = []
    vgpu._kernels.vgpu_watch_calls(True)
    vgpu._runtime.vgpu_record(True)
    try:
        yield lines
    finally:
        text = vgpu._runtime.vgpu_record(False).decode()
        vgpu._kernels.vgpu_watch_calls(False)
        for line in text.splitlines():
            thread, device, stream, spent, kind, *fields = line.split("\t")
            lines.append(Line(int(thread), int(device), int(stream), kind, tuple(fields), int(spent) * 1e-9))


def note(kind: str, *fields: object) -> None:
    """Add a line of your own, if a recording is being made."""
    vgpu._runtime.vgpu_note(None, "".join(f"\t{field}" for field in (kind, *fields)).encode())


@contextlib.contextmanager
def dry(nbytes: int = vgpu.MIB) -> Iterator[None]:
    """Skip the arithmetic of the ops and copies that have an operand this large, or of none with 0.

    Their results have the right shapes and take the right memory, but hold no values. All fingerprints are equal.
    """
    vgpu._runtime.vgpu_set_dry(ctypes.c_size_t(nbytes))
    try:
        yield
    finally:
        vgpu._runtime.vgpu_set_dry(ctypes.c_size_t(0))
