"""What `overhead.py` asks of a process that has one version of dpfast. The older one lacks `probes` and `ran_once`."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.harness import mixing, peaks, peers, timing, workloads
from benchmarks.harness.peers import ONE_DEVICE, OURS, Peer
from benchmarks.harness.workloads import Workload

LANES = [torch.device("cuda", index) for index in range(4)]


class _Masked(nn.Module):
    """Gives a transformer the mask of its padding."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> object:
        return self.model(x, attention_mask=x != 0)


def _masked_bert() -> Workload:
    workload = workloads.make("bert", full=False)
    workload.x[1:, -2:] = 0
    return dataclasses.replace(workload, model=_Masked(workload.model))


def _resnet_with_codebook() -> Workload:
    workload = workloads.make("resnet50", full=False)
    return dataclasses.replace(workload, model=mixing.with_codebook(workload.model, 16))


_OWN: dict[str, Callable[[], Workload]] = {"bert-masked": _masked_bert, "resnet50-codebook": _resnet_with_codebook}


@functools.lru_cache(2)
def wrapped(name: str) -> Peer:
    return peers.make(OURS, _OWN[name]() if name in _OWN else workloads.make(name, full=False), LANES)


def step(name: str, more_rows: int = 0) -> float:
    """The CPU seconds of a training step, in all threads. The batch gains `more_rows`, which repeat its own."""
    peer = wrapped(name)
    x, y = peer.workload.x, peer.workload.y
    rows = torch.arange(len(x) + more_rows) % len(x)
    peer.x, peer.y = x[rows].to(LANES[0]), y.view(len(x), -1)[rows].flatten().to(LANES[0])
    return timing.seconds(peer.step, clock=time.process_time)


def detours(name: str) -> list[str]:
    return peers.detours(wrapped(name).model, runs_once=name.endswith("codebook"))


def watches(name: str) -> int:
    from benchmarks.harness import probes

    return probes.watches(wrapped(name).model)


def fullest(name: str) -> tuple[int, int]:
    """The peak bytes of dpfast's fullest GPU and of one device, from wrapping to the end of a third step."""
    torch.manual_seed(0)
    workload = mixing.MIXING[name]()
    ours, one = (peaks.measure(side, workload, LANES, from_start=True) for side in (OURS, ONE_DEVICE))
    torch.testing.assert_close(ours.losses, one.losses, rtol=1e-4, atol=1e-5, msg=f"With {name}, the losses differ.")
    return max(ours.nbytes), max(one.nbytes)


def mixing_names() -> list[str]:
    return list(mixing.MIXING)
