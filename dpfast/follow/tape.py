"""One call's tape of ops. `tape.cpp` has the mechanism."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch

_numbers = itertools.count()


class Ending(enum.IntEnum):
    """How a follower has ended. Unless it is `TRUSTED`, what it has written or drawn has been put back."""

    TRUSTED = 0
    UNTRIED = 1  # it has reached the end, of a path on which no follower has matched Python yet
    DIFFERS = 2  # in a shape or in a number that Python has read, or it has met an error
    UNFINISHED = 3  # the first lane has given up


class Seat(NamedTuple):
    """What a follower works with. The tensors are in the order of the leader's, and the events are CUDA's handles."""

    weights: Sequence[Tensor]
    inputs: Sequence[Tensor]
    device: torch.device
    stream_id: int
    arrivals: Sequence[int] = ()  # for each weight, the place in `events` after which it may be used, or -1
    events: Sequence[int] = ()
    packed: Sequence[int] = ()  # for each inbox, the event to record once the lane's gradients are in it


class Tape:
    """The thread that makes it leads it, and must drop it."""

    def __init__(self) -> None:
        self._number, self._ops = next(_numbers), torch.ops.dpfast_tape

    def open(
        self, written: Sequence[int], trusted: Sequence[int], inboxes: Sequence[Tensor], tokens: Sequence[Tensor]
    ) -> None:
        """Say what all followers share.

        Args:
            written: The places of the weights that forward writes to.
            trusted: Paths, from `finish`.
            inboxes: Where each group's gradients go.
            tokens: What the nodes that put them there hang on.
        """
        self._ops.open(self._number, written, trusted, inboxes, tokens)

    def lead(
        self,
        weights: Sequence[Tensor],
        inputs: Sequence[Tensor],
        device: torch.device,
        packed: Sequence[int] = (),
        aliases: Sequence[Tensor] = (),
    ) -> None:
        """From now on this thread's ops are written down. They may use these tensors, and each other's results.

        With `packed`, as in a `Seat`, the weights are the user's own. Each op then gets an alias in their place, whose
        gradient goes to an inbox. Or else the caller has made such `aliases` already.
        """
        with _torch.no_subclass_function():
            self._ops.lead(self._number, weights, inputs, device, packed, aliases)

    def finish(self, outputs: Sequence[Tensor]) -> tuple[int, str]:
        """A hash of the path, and why it could not be written down, if so."""
        with _torch.no_subclass_function():
            return self._ops.finish(self._number, outputs)  # type: ignore[no-any-return]

    def follow(self, seat: Seat) -> tuple[int, list[Tensor]]:
        """Repeat the ops as they come, on any thread. The result has an `Ending`, and the outputs."""
        return self._ops.follow(self._number, *seat)  # type: ignore[no-any-return]

    def close(self) -> None:
        """Stop writing. If the tape is not finished, the followers give up."""
        self._ops.close(self._number)

    def drop(self) -> None:
        self._ops.drop(self._number)
