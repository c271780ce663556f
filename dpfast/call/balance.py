"""Each lane's share of the batch: fixed, or learnt from time or from free memory."""

from __future__ import annotations

import collections
import contextlib
import os
import statistics
from collections.abc import Iterator, Sequence

import torch

from ..devices import MemoryStats, capacity, free_bytes
from ..findings import FindingLog
from ..options import Options
from ..plan import Lane, Plan, apportion
from ..replicas import ModuleSnapshot
from ..thresholds import MIB
from ..weights import Weights
from .history import Stopwatch


class Balance:
    """Fixed shares. None stands for `torch.chunk`'s sizes."""

    def __init__(self, options: Options, findings: FindingLog, weights: Weights) -> None:
        self._options, self._findings, self._weights = options, findings, weights
        self.shares: Sequence[float] | None = None
        if options.balance != "chunk":
            self.shares = options.balance if isinstance(options.balance, tuple) else [1.0] * len(options.devices)

    def adapt(self, snapshot: ModuleSnapshot, rows: int) -> None:
        """Before a call: take in what has been measured."""

    def observe(self, plan: Plan, loads: Sequence[float], watches: Sequence[Stopwatch], gathered: int) -> None:
        """After a call. `loads` is each running lane's rows or cost."""

    def measuring(self, lane: Lane) -> contextlib.AbstractContextManager[None]:
        """In a lane, around its forward."""
        return contextlib.nullcontext()

    def ran_out(self, device: torch.device | None) -> None:
        """After an out-of-memory error."""


class BySpeed(Balance):
    """Moves the shares towards equal times, quickly at first. Once settled, only a large and lasting gain moves them.

    A lane that waits for the host takes as long with fewer rows, and would end up with none. So a move that does not
    pay is taken back.
    """

    WINDOW, QUICK_WINDOWS = 3, 5
    QUICK_GAIN, SETTLED_GAIN = 0.05, 0.2
    LEAST = 0.1  # of the quickest lane's share: a lane needs rows to be measured

    def __init__(self, options: Options, findings: FindingLog, weights: Weights) -> None:
        super().__init__(options, findings, weights)
        self._pending: collections.deque[tuple[Sequence[float], Sequence[Stopwatch]]] = collections.deque(maxlen=32)
        self._rates: list[dict[int, float]] = []  # of each call, by lane
        self._paces: list[float] = []  # of each call: the slowest lane's seconds, over the whole load
        self._warm = False  # the first call with new shapes pays for allocation and autotuning
        self._windows = 0
        self._doubted = False
        self._on_trial: tuple[Sequence[float], float] | None = None  # the shares before a move, and the pace to beat
        self._failed: Sequence[float] | None = None

    def observe(self, plan: Plan, loads: Sequence[float], watches: Sequence[Stopwatch], gathered: int) -> None:
        if self._warm and len(watches) > 1 and all(loads):
            self._pending.append((loads, watches))
        self._warm = True

    def adapt(self, snapshot: ModuleSnapshot, rows: int) -> None:
        while self._pending and all(watch.is_ready for watch in self._pending[0][1]):
            loads, watches = self._pending.popleft()
            times = [max(watch.seconds(), 1e-9) for watch in watches]
            self._rates.append({w.lane.index: load / time for w, load, time in zip(watches, loads, times, strict=True)})
            self._paces.append(max(times) / sum(loads))
        if len(self._rates) < self.WINDOW or not rows or self.shares is None:
            return
        samples, pace, trial = self._rates, statistics.median(self._paces), self._on_trial
        self._rates, self._paces, self._on_trial = [], [], None
        self._windows += 1
        if trial is not None and pace > trial[1]:
            self._failed = self.shares
            self._move(trial[0])
            return
        rates = {i: statistics.median(s[i] for s in samples if i in s) for i in set().union(*samples)}
        known = [rates.get(i, min(rates.values())) for i in range(len(self.shares))]
        proposed = [max(rate, self.LEAST * max(known)) for rate in known]
        settled = self._windows > self.QUICK_WINDOWS
        gain = 1 - self._time(proposed, known, rows) / self._time(self.shares, known, rows)
        tried = settled and self._failed is not None and _drift(proposed, self._failed) < self.SETTLED_GAIN / 2
        better = gain > (self.SETTLED_GAIN if settled else self.QUICK_GAIN) and not tried
        if better and (self._doubted or not settled):
            self._on_trial, better = (self.shares, pace * (1 - gain / 4)), False
            self._move(proposed)
            self._windows = self.QUICK_WINDOWS - 2 if settled else self._windows
        self._doubted = better

    def _move(self, shares: Sequence[float]) -> None:
        self.shares, self._warm = shares, False
        self._pending.clear()

    def _time(self, shares: Sequence[float], rates: Sequence[float], rows: int) -> float:
        loads = [share / sum(shares) for share in shares] if self._options.cost else apportion(rows, shares)
        return max(load / rate for load, rate in zip(loads, rates, strict=True))


