"""Measure on this machine each cost and speed that the simulator assumes."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import timing
from benchmarks.timeline import hosts, machines, yardstick
from benchmarks.timeline.machines import GB, MICRO, TERA

QUEUED = 200  # few enough launches that the driver's queue never fills, which would make the host wait
OP = "An op that launches a kernel"


class Reading(NamedTuple):
    """`assumed` is None for a speed that differs between the simulator's machines."""

    measured: float
    assumed: float | None
    unit: str


class _Identity(torch.autograd.Function):
    """The least that an autograd Function written in Python can do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)


class Costs:
    """With `full` off the tensors are tiny, which only shows that the code runs."""

    def __init__(self, gpus: list[torch.device], full: bool) -> None:
        self._gpus, self._full = gpus, full
        self._rounds = 7 if full else 1
        self.readings = self._host() | self._device() | self._links()

    def host(self) -> hosts.Host:
        """The assumed host, scaled to this one's time for a typical op, and for Python."""
        measured, assumed, _ = self.readings[OP]
        return hosts.Host(measured / (assumed or measured), python_slowness=self.readings["Python's time"].measured)

    def machine(self) -> machines.Machine:
        """Efficiencies are part of what was measured."""
        value = {name: reading.measured for name, reading in self.readings.items()}
        has_peers = len(self._gpus) == 1 or torch.cuda.can_device_access_peer(*self._gpus[:2])
        return machines.Machine(
            len(self._gpus),
            half_flops=value["Matmul in bfloat16"] * TERA,
            float_flops=value["Matmul in float32"] * TERA,
            matmul_efficiency=1.0,
            memory=value["GPU memory"] * GB / machines.MEMORY_EFFICIENCY,
            pcie=value["Pinned upload"] * GB,
            peer=value.get("Between two GPUs", value["Pinned upload"]) * GB if has_peers else None,
        )

    def _host(self) -> dict[str, Reading]:
        device = self._gpus[0]
        x, many = torch.zeros(16, 16, device=device), [torch.zeros(16, device=device) for _ in range(100)]
        leaf, event, stream = x.clone().requires_grad_(), torch.cuda.Event(), torch.cuda.current_stream(device)
        call, launch = sum(hosts.CALL), sum(hosts.CALL) + sum(hosts.LAUNCH)
        cases: dict[str, tuple[Callable[[], object], float]] = {
            "An ATen call that launches nothing": (x.t, call),
            OP: (lambda: x + x, launch + 3 * sum(hosts.TENSOR)),
            "A matmul": (lambda: x @ x, launch + 3 * sum(hosts.TENSOR) + sum(hosts.LIBRARY)),
            "A foreach op on 100 tensors": (lambda: torch._foreach_add_(many, 0.0), launch + 100 * sum(hosts.TENSOR)),
            "Recording an event": (lambda: event.record(stream), sum(hosts.EVENT)),
            "Waiting for an event": (lambda: event.wait(stream), sum(hosts.EVENT)),
            "An autograd Function's forward": (lambda: _Identity.apply(leaf), call + sum(hosts.FUNCTION)),
        }
        readings = {name: _micro(self._to_issue(work, QUEUED), assumed) for name, (work, assumed) in cases.items()}
        chain = leaf
        for _ in range(QUEUED):
            chain = -chain
        backward = functools.partial(torch.autograd.grad, chain, leaf, x, retain_graph=True)
        assumed = sum(hosts.NODE) + hosts.CALL[1] + hosts.LAUNCH[1] + 2 * sum(hosts.TENSOR)
        readings["An autograd node that launches a kernel"] = _micro(self._to_issue(backward, 1) / QUEUED, assumed)
        return readings | {"Python's time": Reading(yardstick.slowness(), 1.0, "times the reference CPU's")}

    def _device(self) -> dict[str, Reading]:
        device, side = self._gpus[0], 4096 if self._full else 16
        x, graph = torch.zeros(16, device=device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(QUEUED):
                x.add_(1)
        launch = sum(hosts.LAUNCH) + QUEUED * sum(hosts.GRAPH_NODE)
        readings = {
            f"Launching a graph of {QUEUED} kernels": _micro(self._to_issue(graph.replay, 1), launch),
            "The shortest kernel, on the GPU": _micro(self._to_finish(graph.replay) / QUEUED, machines.KERNEL_LATENCY),
        }
        for dtype in (torch.bfloat16, torch.float32):
            square = torch.randn(side, side, dtype=dtype, device=device)
            speed = 2 * side**3 / self._to_finish(functools.partial(torch.mm, square, square))
            readings[f"Matmul in {str(dtype).removeprefix('torch.')}"] = Reading(speed / TERA, None, "TFLOP/s")
        return readings

    def _links(self) -> dict[str, Reading]:
        """Copies go one at a time, so these show nothing of links that are shared."""
        nbytes = 256 << 20 if self._full else 1 << 16
        pageable, pinned = (torch.zeros(nbytes, dtype=torch.uint8, pin_memory=pin) for pin in (False, True))
        first, *others = (pinned.to(device) for device in self._gpus[:2])
        pcie = machines.MACHINES["4xA100-PCIe"].pcie
        cases: dict[str, tuple[Tensor, Tensor, float | None]] = {
            "GPU memory": (torch.empty_like(first), first, None),
            "Pinned upload": (first, pinned, pcie),
            "Pinned download": (pinned, first, pcie),
            "Pageable upload": (first, pageable, machines.PAGEABLE_BANDWIDTH),
            "Within the host": (pinned, pageable, hosts.HOST_COPY_BANDWIDTH),
            **{"Between two GPUs": (other, first, None) for other in others},  # noqa: B035 - there is one at most
        }
        readings = {}
        for name, (target, source, assumed) in cases.items():
            moved = nbytes * (2 if name == "GPU memory" else 1)  # read and written
            speed = moved / self._to_finish(functools.partial(target.copy_, source, non_blocking=True))
            readings[name] = Reading(speed / GB, assumed and assumed / GB, "GB/s")
        upload = functools.partial(first[:16].copy_, pinned[:16], non_blocking=True)
        return readings | {"The shortest copy": _micro(self._to_finish(upload, QUEUED), machines.COPY_LATENCY)}

    def _to_issue(self, work: Callable[[], object], repeats: int) -> float:
        """The host's time alone, starting from idle GPUs."""
        samples = []
        for _ in range(1 + self._rounds):
            torch.cuda.synchronize(self._gpus[0])
            samples.append(timing.seconds(work, repeats=repeats))
        return statistics.median(samples[1:])

    def _to_finish(self, work: Callable[[], object], repeats: int = 4) -> float:
        sampler = functools.partial(timing.seconds, work, self._gpus[:2], repeats)
        return timing.medians({"": sampler}, self._rounds, warmup=1)[""]


def _micro(measured: float, assumed: float) -> Reading:
    return Reading(measured / MICRO, assumed / MICRO, "µs")
