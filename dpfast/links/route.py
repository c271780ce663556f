"""The way over each link, directly or through pinned host memory, and what one call has sent."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import torch

from .. import forks, kernels
from ..devices import CPU
from ..errors import warn
from . import streams
from .schedule import Link

_PROBE_WORDS = 1031
# How enabling a peer fails although it was reported to be in reach. On PCIe a GPU can have eight peers, and a
# consumer card may be unable to map another's memory.
_REFUSALS = ("peer mapping resources exhausted", "mapping of buffer object failed", "peer access is not supported")


@functools.cache
def probe(source: torch.device, target: torch.device) -> Literal["peer", "absent", "corrupt"]:
    """Send real data between two GPUs: a driver can report peer access while the writes vanish."""
    if not (torch.cuda.can_device_access_peer(source, target) and torch.cuda.can_device_access_peer(target, source)):
        return "absent"
    pattern = torch.arange(1, _PROBE_WORDS + 1, device=CPU) * 0x1F3D5B79A2C4E681
    # This copy also makes torch's allocator grant peer access, which `expandable_segments` needs.
    arrived, sent = torch.zeros_like(pattern, device=target), pattern.to(source)
    try:
        arrived.copy_(sent)
    except RuntimeError as error:
        if not any(text in str(error) for text in _REFUSALS):
            raise
        return "absent"
    if torch.equal(arrived.cpu(), pattern):
        return "peer"
    warn(
        f"Peer access from {source} to {target} is reported to work, but corrupts data, so dpfast goes through host "
        "memory. Other programs are affected too: turn off PCIe ACS or the IOMMU, or update the driver."
    )
    return "corrupt"


@functools.cache
def _probe_loads(reader: torch.device, holder: torch.device) -> bool:
    """`probe` tries the copy engines. This tries a kernel's loads."""
    source = torch.arange(1, _PROBE_WORDS + 1, device=holder)
    target, hashes = torch.zeros_like(source, device=reader), torch.arange(2, device=reader)
    streams.follow(streams.of(reader), streams.of(holder))
    kernels.refresh([target], [source], hashes[:1], hashes[1:])
    return target.tolist() == list(range(1, _PROBE_WORDS + 1))


class Route:
    """Chooses the way over each link, and counts the bytes sent."""

    def __init__(self, peer_access: bool = True) -> None:
        self.peer_access = peer_access
        self.traffic: collections.Counter[Link] = collections.Counter()
        self._counting = forks.lock()
        self._waits: contextlib.ExitStack | None = None

    def __reduce__(self) -> tuple[type[Route], tuple[bool]]:
        return Route, (self.peer_access,)

    @contextlib.contextmanager
    def during_call(self) -> Iterator[None]:
        """Put off the waits that only the caller's own code needs, until the call ends in any way."""
        with contextlib.ExitStack() as self._waits:
            try:
                yield
            finally:
                self._waits = None

    def defer(self, wait: Callable[[], None]) -> None:
        """Call `wait` at the end of the call under way, or now if there is none."""
        if self._waits is None:
            wait()
        else:
            self._waits.callback(wait)

    def is_direct(self, source: torch.device, target: torch.device) -> bool:
        if source == target or CPU in (source, target):
            return True
        return self.peer_access and probe(source, target) == "peer"

    def can_read(self, reader: torch.device, holder: torch.device) -> bool:
        """Whether the extension's kernels on one GPU can load from the memory of another."""
        if CPU in (reader, holder) or kernels.extension_for(reader) is None:
            return False
        return self.is_direct(reader, holder) and _probe_loads(reader, holder)

    def count(self, traffic: Mapping[Link, int]) -> None:
        with self._counting:
            for link, nbytes in traffic.items():
                self.traffic[link] = self.traffic.get(link, 0) + nbytes

    def sent_from(self, device: torch.device) -> int:
        """The bytes so far. Another thread's backward may be counting here too, if the calls share their sums."""
        with self._counting:
            return sum(nbytes for (origin, _), nbytes in self.traffic.items() if origin == device)
