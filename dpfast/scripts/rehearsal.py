"""Makes a script under `check` wrap its model even where there is only one GPU, or none."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
from typing import Any

import torch

from .rebinding import replace

_LIBRARIES = ("site-packages", "dist-packages")


class _Several(int):
    """The true count of GPUs, but for the test by which scripts decide to wrap: `device_count() > 1`."""

    def __gt__(self, other: Any) -> bool:
        return (other == 1 and _is_written_test()) or int(self) > other

    def __ge__(self, other: Any) -> bool:
        return (other == 2 and _is_written_test()) or int(self) >= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __le__(self, other: Any) -> bool:
        return not self > other


def _is_written_test() -> bool:
    """Whether the script compares with an operator. `max(1, count)` compares too, and must not choose a count of 0."""
    frame: Any = sys._getframe()
    while frame.f_globals is globals():
        frame = frame.f_back
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "COMPARE_OP"


def pretend_several_gpus(undo: contextlib.ExitStack) -> None:
    count = torch.cuda.device_count

    @functools.wraps(count)
    def device_count() -> int:
        caller, gpus = sys._getframe(1), count()
        package = caller.f_globals.get("__name__", "").partition(".")[0]
        is_library = package in ("torch", "dpfast") or any(part in caller.f_code.co_filename for part in _LIBRARIES)
        return gpus if is_library or gpus > 1 else _Several(gpus)

    replace(torch.cuda, "device_count", device_count, undo)
