"""Calls, bytes, copies and host syncs. These are exact, however busy the machine is."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

import dpfast
from benchmarks.harness import peaks, peers, probes, workloads
from benchmarks.harness.peers import OURS, Peer
from benchmarks.harness.tables import Figure
from benchmarks.harness.workloads import Workload
from dpfast.follow import binary
from tests import vgpu
from tests.vgpu import recording

from .settings import EIGHT_LANES, LANES, MODELS, WARMUP, Settings, both, mib, traced


def calls(settings: Settings) -> Iterator[Figure]:
    """Python and builtin calls in a training step on 8 GPUs: those that 40 weights of 5 MiB add, over 40 tiny ones."""

    def make_step(narrow: int, wide: int) -> Callable[[], object]:
        layers = [nn.Linear(*sizes, bias=False) for sizes in ((narrow, wide), (wide, narrow)) * 20]
        workload = Workload(nn.Sequential(*layers), torch.randn(16, narrow), torch.randint(narrow, (16,)))
        return peers.make(OURS, workload, EIGHT_LANES).step

    with recording.dry():
        large, tiny = (python_calls(functools.partial(make_step, *sizes)) for sizes in ((1024, 1280), (8, 10)))
    yield Figure("calls added", large - tiny, "<=", 20_000, f"{large:,} against {tiny:,}")


def growth(settings: Settings) -> Iterator[Figure]:
    """Python and builtin calls in a steady forward, in all threads: those on 8 GPUs, over those on 2."""

    def make_step(workload: Workload, lanes: Sequence[torch.device]) -> Callable[[], object]:
        peer = peers.make(OURS, workload, lanes)

        def step() -> None:
            loss, hook = peer.loss(), sys.getprofile()
            sys.setprofile(None)
            loss.backward()
            peer.optimizer.step()
            sys.setprofile(hook)

        return step

    binary.lack(wait=True)
    for name, workload in settings.workloads():
        many, few = (python_calls(functools.partial(make_step, workload, EIGHT_LANES[:n]), 8) for n in (8, 2))
        yield Figure(name, many / few, "<=", 1.2, f"{many:,} against {few:,}")


def python_calls(make_step: Callable[[], Callable[[], object]], warmup: int = WARMUP) -> int:
    """Count in all threads. A thread gets a profile hook only as it starts, so the step's owner is made in here."""
    events: list[str] = []
    threading.setprofile(hook := lambda _frame, event, _argument: events.append(event))
    try:
        with probes.new_threads(), torch.autograd.set_multithreading_enabled(False):  # autograd's threads get no hook
            step = make_step()
            for _ in range(warmup):
                step()
            events.clear()
            sys.setprofile(hook)
            step()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)  # type: ignore[arg-type]
    return events.count("call") + events.count("c_call")


def busiest(settings: Settings) -> Iterator[Figure]:
    """Bytes through the busiest device in a training step: over nn.DataParallel's with NCCL.

    A device's bytes are those that it sends plus those that it receives, host memory included.
    """

    def most(trace: vgpu.Trace) -> int:
        return max(trace.total(f"bytes {gpu.index}>") + trace.total("bytes", f">{gpu.index}") for gpu in LANES)

    for name, workload in (("64 MiB model", workloads.linear_layers()), *settings.workloads()):
        ours, theirs = (most(traced(peer.step)) for peer in both(workload).values())
        yield Figure(name, ours / theirs, "<=", 1.05, mib(ours, theirs))


def traffic(settings: Settings) -> Iterator[Figure]:
    """Bytes between GPUs, the batch and the outputs included: over nn.DataParallel's.

    Inference is ResNet-18 on 16 images of 64 x 64. LoRA is a step of rank 8 on a GPT-2 of 4 layers, width 256 and
    1,000 words, with 16 x 16 tokens. Accumulation is 8 forward and backward passes of the 100 blocks, then one step.
    """

    def accumulate(peer: Peer) -> None:
        peer.optimizer.zero_grad()
        for _ in range(8):
            peer.loss().backward()
        peer.optimizer.step()

    adapted = workloads.with_lora(workloads.language_model(16, 16, 4, 256, 1000), rank=8)
    cases: list[tuple[str, Workload, Callable[[Peer], object], float]] = [
        ("a classifier's inference", workloads.resnet18(16, 64), lambda peer: peer.work(training=False)(), 0.05),
        ("LoRA", adapted, Peer.step, 0.05),
        ("8 accumulated steps", MODELS["blocks"](), accumulate, 0.6),
    ]
    for name, workload, work, target in cases:
        traces = (traced(functools.partial(work, peer), warmup=1) for peer in both(workload).values())
        ours, theirs = map(peaks.between_gpus, traces)
        yield Figure(name, ours / theirs, "<=", target, mib(ours, theirs))


def copies(settings: Settings) -> Iterator[Figure]:
    """Copies to scatter 64 small CPU tensors, the arguments of one call: the most that any lane receives."""

    class Total(nn.Module):
        def forward(self, *tensors: Tensor) -> Tensor:
            return torch.stack(tensors).sum(0)

    tensors = [torch.randn(16, 8) for _ in range(64)]
    models = dpfast.FastDataParallel(Total(), LANES), nn.DataParallel(Total(), LANES)
    traces = (traced(functools.partial(model, *tensors)) for model in models)
    ours, theirs = (max(trace.total(f"copies host>{gpu.index}") for gpu in LANES) for trace in traces)
    yield Figure("copies a lane", ours, "<=", 1, f"nn.DataParallel {theirs}")


def syncs(settings: Settings) -> Iterator[Figure]:
    """Host syncs that dpfast adds: those of its call, less those that four bare copies make."""
    cases = (("every weight changed", True, 0, 0), ("a weight frozen", True, 1, 1), ("inference", False, 0, 1))
    for name, workload in settings.workloads():
        for case, training, frozen, target in cases:
            next(workload.model.parameters()).requires_grad_(not frozen)
            everyone = (peers.make(OURS, workload, LANES), *peers.bare_copies(workload, LANES))
            ours, *bare = (traced(peer.work(training)).total("host_syncs") for peer in everyone)
            yield Figure(f"{name}, {case}", ours - sum(bare), "<=", target, f"{ours} against {sum(bare)}")
