"""Runs `check` in a child process, which is killed once it has its verdict.

So the script runs no `finally` block and no exit handler, and however it dies, somebody is left to say so.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import socket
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

from . import family, syscalls
from .overlay import Overlay
from .refusals import refuse
from .watching import say

UNCHECKED = 2
_FORKS = sys.platform == "linux"
_CHILD = "DPFAST_CHECK_CHILD"  # for one that starts afresh: 1 if its system calls are served or else 0, and the folder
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
    members, (ours, theirs) = family.Family(), socket.socketpair()
    has_cuda = torch.cuda.is_initialized()  # by a launcher such as a profiler, and CUDA does not survive a fork
    say()  # or both processes would write what is buffered
    if not (child := os.fork()):
        ours.close()
        _be_child(work, overlay, programs, lambda: _settle(theirs, overlay, afresh=has_cuda))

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
        family.take_children_along()
        if not is_served():
            refuse(overlay, programs)
        work(Sandbox(overlay, leave))
    except BaseException:  # noqa: BLE001 - nothing may return into the parent's code
        traceback.print_exc()
    finally:
        os._exit(UNCHECKED)


def _settle(parent: socket.socket, overlay: Overlay, afresh: bool) -> bool:
    """In a forked child. Returns whether the parent answers its system calls."""
    family.die_with_parent()
    with parent:
        listener = syscalls.hold_up() if parent.recv(1)[0] else None
        if listener is not None:
            socket.send_fds(parent, [b"\0"], [listener])
            os.close(listener)
    if afresh:
        told = f"{listener is not None:d}{overlay.folder}"
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_CHILD: told})
    return listener is not None
