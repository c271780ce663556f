"""Models of machines. Peaks are from NVIDIA's data sheets, and the rest are assumptions: see ../README.md."""

from __future__ import annotations

import dataclasses

from .entries import HOST, Entry, Work

GB, TERA, MICRO = 1e9, 1e12, 1e-6

MEMORY_EFFICIENCY = 0.85
KERNEL_LATENCY = 2.5 * MICRO  # to start and to drain
# Against a large aligned matmul. A dimension such as 50257 keeps cuBLAS from its best kernels.
UNIT_EFFICIENCY = {"matmul": 1.0, "convolution": 0.7, "attention": 0.7, "unaligned": 0.4}
COPY_LATENCY = 8 * MICRO
NCCL_EFFICIENCY = 0.85  # of a copy engine's bandwidth
NCCL_HOP_LATENCY = 6 * MICRO
PAGEABLE_BANDWIDTH = 10 * GB

Demand = dict[tuple[str, int], float]  # the share of each resource that a task takes at full speed


@dataclasses.dataclass(frozen=True)
class Machine:
    """Identical GPUs, and the links between them."""

    devices: int
    half_flops: float  # dense, with float32 sums
    float_flops: float
    matmul_efficiency: float
    memory: float  # bytes a second, as are the next three
    pcie: float  # each way, as a copy from pinned memory achieves it
    peer: float | None  # each way; None without peer access
    host_memory: float = 150 * GB  # shared by all traffic that passes through it
    nccl_share: float = 0.03  # of a device's SMs

    def cost(self, entry: Entry) -> tuple[float, Demand]:
        """The seconds that a kernel, copy or ring takes alone, and what it occupies."""
        if entry.kind == "ring":
            return self._ring(entry)
        if entry.kind == "copy" and entry.source != entry.target:
            return self._copy(entry)
        work = entry.work if entry.kind == "kernel" else Work(2 * entry.nbytes)
        seconds = work.nbytes / (self.memory * MEMORY_EFFICIENCY)
        if work.unit:
            peak = self.half_flops if work.itemsize == 2 else self.float_flops
            unit = UNIT_EFFICIENCY[work.unit] if work.itemsize == 2 or work.unit != "unaligned" else 1.0
            seconds = max(seconds, work.flops / (peak * self.matmul_efficiency * unit))
        seconds += KERNEL_LATENCY + work.extra_bytes / (self.memory * MEMORY_EFFICIENCY)
        return seconds, {("kernels", entry.stream.device): 1.0}

    def _copy(self, entry: Entry) -> tuple[float, Demand]:
        """Each device has one engine each way. Without peer access, the driver streams through the host on both."""
        ends = [end for end in (("out", entry.source), ("in", entry.target)) if end[1] != HOST]
        demand = dict.fromkeys(ends, 1.0)
        if self.peer and len(ends) == 2:
            return COPY_LATENCY + entry.nbytes / self.peer, demand
        speed = min(self.pcie, PAGEABLE_BANDWIDTH) if entry.pageable else self.pcie
        demand["host memory", HOST] = len(ends) * speed / self.host_memory
        return len(ends) * COPY_LATENCY + entry.nbytes / speed, demand

    def _ring(self, entry: Entry) -> tuple[float, Demand]:
        """Every link carries `nbytes`, in chunks so small that all the links work at once."""
        hops = (self.devices - 1) * (2 if entry.name == "all-reduce" else 1)
        speed = (self.peer or self.pcie) * NCCL_EFFICIENCY
        demand: Demand = {}
        for device in range(self.devices):
            demand |= {("out", device): 1.0, ("in", device): 1.0, ("kernels", device): self.nccl_share}
        if not self.peer:
            links = self.devices if entry.name == "all-reduce" else self.devices - 1
            demand["host memory", HOST] = 2 * links * speed / self.host_memory
        return hops * NCCL_HOP_LATENCY + entry.nbytes / speed, demand


MACHINES = {
    "2x4090": Machine(2, 165 * TERA, 82.6 * TERA, 0.85, 1008 * GB, pcie=24 * GB, peer=None),
    "4x4090": Machine(4, 165 * TERA, 82.6 * TERA, 0.85, 1008 * GB, pcie=24 * GB, peer=None),
    "4xA100-PCIe": Machine(4, 312 * TERA, 19.5 * TERA, 0.70, 1935 * GB, pcie=24 * GB, peer=24 * GB),
    "8xA100-NVLink": Machine(8, 312 * TERA, 19.5 * TERA, 0.75, 2039 * GB, 24 * GB, peer=270 * GB, nccl_share=0.15),
}
