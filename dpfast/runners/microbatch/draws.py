"""The random numbers of one micro-batch, and which generators to rewind for it.

A generator that moved while forward ran may have been moved by another thread, such as a data loader's. Rewinding it
would give that thread the same numbers twice. So where there are other threads, a generator is rewound only once a
recomputation has failed without it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from ... import forks
from ...lanes.randomness import RandomState

_HOST_MOVES = "host moves"

# The host's generators belong to the whole process. Only a forward that may draw from them takes turns on this.
_host_turn = forks.lock()


class Draws:
    """`habits` lasts between a wrapper's calls. It has the keys of the generators that forward is known to use."""

    def __init__(
        self, device: torch.device, generators: Iterable[Any], habits: set[Hashable], is_new: bool, reseed: bool
    ) -> None:
        """`is_new` says that forward has not been watched yet in this mode.

        `reseed` is for cuDNN's RNN dropout, which follows the GPU's generator only after that has been restored.
        """
        self._is_new = is_new
        self._device, self._generators, self._habits, self._reseed = device, list(generators), habits, reseed

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        alone = bool(self._generators) or _HOST_MOVES in self._habits or self._is_new
        with _host_turn if alone else contextlib.nullcontext():
            self._before = RandomState([self._device], self._generators)
            if self._reseed and self._device.type == "cuda":
                self._before.restore([self._device])
            yield
            self._moved = self._before.moved()
        if self._moved & RandomState.HOST:
            self._habits.add(_HOST_MOVES)
        if not _has_other_threads():
            self.learn(self._moved)
        self.certain = (alone or not self._moved & RandomState.HOST) and self._known() == self._moved

    def choices(self) -> list[set[Hashable]]:
        """The sets of generators that may have to be rewound, the least harmful first."""
        known = self._known()
        sets = [known, known | self._moved & {self._device}, self._moved]
        return [keys for i, keys in enumerate(sets) if keys not in sets[:i]]

    def skips_device(self, keys: set[Hashable]) -> bool:
        return self._device in self._moved - keys

    def learn(self, keys: set[Hashable]) -> None:
        self._habits.update(keys.difference(self._generators))

    @contextlib.contextmanager
    def replaying(self) -> Iterator[set[Hashable]]:
        """Around all attempts. They pass this set to `rewind`, and whatever they rewind is put back."""
        # A shard that repeats the first one's draw borrows the host's generator, though it leaves it where it was.
        alone = self._moved - {self._device} or _HOST_MOVES in self._habits
        with _host_turn if alone else contextlib.nullcontext():
            now, rewound = self._before.now(), set[Hashable]()
            try:
                yield rewound
            finally:
                now.restore(rewound)

    def rewind(self, keys: set[Hashable], rewound: set[Hashable]) -> None:
        rewound.update(keys)
        self._before.restore(keys)

    def _known(self) -> set[Hashable]:
        return {key for key in self._moved if key in self._habits or key in self._generators}


def _has_other_threads() -> bool:
    """Autograd's threads appear as dummies once they have run Python."""
    names = (thread.name for thread in threading.enumerate())
    return sum(not name.startswith(("dpfast ", "Dummy-")) for name in names) > 1
