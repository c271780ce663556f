"""One call's tape of ops. `tape.cpp` has the mechanism."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

_numbers = itertools.count()


class Ending(enum.IntEnum):
    """How a follower has ended. Unless it is `TRUSTED`, its writes to the lane's tensors have been undone."""

    TRUSTED = 0
    UNTRIED = 1  # it has reached the end, of a path on which no follower has matched Python yet
    DIFFERS = 2  # in a shape or in a number that Python has read, or it has met an error
    UNFINISHED = 3  # the first lane has given up


class Tape:
    """The thread that makes it leads it, and must drop it."""

    def __init__(self) -> None:
        self._number, self._ops = next(_numbers), torch.ops.dpfast_tape

    def open(self) -> None:
        self._ops.open(self._number)

    def lead(self, given: Sequence[Tensor], device: torch.device) -> None:
        """From now on this thread's ops are written down. They may use `given`, and each other's results."""
        self._ops.lead(self._number, given, device)

    def finish(self, outputs: Sequence[Tensor]) -> tuple[int, str]:
        """A hash of the path, and why it could not be written down, if so."""
        return self._ops.finish(self._number, outputs)  # type: ignore[no-any-return]

    def follow(
        self,
        given: Sequence[Tensor],
        device: torch.device,
        arrivals: Sequence[int],
        events: Sequence[int],
        written: Sequence[int],
        trusted: Sequence[int],
    ) -> tuple[Ending, list[Tensor]]:
        """Repeat the ops as they come, on this thread's current stream.

        Args:
            given: This lane's tensors, in the order of the leader's.
            arrivals: For each of the first of those, the place in `events` after which it may be used, or -1.
            events: CUDA's handles.
            written: The places in `given` that forward writes to.
            trusted: Paths, from `finish`.
        """
        outcome, outputs = self._ops.follow(self._number, given, device, arrivals, events, written, trusted)
        return Ending(outcome), outputs

    def close(self) -> None:
        """Stop writing. If the tape is not finished, the followers give up."""
        self._ops.close(self._number)

    def drop(self) -> None:
        self._ops.drop(self._number)
