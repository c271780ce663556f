"""The warning category, and how an error gains context and lets go of memory without losing its type."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
import warnings

import torch

PACKAGE, TORCH = os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep
INTERNAL = (PACKAGE, TORCH)  # the folders whose lines are not the user's


class DpfastWarning(UserWarning):
    """The category of every warning from dpfast, for use with `warnings.filterwarnings`."""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in dpfast or torch the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(INTERNAL):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DpfastWarning, stacklevel=level)


def annotate(error: BaseException, note: str) -> None:
    """Add `note` to what `error` prints. Arguments that are data, such as a KeyError's key, stay as they are."""
    plain = type(error).__str__ is BaseException.__str__ and len(error.args) <= 1
    if plain and all(isinstance(argument, str) for argument in error.args):
        error.args = ("\n".join((*error.args, note)),)
    else:
        error.__notes__ = [*getattr(error, "__notes__", ()), note]


def free_frames(error: BaseException | None) -> None:
    """A notebook keeps its last traceback, whose frames would keep every lane's weights and activations."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for caller in {frame.f_back for frame in frames}:  # a lane's error was caught below frames that have ended
            with contextlib.suppress(RuntimeError):  # raised by the first one that is still running
                while caller is not None:
                    caller.clear()
                    caller = caller.f_back
        error = error.__cause__ or error.__context__
