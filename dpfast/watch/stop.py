"""Why a try on replicas ends early, and where in the user's code."""

from __future__ import annotations

import enum
import os
import sys
import types
from collections.abc import Hashable

from ..errors import INTERNAL


class Doubt(enum.Enum):
    """Why the batch may lie on the other of the first two axes."""

    LOOP = enum.auto()  # forward takes the rows one by one, as it would time steps
    TIME = enum.auto()  # one of torch's layers takes them for time steps


class Stop(Exception):
    """Replicas would differ from one device, so the call must run once.

    Attributes:
        cause: The torch call or the piece of state that is to blame, if running once can see whether it recurs.
    """

    def __init__(self, reason: str, cause: Hashable = None, other_axis: Doubt | None = None) -> None:
        super().__init__(reason)
        self.reason, self.cause, self.other_axis = reason, cause, other_axis


class Unproven(Exception):
    """The call has left what is known of its kind, and must start again. With `watch`, under the watch.

    With `is_proven` the watch has just found nothing, but has spoilt the run.
    """

    def __init__(self, watch: bool = True, is_proven: bool = False) -> None:
        super().__init__()
        self.watch, self.is_proven = watch, is_proven


class Abort(BaseException):
    """Unwinds forward. It is no Exception, so that forward does not catch it."""


def is_users(frame: types.FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(INTERNAL)


def user_frame(frame: types.FrameType | None, base: types.FrameType | None) -> types.FrameType | None:
    """From `frame` outwards, the first that is neither torch's nor ours. None if there is none before `base`."""
    while frame is not None and frame is not base:
        if not frame.f_code.co_filename.startswith(INTERNAL):
            return frame
        frame = frame.f_back
    return None


def user_line(base: types.FrameType | None = None) -> str:
    """Words such as " at model.py:12", for the end of a reason. Inside torch's own layers it names the layer."""
    frame: types.FrameType | None = sys._getframe(1)
    if (own := user_frame(frame, base)) is not None:
        return f" at {os.path.basename(own.f_code.co_filename)}:{own.f_lineno}"
    while frame is not None and frame is not base:
        if frame.f_code.co_name == "forward" and "self" in frame.f_locals:
            return f" in {type(frame.f_locals['self']).__name__}"
        frame = frame.f_back
    return ""
