"""What users write for a device, turned into a `torch.device` that exists, and how full a GPU is."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import NamedTuple

import torch

DeviceLike = int | str | torch.device
CPU = torch.device("cpu")


def parse(device: DeviceLike, argument: str, must_exist: bool = True) -> torch.device:
    """One device, with its index filled in. As in `nn.DataParallel`, -1 is the CPU."""
    try:
        if isinstance(device, (str, torch.device)):
            parsed = torch.device(device)
        else:
            parsed = CPU if device == -1 else torch.device("cuda", operator.index(device))
    except (RuntimeError, TypeError):
        raise ValueError(f'{argument} has {device!r}, which is no device. Use a GPU\'s index or "cpu".') from None
    if parsed.type == "cpu":
        return CPU
    if parsed.type != "cuda":
        raise ValueError(f"{argument} has {device!r}, but dpfast runs on CUDA devices and the CPU only.")
    count = torch.cuda.device_count()
    if not must_exist:
        return parsed
    if (parsed.index or 0) >= count:
        raise ValueError(
            f"{argument} has {device!r}, but torch sees {count} GPUs. Check the index and CUDA_VISIBLE_DEVICES."
        )
    return torch.device("cuda", torch.cuda.current_device()) if parsed.index is None else parsed


def parse_all(devices: Iterable[DeviceLike], argument: str, must_exist: bool = True) -> tuple[torch.device, ...]:
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"{argument} must be a list of devices, such as [0, 1], not {devices!r}.")
    parsed = tuple(parse(device, argument, must_exist) for device in devices)
    if not parsed:
        raise ValueError(f"{argument} is empty. Give at least one device.")
    return parsed


def visible() -> tuple[torch.device, ...]:
    return tuple(torch.device("cuda", index) for index in range(torch.cuda.device_count()))


class MemoryStats(NamedTuple):
    """The allocator's bytes on one GPU. Reading them asks nothing of the driver."""

    allocated: int
    reserved: int
    peak: int
    scraps: int  # free bytes between allocations, which may be too small to use

    @staticmethod
    def of(device: torch.device) -> MemoryStats:
        """`torch.cuda.memory_allocated` sorts every statistic, and in torch 2.11 leaves a reference cycle."""
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        allocated, reserved, scraps = (
            stats[f"{kind}_bytes"]["all"] for kind in ("allocated", "reserved", "inactive_split")
        )
        return MemoryStats(allocated["current"], reserved["current"], allocated["peak"], scraps["current"])


def free_bytes(device: torch.device) -> int:
    """What the driver has left, which excludes the allocator's cache."""
    try:
        return torch.cuda.mem_get_info(device)[0]
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        return 0  # too full even for a context


def capacity(device: torch.device) -> float:
    """The most that this process can have allocated, beside what other programs hold now."""
    if not (room := free_bytes(device) + MemoryStats.of(device).reserved):
        return 0
    total = torch.cuda.get_device_properties(device).total_memory
    return min(room, total * torch.cuda.get_per_process_memory_fraction(device))
