"""Peak memory by GPU, and the largest batch that fits."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Iterator, Sequence

import torch

from benchmarks.harness import peers
from benchmarks.harness.workloads import Workload
from tests import vgpu


@dataclasses.dataclass(frozen=True)
class Peaks:
    """The third training step of one peer."""

    nbytes: list[int]  # on each GPU
    losses: list[float]  # of all three steps
    link_bytes: int | None  # between GPUs, besides the weights and their gradients. Only virtual GPUs count them


def release() -> None:
    """Give back what the allocators keep of earlier peers, pinned memory included."""
    gc.collect()
    for index in range(torch.cuda.device_count()):
        torch.cuda.synchronize(index)
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()


def measure(name: str, workload: Workload, lanes: Sequence[torch.device], from_start: bool = False) -> Peaks:
    """With `from_start`, the peaks cover the first two steps too."""
    release()
    before = list(map(torch.cuda.memory_allocated, lanes))
    _reset(lanes)
    peer = peers.make(name, workload, lanes)
    losses = [peer.step().item() for _ in range(2)]
    earlier = [torch.cuda.max_memory_allocated(lane) * from_start for lane in lanes]
    _reset(lanes)
    with vgpu.trace() if vgpu.installed() else contextlib.nullcontext() as trace:
        losses.append(peer.step().item())
        highest = map(max, earlier, map(torch.cuda.max_memory_allocated, lanes))
        nbytes = [peak - held for peak, held in zip(highest, before, strict=True)]
    weights = 2 * (len(lanes) - 1) * sum(weight.nbytes for weight in peer.trained)
    return Peaks(nbytes, losses, None if trace is None else between_gpus(trace) - weights)


def _reset(lanes: Sequence[torch.device]) -> None:
    for lane in lanes:
        torch.cuda.reset_peak_memory_stats(lane)


def between_gpus(trace: vgpu.Trace) -> int:
    return sum(n for key, n in trace.counters.items() if key.startswith("bytes") and "host" not in key)


def largest_batch(name: str, of_rows: Callable[[int], Workload], lanes: Sequence[torch.device], guess: int) -> int:
    def fits(rows: int) -> bool:
        release()
        try:
            peer = peers.make(name, of_rows(rows), lanes)
            peer.step()
            peer.step()  # the first with the optimizer's state in place
        except torch.OutOfMemoryError:
            return False
        return True

    low, high = 0, max(guess, 1)
    while fits(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


@contextlib.contextmanager
def capped(lanes: Sequence[torch.device], nbytes: int) -> Iterator[None]:
    """Torch's own cap, which counts all that its allocator has reserved, on real and virtual GPUs alike."""
    for lane in lanes:
        torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.mem_get_info(lane)[1], lane)
    try:
        yield
    finally:
        for lane in lanes:
            torch.cuda.set_per_process_memory_fraction(1.0, lane)
