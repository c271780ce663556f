"""Why a call is not replayed."""

from __future__ import annotations

import os
import traceback

import torch

_INTERNAL = (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__))
_REMOVE = "Remove that cause, or drop the option."


class Refusal(Exception):
    """`reason` ends the sentence "The module runs eagerly because". Each `cause` gives one warning."""

    def __init__(self, reason: str, fix: str = _REMOVE, cause: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.fix, self.cause = reason, fix, cause or reason


def writing(name: str) -> Refusal:
    fix = "Keep such state in a buffer and write it in place, or return it."
    return Refusal(f"it changes {name}, which a replay would not do again", fix, name)


def refusal_for(error: Exception) -> Refusal:
    """A new object, since the frames of one that was raised hold the failed capture's memory."""
    if isinstance(error, Refusal):
        return Refusal(error.reason, error.fix, error.cause)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_internal(frame.filename)]
    place = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    text = str(error).partition("\n")[0]
    fix = "A capture cannot wait for the GPU, as .item() and nonzero() do, or copy from the CPU. Avoid those."
    if isinstance(error, torch.OutOfMemoryError):
        text, fix = "out of memory", "A capture keeps all its activations until backward ends. Use a smaller batch."
    return Refusal(f"capturing it failed{place} ({type(error).__name__}: {text})", fix, "capture")


def _is_internal(path: str) -> bool:
    return path.startswith(tuple(root + os.sep for root in _INTERNAL)) or path.endswith("contextlib.py")
