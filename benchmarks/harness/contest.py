"""One workload on one set of lanes: every peer is timed, then checked against the bare model."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import nn

import dpfast
from benchmarks.harness import peers, timing, workloads
from benchmarks.harness.ddp import Ranks
from benchmarks.harness.peers import DDP, GRAPHS, ONE_DEVICE, OURS, SHARDS, THEIRS

WARMUP = 4  # graphs are captured in these
# Relative L2 errors. Real GPUs convolve in TF32, with 10 bits. One lane of eight left out would be 0.1 or more.
TOLERANCE, REAL_TOLERANCE = 1e-3, 2e-2


@dataclasses.dataclass(frozen=True)
class Result:
    """One peer's times and check."""

    seconds: float  # the median
    samples: list[float]
    difference: float  # from the bare model
    agrees: bool
    warnings: list[str]  # dpfast's, such as that a module could not be captured, and calls that ran once


class Contest:
    """The whole batch is the same for every peer. `real` takes the workload's full size, and waits for the GPUs."""

    def __init__(self, name: str, lanes: Sequence[torch.device], real: bool, ranks: Ranks | None = None) -> None:
        self._workload, self._lanes, self._real, self._ranks = workloads.make(name, real), lanes, real, ranks
        # On the CPU, nn.DataParallel does not split and there are no graphs.
        names = (ONE_DEVICE, THEIRS, OURS, GRAPHS) if lanes[0].type == "cuda" else (ONE_DEVICE, OURS)
        self.peers = {peer: peers.make(peer, self._workload, lanes) for peer in names}
        if ranks:
            ranks.load(name, real)

    def run(self, training: bool, rounds: int) -> dict[str, Result]:
        repeats = 2 if self._real else 1  # so that the host can run ahead of the GPUs, as it does in a real loop
        samplers: dict[str, Callable[[], float]] = {
            name: functools.partial(timing.seconds, peer.work(training), self._lanes if self._real else (), repeats)
            for name, peer in self.peers.items()
        }
        if self._ranks:
            samplers[DDP] = functools.partial(self._ranks.seconds, training, repeats)
        heard = {name: _warnings_of(sampler, WARMUP) for name, sampler in samplers.items()}
        for name, peer in self.peers.items():
            heard[name] += peers.detours(peer.model)
        samples = timing.interleave(samplers, rounds, warmup=0)
        tolerance = REAL_TOLERANCE if self._real else TOLERANCE
        return {
            name: Result(statistics.median(samples[name]), samples[name], error, error <= tolerance, heard[name])
            for name, error in self._differences(training).items()
        }

    def _differences(self, training: bool) -> dict[str, float]:
        outcomes = {name: peer.outcome(training) for name, peer in self.peers.items()}
        if self._ranks:
            outcomes[DDP] = self._ranks.outcome(training)
        reference = peers.make(SHARDS, self._workload, self._lanes).outcome(training)
        differences = {name: peers.difference(outcome, reference) for name, outcome in outcomes.items()}
        if training and any(isinstance(module, nn.BatchNorm2d) for module in self._workload.model.modules()):
            # Statistics of the whole batch are not those of a shard, so one device has a reference of its own.
            whole = peers.make(SHARDS, self._workload, self._lanes[:1]).outcome(training)
            differences[ONE_DEVICE] = peers.difference(outcomes[ONE_DEVICE], whole)
        return differences


def _warnings_of(call: Callable[[], object], repeats: int) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", dpfast.DpfastWarning)
        for _ in range(repeats):
            call()
    return [str(warning.message) for warning in caught if issubclass(warning.category, dpfast.DpfastWarning)]
