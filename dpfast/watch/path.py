"""The path that forward takes, as the torch calls that it makes.

A path is kept as the set of its steps from one call to the next, so a loop is one path however often it turns.
Checking a later call against that set costs a tenth of watching it.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ..rules import Pool
from .agreement import Agreement, Meeting, generator_of
from .journal import SET_DATA, Journal
from .stop import PACKAGE, Abort, Stop, Unproven, user_frame

_AXES = range(-4, 5)
_HANDLERS = 3  # frames between a torch call and `site_of`: the mode, its handler, and `site_of` itself
_RELAYS = (torch.overrides.__file__, torch.Tensor.__len__.__code__.co_filename)  # they only pass a call on
Step = tuple[Hashable, Hashable]


def caller() -> types.FrameType:
    """For a mode's handler: the frame that called torch."""
    frame = sys._getframe(_HANDLERS)
    while frame.f_back is not None and frame.f_code.co_filename in _RELAYS:
        frame = frame.f_back
    return frame


def site_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any], base: types.FrameType | None) -> Hashable:
    """What a handler is given, where in the user's code, and the axes and flags that decide what it does."""
    frame = user_frame(sys._getframe(_HANDLERS), base)
    flags = [
        value == 0 if cls is float else value  # a rate of 0 draws no random numbers
        for value in ((*args, *kwargs.values()) if kwargs else args)
        if (cls := type(value)) is bool or cls is str or cls is float or (cls is int and value in _AXES)
    ]
    return (func, *flags) if frame is None else (func, frame.f_code.co_filename, frame.f_lineno, frame.f_lasti, *flags)


def is_ours(frame: types.FrameType) -> bool:
    """Whether dpfast itself made a call, as it does when a weight is first read."""
    name = frame.f_code.co_filename
    return name.startswith(PACKAGE) and not name.endswith("frames.py")


class Follower:
    """Keeps one shard in agreement with the others, and with `steps` on a proven path.

    `journal` is given to the first shard of a try that can be undone.
    """

    def __init__(
        self,
        steps: set[Step] | None,
        meetings: dict[Hashable, Meeting],
        agreement: Agreement,
        device: torch.device,
        journal: Journal | None,
    ) -> None:
        self._steps, self._meetings, self._agreement = steps, meetings, agreement
        self._device, self._journal = device, journal
        self._functions = {SET_DATA, *(site[0] for site in meetings)}  # type: ignore[index]
        self._asked = self._drawn = 0
        self._last: Hashable = None
        self.base: types.FrameType | None = None
        self.ended: Stop | Unproven | None = None

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (self._steps is None and func not in self._functions) or is_ours(caller()):
            return func(*args, **kwargs)
        site = site_of(func, args, kwargs, self.base)
        if self._steps is not None:
            if (self._last, site) not in self._steps:
                self.ended = Unproven()
                raise Abort
            self._last = site
        if func not in self._functions:
            return func(*args, **kwargs)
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
            return self._agreement.answer(self._asked - 1, run(), meeting)
        self._drawn += 1
        generator = generator_of(meeting, self._device)
        if self._journal is not None:
            self._agreement.lead(self._drawn - 1, generator.get_state())
            return run()
        with self._agreement.repeating(self._drawn - 1, generator):
            return run()

    def finish(self) -> None:
        if self._steps is not None and (self._last, None) not in self._steps:
            self.ended = self.ended or Unproven()
