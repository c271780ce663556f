"""Settles which of a lane's weights still equal the user's, where nothing shows that they have changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from ..links import Route
from ..links.verify import CopySet, can_repair, find_stale, repair
from ..thresholds import CHEAP_BYTES

T = TypeVar("T")
TRUSTED_CALLS = 30  # between two checks by the host. The period is prime, so it meets each call of a short cycle


class Part(NamedTuple):
    """Some bytes of the tensor at `position`."""

    position: int
    start: int
    stop: int


class Side(NamedTuple):
    """One lane's copies. The sets have positions among the tensors."""

    lane: int
    values: Sequence[Tensor]
    stale: set[int]
    busy: set[int]  # what cannot be written where it is


class Staleness:
    """The devices settle it where they can, so that the host may run ahead.

    Now and then the host asks, since weights that keep changing unseen are better served by a broadcast.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self.stepped: dict[int, set[Part]] = {}  # by lane: what an optimizer has updated there. It is only a hint
        self._ranges = [(0, size) for size in sizes]
        self._trust = 0

    def settle(self, tensors: Sequence[Tensor], sides: Sequence[Side], route: Route) -> dict[int, list[Part]]:
        """Add what differs to each side's `stale`. Returns, by lane, the parts of stale tensors that it has already."""
        stepped = self.stepped
        doubtful = [side for side in sides if len(side.stale) < len(tensors)]
        asked, sets = self._for_the_rest(tensors, doubtful)
        held = {}
        for lane, values, stale, busy in sides:
            usable = stale - busy if lane in stepped else ()
            if parts := sorted(part for part in stepped.get(lane, ()) if part.position in usable):
                held[lane] = parts
                positions, ranges = [part.position for part in parts], tuple(part[1:] for part in parts)
                sets.append(CopySet(_picked(tensors, positions), _picked(values, positions), ranges))
        may_trust = not doubtful or (self._trust and all(side.busy <= side.stale for side in doubtful))
        if sets and may_trust and can_repair(sets, route):
            self._trust -= bool(doubtful)
            repair(sets, route)
            return held
        if not doubtful:  # the parts alone would save less time than the wait costs
            return {}
        verdicts, surprises = find_stale(sets, route), set()
        for side, positions, wrong in zip(doubtful, asked, verdicts, strict=False):
            side.stale.update(_picked(positions, wrong))
            surprises.update(_picked(positions, wrong))
        self._trust = TRUSTED_CALLS if sum(self._ranges[position][1] for position in surprises) <= CHEAP_BYTES else 0
        return {lane: held[lane] for lane, wrong in zip(held, verdicts[len(doubtful) :], strict=True) if not wrong}

    def _for_the_rest(self, tensors: Sequence[Tensor], sides: Sequence[Side]) -> tuple[list[list[int]], list[CopySet]]:
        """For each side: the positions that are not stale, and those copies with their originals."""
        asked: list[list[int]] = []
        sets: list[CopySet] = []
        for number, side in enumerate(sides):
            if not number or side.stale != sides[number - 1].stale:
                positions = sorted(set(range(len(tensors))) - side.stale)
                originals, ranges = _picked(tensors, positions), tuple(_picked(self._ranges, positions))
            asked.append(positions)
            sets.append(CopySet(originals, _picked(side.values, positions) if side.stale else side.values, ranges))
        return asked, sets


def _picked(items: Sequence[T], positions: Sequence[int]) -> list[T]:
    return list(map(items.__getitem__, positions))
