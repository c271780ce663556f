"""Keeps hold of every process that a script starts, so that none outlives `check`."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import os
import signal
import struct
import sys
from pathlib import Path

_DEATH_SIGNAL, _CHILD_SUBREAPER = 1, 36  # from linux/prctl.h
_EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000  # from winnt.h


class Family:
    """On Linux: the descendants that this process gets from now on. Orphans come back to it, daemons too."""

    def __init__(self) -> None:
        _prctl(_CHILD_SUBREAPER, 1)
        self._older = set(_children()[os.getpid()])  # a shell may have left us the `tee` that takes our output

    def end(self) -> None:
        """All are stopped before any is killed, or a worker would see its parent die and run its exit handlers."""
        stopped: set[int] = set()
        while running := self._members() - stopped:
            _send(running, signal.SIGSTOP)
            stopped |= running
        while members := self._members():
            _send(members, signal.SIGKILL)
            for member in members:
                with contextlib.suppress(ChildProcessError):  # it becomes ours when its parent has died
                    os.waitpid(member, 0)

    def _members(self) -> set[int]:
        children = _children()
        found = [child for child in children[os.getpid()] if child not in self._older]
        for member in found:
            found.extend(children[member])
        return set(found)


def die_with_parent() -> None:
    """On Linux."""
    _prctl(_DEATH_SIGNAL, signal.SIGKILL)


def take_children_along() -> None:
    """On Windows, joins a job whose members are killed when this process ends."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job, this_process = ctypes.c_void_p(kernel.CreateJobObjectW(None, None)), ctypes.c_void_p(-1)
        limits = struct.pack("16xI124x", _KILL_ON_CLOSE)  # a 64-bit JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        if not (
            kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, len(limits))
            and kernel.AssignProcessToJobObject(job, this_process)
        ):
            raise ctypes.WinError(ctypes.get_last_error())


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (option, value, 0, 0, 0)))


def _children() -> dict[int, list[int]]:
    children = collections.defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            children[int(Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[1])].append(int(name))
    return children


def _send(processes: set[int], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)
