"""Keeps the replays and captures on one device from running at once, whichever threads and streams they come from.

Older releases of torch keep a stream's cuBLAS workspace for good. There, all graphs of a device and all later warm-ups
write to the same one.
"""

from __future__ import annotations

import torch

from ... import forks
from ...links import streams


class Turns:
    """One device's queue. `lock` orders the host's threads, and `enter` orders the streams."""

    def __init__(self, device: torch.device) -> None:
        self.lock = forks.lock()
        self._device = device
        self._last: streams.Stream = None

    def enter(self) -> None:
        """With `lock` held: put the current stream behind that of the turn before."""
        if (stream := streams.of(self._device)) is not self._last:
            streams.follow(stream, self._last)
            self._last = stream


_turns: dict[torch.device, Turns] = {}


def turns_on(device: torch.device) -> Turns:
    return _turns.get(device) or _turns.setdefault(device, Turns(device))
