"""One lane's captures. Each holds a forward's activations, so few are kept, and none for long without use."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from ...weights import LaneWeights
from ...weights.buckets import owns_weights
from .replay import Player
from .states import Case

MAX_CAPTURES = 8
MAX_IDLE_CALLS = 256


@dataclasses.dataclass(eq=False)
class _Entry:
    """A capture, and what it was made for."""

    case: Case
    layout: object
    player: Player
    nbytes: int
    last_call: int


class Shelf:
    """Least recently used first."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._entries: list[_Entry] = []

    def take(self, case: Case, weights: LaneWeights, call: int) -> Player | None:
        layout = _layout(weights)
        for entry in reversed(self._entries):
            if entry.case is case and entry.layout == layout and entry.player.is_ready:
                entry.last_call = call
                self._entries.remove(entry)
                self._entries.append(entry)
                return entry.player
        return None

    def add(self, case: Case, weights: LaneWeights, call: int, make: Callable[[], Player]) -> Player:
        del self._entries[: max(0, len(self._entries) + 1 - MAX_CAPTURES)]
        self.make_room()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(self._device)
        player = make()
        nbytes = torch.cuda.memory_reserved(self._device) - before
        self._entries.append(_Entry(case, _layout(weights), player, nbytes, call))
        return player

    def make_room(self) -> None:
        """Before a run that needs memory of its own: drop captures until there is as much as the largest holds."""
        if self._entries:
            cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
            sizes = [entry.nbytes for entry in self._entries]
            free = torch.cuda.mem_get_info(self._device)[0] + max(0, cached - sum(sizes))
            while self._entries and free < max(sizes):
                free += self._entries.pop(0).nbytes

    def drop(self, is_dead: Callable[[Case], bool]) -> None:
        self._entries = [entry for entry in self._entries if not is_dead(entry.case)]

    def expire(self, call: int) -> None:
        if self._entries and self._entries[0].last_call < call - MAX_IDLE_CALLS:
            del self._entries[0]


def _layout(weights: LaneWeights) -> object:
    """Where the weights lie, which the state guards for the user's own, and how their gradients are grouped."""
    addresses = None if owns_weights(weights.lane) else list(map(Tensor.data_ptr, weights.values))
    return addresses, [reduction.group.indices for reduction, _ in weights.reductions]
