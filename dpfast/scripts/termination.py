"""Last words on SIGTERM, with no change to what the script sees of that signal.

A handler in Python would wait for the main thread, which may hang in CUDA, and libraries such as Lightning would find
it and call it from their own. faulthandler's is in C and writes to a pipe, where a thread of ours waits. A script that
sets a handler of its own simply replaces it.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable

_PATIENCE = 3.0  # seconds, for last words that wait for a device


def on_sigterm(speak: Callable[[], None], undo: contextlib.ExitStack) -> None:
    """The process still ends by the signal."""
    if sys.platform == "win32" or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    reader, writer = os.pipe()
    blocked: dict[int, set[int | signal.Signals]] = {}

    def wait() -> None:
        if os.read(reader, 1):
            faulthandler.unregister(signal.SIGTERM)
            speaker = threading.Thread(target=speak, daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread starts once Python is shutting down
                speaker.start()
                speaker.join(_PATIENCE)
            os.kill(os.getpid(), signal.SIGTERM)
        os.close(reader)

    def stand_down() -> None:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # or this would take away the script's own handler
            faulthandler.unregister(signal.SIGTERM)

    def block() -> None:
        blocked[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked.pop(threading.get_ident()))

    def in_child() -> None:
        stand_down()
        unblock()

    # A forked child that is terminated at once must not write to its parent's pipe.
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)
    threading.Thread(target=wait, name="dpfast SIGTERM", daemon=True).start()
    faulthandler.register(signal.SIGTERM, writer, all_threads=False)
    undo.callback(os.close, writer)
    undo.callback(stand_down)
