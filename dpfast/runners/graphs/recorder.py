"""Records a pass as a chain of CUDA graphs, and leaves the process sound when that fails."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.torch_version import TorchVersion

from ... import _torch, forks
from ...lanes.workspaces import take_workspaces
from ...links import streams
from ...pystate import trace

# Torch allows one capture at a time in a process. Nothing else touches the capture streams.
_one_capture = forks.lock()
_KEEPS_WORKSPACES = TorchVersion(torch.__version__) < "2.14"  # `_drop_workspaces` may have no effect there
_workspace_pools: dict[torch.device, torch.cuda.MemPool] = {}
_queues: dict[torch.device, DeviceQueue] = {}


class DeviceQueue:
    """Keeps the replays and captures on one device from running at once, whichever threads and streams they come from.

    Older releases of torch keep a stream's cuBLAS workspace for good. There, all graphs of a device and all later
    warm-ups write to the same one. `lock` orders the host's threads, and `enter` orders the streams.
    """

    def __init__(self, device: torch.device) -> None:
        self.lock = forks.lock()
        self._device = device
        self._last: streams.Stream = None

    def enter(self) -> None:
        """With `lock` held: put the current stream behind that of the last one to enter."""
        if (stream := streams.of(self._device)) is not self._last:
            streams.follow(stream, self._last)
            self._last = stream


def queue_on(device: torch.device) -> DeviceQueue:
    return _queues.get(device) or _queues.setdefault(device, DeviceQueue(device))


@contextlib.contextmanager
def capture_stream(device: torch.device) -> Iterator[None]:
    """Run the block alone, on the device's capture stream, in order with the current one.

    Backward stays on this thread. So it finds the handles and plans that a warm-up has left there, and may end a graph.
    """
    own, side, queue = streams.of(device), streams.side(device, "capture"), queue_on(device)
    with (
        _one_capture,
        queue.lock,
        trace.paused(),  # destroying someone's dead graph would invalidate a capture
        torch.cuda.device(device.index),
        torch.autograd.set_multithreading_enabled(False),
    ):
        queue.enter()
        streams.follow(side, own)
        cached = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)  # a replay would go on using a kept cast
            with streams.using([side]):
                if _KEEPS_WORKSPACES:
                    _pin_workspaces(device)
                yield
        finally:
            torch.set_autocast_cache_enabled(cached)
            streams.follow(own, side)


class Recorder:
    """Makes graphs that share one memory pool, and so must be replayed in the order of their capture."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[torch.cuda.CUDAGraph]]:
        """Inside `capture_stream`. The list gets one graph, and another at each `cut`."""
        torch.cuda.empty_cache()  # the allocator cannot give back what it has cached while a capture is under way
        graphs = self._graphs = []
        try:
            _drop_workspaces(self._device)
            self._begin()
            yield graphs
            graphs[-1].capture_end()
        except BaseException:
            _abandon(graphs[-1] if graphs else None, self._device, self._pool)
            graphs.clear()
            raise
        finally:
            self._graphs = []
            _drop_workspaces(self._device)

    def cut(self) -> None:
        self._graphs[-1].capture_end()
        self._begin()

    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        _begin(self._graphs[-1], self._device, self._pool)


def _begin(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    with torch.inference_mode(False):  # older releases make the generator's lasting tensors here
        graph.capture_begin(pool, capture_error_mode="thread_local")
    torch.zeros(1, device=device)  # torch warns of an empty graph


def _abandon(graph: torch.cuda.CUDAGraph | None, device: torch.device, pool: Any) -> None:
    if graph is not None and torch.cuda.is_current_stream_capturing():
        with contextlib.suppress(RuntimeError):  # the first error says more
            graph.capture_end()
    _torch.leave_pool(device.index, pool)


def _pin_workspaces(device: torch.device) -> None:
    """Take the capture stream's cuBLAS workspaces, if it has none, from a pool that lasts and serves nothing else.

    Lightning and torch.compile make torch free all workspaces. Graphs go on writing to them, which is harmless there.
    """
    if device not in _workspace_pools:
        _workspace_pools[device] = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(_workspace_pools[device], device):
        take_workspaces(device)


def _drop_workspaces(device: torch.device) -> None:
    """Capture and destroy a graph, which makes torch forget the capture stream's cuBLAS workspaces.

    Destroying any graph does that, so no other graph may rely on them: each capture must find none, make its own in
    its own pool, and leave none behind. Older releases forget none, so they are pinned. On those, this takes the
    generator out of a failed capture.
    """
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        _begin(graph, device, pool)
        graph.capture_end()
    except BaseException:
        _abandon(graph, device, pool)
        raise
    graph.reset()
