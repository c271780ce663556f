"""A barrier at which lanes pool a value. It fails, and never hangs, when a lane fails or does not come."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .. import forks


class Abandoned(BaseException):
    """Unwinds a lane because another has failed. Not an Exception, so that forward does not catch it."""


class LaneBarrier:
    """Seats in one group, such as lanes that share a device, run one at a time and in order between meetings."""

    def __init__(self, groups: Sequence[Hashable]) -> None:
        self._earlier = [[i for i in range(seat) if groups[i] == group] for seat, group in enumerate(groups)]
        self._lock = forks.lock()  # taken directly, since the condition's own `with` is not safe from Ctrl-C
        self._changed = threading.Condition(self._lock)
        self._arrivals: list[float] = [0] * len(groups)  # each seat's meetings so far; infinite once it has left
        self._offers: list[Any] = [None] * len(groups)
        self._held = 0
        self._answers: list[Any] = []
        self._abandoned = False
        forks.in_child(self, LaneBarrier.abandon)

    def enter(self, seat: int) -> None:
        self._wait(lambda: self._has_turn(seat))

    def meet(self, seat: int, offer: Any, combine: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """The first seat calls `combine` with every offer, None for a seat that has left. Each gets an answer."""
        with self._lock:
            self._offers[seat] = offer
            self._arrivals[seat] += 1
            number = self._arrivals[seat]
            self._changed.notify_all()
        self._wait(lambda: min(self._arrivals) >= number)
        with self._lock:
            host = next(i for i, arrivals in enumerate(self._arrivals) if arrivals != math.inf)
            hosts = seat == host and self._held < number
        if hosts:
            answers = list(combine(self._offers))
            with self._lock:
                self._answers, self._offers = answers, [None] * len(answers)
                self._held += 1
                self._changed.notify_all()
        self._wait(lambda: self._held == number and self._has_turn(seat))
        answer, self._answers[seat] = self._answers[seat], None
        return answer

    def leave(self, seat: int) -> None:
        with self._lock:
            self._arrivals[seat] = math.inf
            self._changed.notify_all()

    def abandon(self) -> None:
        with self._lock:
            self._abandoned = True
            self._changed.notify_all()

    def _has_turn(self, seat: int) -> bool:
        return all(self._arrivals[other] > self._arrivals[seat] for other in self._earlier[seat])

    def _wait(self, condition: Callable[[], bool]) -> None:
        with self._lock:
            while not self._changed.wait_for(lambda: self._abandoned or condition(), timeout=0.1):
                pass  # on Windows, only a wait that ends lets Ctrl-C through
            if self._abandoned:
                raise Abandoned
