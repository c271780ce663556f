"""Random numbers: a stream of its own for each lane, and the state of every generator that forward may draw from."""

from __future__ import annotations

import contextlib
import random
import sys
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import torch

from .. import forks

_FAR = 1 << 61  # an offset in a GPU's stream of random numbers that no program reaches by drawing
_STEP = 4  # offsets are multiples of this


class _Use:
    """Stands for one `separate_streams`. If Ctrl-C keeps that from ending, its hold on a jump goes when this does."""


class _Jump:
    """A generator's stay at a far offset, which calls that overlap in time share."""

    def __init__(self, generator: torch.Generator, home: int, far: int) -> None:
        self.generator, self.home, self.far = generator, home, far
        self.uses: weakref.WeakSet[_Use] = weakref.WeakSet()


_jumps: dict[torch.device, _Jump] = {}
_jumping = forks.lock()


@contextlib.contextmanager
def separate_streams(devices: Iterable[torch.device]) -> Iterator[Callable[[], bool]]:
    """Let each GPU draw numbers of its own, although `torch.manual_seed` gives them all one seed.

    The first draws as usual. The others jump to far offsets, and come back afterwards. Those follow from every GPU's
    seed and the first one's offset: so any seeding changes them, and restoring the first alone repeats them.
    It gives a function that tells whether they have been seeded since, and so may all draw the same.
    """
    # Twins over the same state. A change to a default generator itself makes cuDNN's RNNs rebuild their dropout state.
    generators = list(map(torch.Generator.graphsafe_get_state, _default_generators(devices)))
    if len(generators) < 2:
        yield lambda: False
        return
    first, *others = generators
    start, seeds = first.get_offset(), list(map(torch.Generator.initial_seed, generators))
    use, jumps, has_one_seed = _Use(), [], len(set(seeds)) == 1
    try:
        with _jumping:
            for position, (generator, own) in enumerate(zip(others, seeds[1:], strict=True)):
                # A generator brings its own seed. Python hashes numbers modulo 2**61 - 1, so the others go in halves.
                unlike = [] if has_one_seed else [(i, *divmod(s, 1 << 32)) for i, s in enumerate(seeds) if s != own]
                jumps.append(_jump(generator, _FAR + hash((start, position, *unlike)) % _FAR // _STEP * _STEP, use))
        yield lambda: any(generator.get_offset() < _FAR for generator in others)
    finally:
        with _jumping:
            drawn = sum(_come_back(jump, use) for jump in jumps)
            if drawn and (first.initial_seed(), first.get_offset()) == (seeds[0], start):
                first.set_offset(start + _STEP)  # so that the next call gets other numbers


def _jump(generator: torch.Generator, far: int, use: _Use) -> _Jump:
    offset = generator.get_offset()
    jump = _jumps.get(generator.device) if offset >= _FAR else None  # or else it has been seeded since
    if jump is None or not jump.uses:
        jump = _jumps[generator.device] = _Jump(generator, jump.home if jump else offset, far)
        generator.set_offset(far)
    jump.uses.add(use)
    return jump


def _come_back(jump: _Jump, use: _Use) -> bool:
    """Returns whether numbers were drawn at the far offset."""
    jump.uses.discard(use)
    offset = jump.generator.get_offset()
    if not jump.uses and _jumps.get(jump.generator.device) is jump:
        if offset >= _FAR:  # or else forward has seeded it
            jump.generator.set_offset(jump.home)
        del _jumps[jump.generator.device]
    return offset >= _FAR and offset != jump.far


def is_generator(value: Any) -> bool:
    """Lanes that share one must take turns, for its seed to repeat a run."""
    if isinstance(value, (torch.Generator, random.Random)):
        return not isinstance(value, random.SystemRandom)
    numpy = sys.modules.get("numpy.random")
    return numpy is not None and isinstance(value, (numpy.Generator, numpy.RandomState))


class RandomState:
    """Where each generator stands now: the global ones of torch, Python and NumPy, these GPUs', and `others`.

    Each has a key: "torch", "python", "numpy", the GPU, or the generator itself.
    """

    HOST = frozenset({"torch", "python", "numpy"})

    def __init__(self, devices: Iterable[torch.device] = (), others: Iterable[Any] = ()) -> None:
        self._devices, self._others = [d for d in dict.fromkeys(devices) if d.type == "cuda"], list(others)
        self._generators: dict[Hashable, Any] = {"torch": torch.default_generator, "python": random}
        if "numpy.random" in sys.modules:
            self._generators["numpy"] = sys.modules["numpy.random"]
        self._generators.update(zip(self._devices, _default_generators(self._devices), strict=True))
        self._generators.update((generator, generator) for generator in self._others)
        self._states = {key: _state_of(generator) for key, generator in self._generators.items()}

    def now(self) -> RandomState:
        return RandomState(self._devices, self._others)

    def moved(self) -> set[Hashable]:
        """The keys of the generators that have been drawn from since."""
        return {key for key, state in self._states.items() if not _same(state, _state_of(self._generators[key]))}

    def has_moved(self) -> bool:
        return bool(self.moved())

    def restore(self, keys: Collection[Hashable] | None = None) -> None:
        for key in self._states if keys is None else keys:
            _set_state(self._generators[key], self._states[key])


def _default_generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    indices = [device.index for device in dict.fromkeys(devices) if device.type == "cuda"]
    if indices:
        torch.cuda.init()
    return [torch.cuda.default_generators[index] for index in indices]


def _state_of(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if not hasattr(generator, "get_state"):
        return generator.bit_generator.state
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif not hasattr(generator, "set_state"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _same(before: Any, after: Any) -> bool:
    if isinstance(before, dict):
        return all(_same(value, after[name]) for name, value in before.items())
    if isinstance(before, torch.Tensor):
        return torch.equal(before, after)
    return bool((before == after).all() if hasattr(before, "shape") else before == after)
