"""The path that forward takes, as the torch calls that it makes.

A path is kept as the set of its steps from one call to the next, so a loop is one path however often it turns. A step
also says which calls have made its operands, since a flag may choose between two tensors with no call of its own.
Checking a later call against that set costs a tenth of watching it.
"""

from __future__ import annotations

import dis
import sys
import types
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import PACKAGE
from ..inputs import changes
from ..rules import Pool
from .agreement import Agreement, Meeting, generator_of
from .journal import SET_DATA, Journal
from .stop import Abort, Stop, Unproven, user_frame

_AXES = range(-4, 5)
_HANDLERS = 3  # frames between a torch call and `site_of`: the mode, its handler, and `site_of` itself
# These only pass a call on.
_RELAYS = (torch.overrides.__file__, torch.Tensor.__len__.__code__.co_filename, changes.__file__)
_PRECALL = dis.opmap.get("PRECALL")  # in Python 3.11, warm code makes some calls from here, two words early
_LISTS = (tuple, list)
Step = tuple[Hashable, ...]


def caller() -> types.FrameType:
    """For a mode's handler: the frame that called torch."""
    frame = sys._getframe(_HANDLERS)
    while frame.f_back is not None and frame.f_code.co_filename in _RELAYS:
        frame = frame.f_back
    return frame


def site_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any], base: types.FrameType | None) -> Hashable:
    """What a handler is given, where in the user's code, and the axes and flags that decide what it does."""
    frame = user_frame(sys._getframe(_HANDLERS), base)
    flags: list[Hashable] = []
    for place, value in enumerate((*args, *kwargs.values()) if kwargs else args):
        if (cls := type(value)) is Tensor:
            continue
        if cls is bool or cls is str or cls is torch.dtype or (cls is int and value in _AXES):
            flags.append(value)
        elif cls is float:
            flags.append(value == 0)  # a rate of 0 draws no random numbers
        elif cls is slice:
            flags.append(_bounds(value))
        elif cls is torch.Size:
            flags.append(len(value))
        elif cls in _LISTS and (place or not args):
            flags.append(tuple([own if type(own) is int and own in _AXES else _bounds(own) for own in value[:8]]))
    if frame is None:
        return func, *flags
    code, at = frame.f_code, frame.f_lasti
    while not code.co_code[at]:  # a call of a Python function is made from the last of its inline caches
        at -= 2
    if code.co_code[at] == _PRECALL:
        at += 4
    return func, code.co_filename, code.co_firstlineno, at, *flags


def _bounds(index: Any) -> Hashable:
    """Which of a slice's numbers leave something out. Of any other index, whether it adds an axis or skips some."""
    if type(index) is not slice:
        return (index is None, index is ...)
    start, step = index.start, index.step
    return type(start) is int and start != 0, index.stop is None, type(step) is int and step != 1


def without_line(site: Any) -> Hashable:
    """The site of the same call, if none of the user's code is above it."""
    return site[0], *site[4:]


class Trail:
    """Turns the torch calls of one forward into steps. `given` has the tensors that are known by their place."""

    def __init__(self, given: Iterable[Any]) -> None:
        self._last: Hashable = None
        self._makers: dict[int, tuple[weakref.ref[Tensor], Hashable]] = {}
        for at, value in enumerate(given):
            self.made(value, at)

    def step(self, site: Hashable, args: Sequence[Any], kwargs: dict[str, Any]) -> Step:
        last, self._last = self._last, site
        return last, site, *map(self.maker, (*args, *kwargs.values()) if kwargs else args)

    def made(self, result: Any, site: Hashable) -> None:
        if isinstance(result, Tensor):
            self._makers[id(result)] = weakref.ref(result), site
        elif isinstance(result, _LISTS):
            for at, own in enumerate(result):
                if isinstance(own, Tensor):
                    self._makers[id(own)] = weakref.ref(own), (site, min(at, 2))

    def maker(self, value: Any) -> Hashable:
        """None for what is older than the call, and for what is no tensor."""
        if type(value) in _LISTS:
            return frozenset(map(self.maker, value))
        known = self._makers.get(id(value))
        return known[1] if known is not None and known[0]() is value else None

    def ends(self, left: Iterable[tuple[Hashable, Any]]) -> set[Step]:
        """The last steps: to the end, and to each place in which forward has left a tensor."""
        return {(self._last, None), *((place, self.maker(own)) for place, own in left if isinstance(own, Tensor))}


def is_ours(frame: types.FrameType) -> bool:
    """Whether dpfast itself made a call, as it does when a weight is first read."""
    name = frame.f_code.co_filename
    return name.startswith(PACKAGE) and not name.endswith("frames.py")


class Escort:
    """Keeps one shard in agreement with the others, and with a `trail` on the proven `steps`.

    `journal` is given to the first shard of a try that can be undone. `course` is a hash of the call's numbers, and of
    its answers so far. Once that is among the `settled` ones, the rest of the path is known, and needs no `trail`.
    """

    def __init__(
        self,
        steps: set[Step],
        trail: Trail | None,
        meetings: dict[Hashable, Meeting],
        agreement: Agreement,
        device: torch.device,
        journal: Journal | None,
        course: int,
        settled: Container[int],
    ) -> None:
        self._steps, self._meetings, self._agreement = steps, meetings, agreement
        self._device, self._journal = device, journal
        self._functions = {SET_DATA, *(site[0] for site in meetings)}  # type: ignore[index]
        self._asked = self._drawn = 0
        self.course, self._settled = course, settled
        self.trail = None if course in settled else trail
        self.leads = False  # it is the first shard, whose draws the others repeat
        self.base: types.FrameType | None = None
        self.ended: Stop | Unproven | None = None

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        trail = self.trail
        if (trail is None and func not in self._functions) or is_ours(caller()):
            return func(*args, **kwargs)
        site = site_of(func, args, kwargs, self.base)
        if trail is not None and trail.step(site, args, kwargs) not in self._steps:
            self.ended = Unproven()
            raise Abort
        result = self._agreed(func, args, kwargs, site) if func in self._functions else func(*args, **kwargs)
        if trail is not None:
            trail.made(result, site)
        return result

    def _agreed(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], site: Hashable) -> Any:
        if func == SET_DATA and self._journal is not None:
            self._journal.rebinding(args[0])
        try:
            return self._meet(self._meetings.get(site), lambda: func(*args, **kwargs))
        except (Stop, Unproven) as ended:
            self.ended = ended
            raise Abort from None

    def _meet(self, meeting: Meeting | None, run: Callable[[], Any]) -> Any:
        if meeting is None:
            return run()
        if isinstance(meeting, Pool):
            self._asked += 1
            answer = self._agreement.answer(self._asked - 1, run(), meeting)
            self.course = hash((self.course, answer))
            self.trail = None if self.course in self._settled else self.trail
            return answer
        self._drawn += 1
        generator = generator_of(meeting, self._device)
        if self.leads:
            self._agreement.lead(self._drawn - 1, generator.get_state())
            return run()
        with self._agreement.repeating(self._drawn - 1, generator):
            return run()