class ByMemory(Balance):
    """Shares in proportion to the rows that each device has room for. They move only when that room really does."""

    DRIFT = 0.05  # of the batch
    LEAST = 4 * MIB  # what the allocator takes for a few small tensors on two streams
    SLACK = 20 * MIB  # torch's allocator takes memory in segments of this size

    def __init__(self, options: Options, findings: FindingLog, weights: Weights) -> None:
        super().__init__(options, findings, weights)
        self._row_bytes = [0.0] * len(options.devices)
        self._output_row_bytes = 0.0
        self._started: set[int] = set()  # lanes that have run, so that cuBLAS has taken its memory there
        self._trust = [1.0] * len(options.devices)  # falls when a device runs out in spite of the estimate
        self._settled = self._expected_to_fit = False
        self._used: set[torch.device] = set()  # by the last call

    def observe(self, plan: Plan, loads: Sequence[float], watches: Sequence[Stopwatch], gathered: int) -> None:
        self._started.update(lane.index for lane in plan.lanes)
        self._used = {lane.device for lane in plan.lanes if lane.size}
        self._output_row_bytes = gathered / max(plan.rows, 1)

    @contextlib.contextmanager
    def measuring(self, lane: Lane) -> Iterator[None]:
        before = MemoryStats.of(lane.device).allocated
        yield
        grown = MemoryStats.of(lane.device).allocated - before  # what the lane keeps for backward
        if lane.size and grown > 0:
            self._row_bytes[lane.index] = grown / lane.size

    def ran_out(self, device: torch.device | None) -> None:
        self._settled = False
        for index, own in enumerate(self._options.devices):
            if own == device and self._expected_to_fit:
                self._trust[index] *= 0.6

    def adapt(self, snapshot: ModuleSnapshot, rows: int) -> None:
        devices = self._options.devices
        rooms = self._rooms(snapshot, rows, self._free_by_device())
        row_bytes = max(*self._row_bytes, 1.0)
        fits = [
            max(room - self.SLACK, room / 4) * trust / row_bytes if room >= row_bytes + self.LEAST else 0.0
            for room, trust in zip(rooms, self._trust, strict=True)
        ]
        if not any(fits):  # the estimate may be too careful, and the first device has the weights already
            fits[0] = 1.0
        assert self.shares is not None
        old, new = self.shares, fits
        self._expected_to_fit = rows <= sum(fits)
        overfull = any(size > fit for size, fit in zip(apportion(rows, old), fits, strict=True))
        relieved = overfull and all(size <= fit for size, fit in zip(apportion(rows, new), fits, strict=True))
        if (
            self._settled
            and _drift(old, new) <= self.DRIFT
            and not relieved
            and [not s for s in old] == [not s for s in new]
        ):
            return
        for index, fit in enumerate(fits):
            if not fit:
                self._weights.mirror.drop(index)
                seen = f"{devices[index]} has too little free memory for a replica and its rows, so it is left out."
                self._findings.warn(
                    f"full {index}", seen, "It joins again when memory is freed; or take it out of device_ids."
                )
        if not self._settled:  # blocks of the old shapes would fragment a device that has just run out
            torch.cuda.empty_cache()
        self.shares, self._settled = new, True

    def _free_by_device(self) -> dict[torch.device, float]:
        """On Windows and WSL2, too large a share raises no error. It spills into system memory, and the lane crawls.

        The sign of that is a device with nothing free at all, where torch's cache must not pass for room.
        """
        if spilled := [device for device in self._used if not free_bytes(device)]:
            for device in spilled:
                self.ran_out(device)
            torch.cuda.empty_cache()
        self._used = set()
        return {device: capacity(device) - MemoryStats.of(device).allocated for device in set(self._options.devices)}

    def _rooms(self, snapshot: ModuleSnapshot, rows: int, free: dict[torch.device, float]) -> list[float]:
        """Each lane's bytes for activations: what is free, less its weights, its gradients and their packed copy."""
        devices = self._options.devices
        strided = [tensor for tensor in snapshot.tensors if tensor.layout is torch.strided]
        trained = [tensor for tensor in strided if tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled()]
        weights, grads = (sum(tensor.nbytes for tensor in tensors) for tensors in (strided, trained))
        rooms = []
        for index, device in enumerate(devices):
            room = free[device] / devices.count(device) - 2 * grads
            if index not in self._started:
                room -= _blas_bytes(device) * (2 if trained else 1)  # for forward's thread, and backward's
            if index:
                room -= weights - self._weights.mirror.held_bytes(index)
            else:  # zero_grad frees these, and the share must not depend on when it is called
                room += sum(p.nbytes for p in trained if p.grad is not None) - grads
            if device == self._options.output_device:
                room -= 3 * self._output_row_bytes * rows  # the output, its gradient and the loss's own copy
            rooms.append(room)
        return rooms


def _drift(old: Sequence[float], new: Sequence[float]) -> float:
    """The share of the batch that would change lanes."""
    return sum(abs(before / sum(old) - now / sum(new)) for before, now in zip(old, new, strict=True)) / 2


def _blas_bytes(device: torch.device) -> int:
    """What a thread's first matrix product takes: torch's workspace, and about 4 MiB for cuBLAS's handle."""
    large = torch.cuda.get_device_capability(device)[0] >= 9 or "CUBLAS_WORKSPACE_CONFIG" in os.environ
    return ((33 if large else 9) + 4) * MIB


def make_balance(options: Options, findings: FindingLog, weights: Weights) -> Balance:
    learnt = {"speed": BySpeed, "memory": ByMemory if options.home.type == "cuda" else Balance}
    return learnt.get(options.balance, Balance)(options, findings, weights)  # type: ignore[arg-type]
