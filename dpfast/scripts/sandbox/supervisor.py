"""Runs `check` in a child process, which is killed with all its descendants once it has its verdict.

So the script runs no `finally` block and no exit handler, and however it dies, somebody is left to say so.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import dataclasses
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import torch

from ..program import say
from . import syscalls
from .overlay import Overlay
from .redirects import refuse_other_writes

UNCHECKED = 2
_FORKS = sys.platform == "linux"
_CHILD = "DPFAST_CHECK_CHILD"  # for one that starts afresh: 1 if its system calls are served or else 0, and the folder
_DEATH_SIGNAL, _CHILD_SUBREAPER = 1, 36  # from linux/prctl.h
_EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000  # from winnt.h
_Poll = Callable[[], int | None]  # the child's exit code, once it has one


@dataclasses.dataclass(frozen=True)
class Sandbox:
    """Where a script is checked. `leave` ends the script with an exit status."""

    overlay: Overlay
    leave: Callable[[int], NoReturn]


def supervise(work: Callable[[Sandbox], object], argv: Sequence[str], programs: bool) -> int:
    """`argv` is the command line that leads here. `programs` lets the script start programs that cannot be guarded."""
    if told := os.environ.pop(_CHILD, None):
        _be_child(work, Overlay(told[1:]), programs, lambda: told[0] == "1")
    with tempfile.TemporaryDirectory(prefix="dpfast-", ignore_cleanup_errors=True) as folder:
        overlay, result, signals = Overlay(folder), Path(folder, "status"), []
        with _forked(work, overlay, programs) if _FORKS else _spawned(argv, overlay) as poll:
            for number in (getattr(signal, name, signal.SIGTERM) for name in ("SIGINT", "SIGTERM", "SIGHUP")):
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, lambda number, _: signals.append(number))
            while (code := poll()) is None and not signals and not result.exists():
                time.sleep(0.02)
        if result.exists():
            return int(result.read_text())
    if signals:
        say("The check was interrupted.")
    elif code is not None and code < 0:
        say(f"The script was killed by signal {-code} ({signal.strsignal(-code)}). The check is incomplete.")
    else:
        say(f"The script ended its own process, with code {code}. The check is incomplete.")
    return UNCHECKED


@contextlib.contextmanager
def _forked(work: Callable[[Sandbox], object], overlay: Overlay, programs: bool) -> Iterator[_Poll]:
    members, (ours, theirs) = _Descendants(), socket.socketpair()
    has_cuda = torch.cuda.is_initialized()  # by a launcher such as a profiler, and CUDA does not survive a fork
    say()  # or both processes would write what is buffered
    if not (child := os.fork()):
        ours.close()
        _be_child(work, overlay, programs, lambda: _prepare_child(theirs, overlay, afresh=has_cuda))

    def poll() -> int | None:
        ended, status = os.waitpid(child, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if ended else None

    try:
        theirs.close()
        with ours:
            ours.sendall(bytes([syscalls.can_serve(child)]))
            for listener in socket.recv_fds(ours, 1, 1)[1]:
                threading.Thread(target=syscalls.serve, args=(listener, overlay), daemon=True).start()
        yield poll
    finally:
        members.end()


@contextlib.contextmanager
def _spawned(argv: Sequence[str], overlay: Overlay) -> Iterator[_Poll]:
    words, environment = [sys.executable, "-m", "dpfast", *argv], os.environ | {_CHILD: f"0{overlay.folder}"}
    with subprocess.Popen(words, env=environment, start_new_session=True) as child:
        try:
            yield child.poll
        finally:
            if sys.platform == "win32":
                child.kill()
            else:
                with contextlib.suppress(ProcessLookupError, PermissionError):  # none is left
                    os.killpg(child.pid, signal.SIGKILL)


def _be_child(
    work: Callable[[Sandbox], object], overlay: Overlay, programs: bool, is_served: Callable[[], bool]
) -> NoReturn:
    def leave(status: int) -> NoReturn:
        partial = Path(overlay.folder, f"status-{os.getpid()}")
        partial.write_text(str(status))
        partial.replace(partial.with_name("status"))
        while True:
            with contextlib.suppress(BaseException):  # from a signal handler of the script's
                time.sleep(60)
                os._exit(status)

    try:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # KeyboardInterrupt would run `finally` blocks
        _take_children_along()
        if not is_served():
            refuse_other_writes(overlay, programs)
        work(Sandbox(overlay, leave))
    except BaseException:  # noqa: BLE001 - nothing may return into the parent's code
        traceback.print_exc()
    finally:
        os._exit(UNCHECKED)


def _prepare_child(parent: socket.socket, overlay: Overlay, afresh: bool) -> bool:
    """In a forked child. Returns whether the parent answers its system calls."""
    _prctl(_DEATH_SIGNAL, signal.SIGKILL)
    with parent:
        listener = syscalls.install_filter() if parent.recv(1)[0] else None
        if listener is not None:
            socket.send_fds(parent, [b"\0"], [listener])
            os.close(listener)
    if afresh:
        told = f"{listener is not None:d}{overlay.folder}"
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_CHILD: told})
    return listener is not None


class _Descendants:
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


def _take_children_along() -> None:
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
