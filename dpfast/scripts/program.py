"""The user's script or module, run as `python` would run it: with its own arguments, stdout and signals."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import faulthandler
import importlib.machinery
import importlib.util
import os
import re
import runpy
import signal
import sys
import threading
import types
from collections.abc import Callable, Sequence

from .options import misplaced_options

_PATIENCE = 3.0  # seconds, for a summary that waits for a device
# What people give in place of a script.
_MISTAKES = {
    r"(.*[/\\])?(python[\d.t]*(\.exe)?|torchrun)": "dpfast takes the place of that command, so leave it out.",
    r"[A-Z_][A-Z\d_]*=.*": "Set variables before the word dpfast.",
    r".*\.sh": "Edit it, and put dpfast's command where it has python.",
    r".*\.ipynb": "In a notebook, call dpfast.patch() in the first cell.",
}


class UsageError(ValueError):
    """The command line names no program, or has an option that does not suit a wrapper. One line says so."""


@dataclasses.dataclass(frozen=True)
class Program:
    """`name` is a script's path, or a module's name."""

    name: str
    arguments: Sequence[str]
    is_module: bool

    def __post_init__(self) -> None:
        if self.is_module:
            return
        is_file = os.path.isfile(self.name)
        seen = f"{self.name!r} is no Python script." if is_file else f"There is no script {self.name!r}."
        for pattern, fix in _MISTAKES.items():
            if re.fullmatch(pattern, self.name) and (not is_file or self.name.endswith((".sh", ".ipynb"))):
                raise UsageError(f"{seen} {fix}")
        if not is_file:
            raise UsageError(f"{seen} Give a Python file's path, or -m and a module.")

    def run(self, undo: contextlib.ExitStack) -> None:
        """`undo` gets what would put `sys` back. Until then the script's threads and exit handlers see their own."""
        say(*(f"dpfast: {line}" for line in misplaced_options(self.arguments)))
        undo.callback(setattr, sys, "argv", sys.argv)
        sys.argv = [self.name, *self.arguments]
        if self.is_module:
            self._find_module()
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            return
        path = os.path.abspath(self.name)
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        if not getattr(sys.flags, "safe_path", sys.flags.isolated):
            sys.path[0] = os.path.dirname(os.path.realpath(path))  # in place of the folder that python -m put there
        main = types.ModuleType("__main__")
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
        undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = main
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))

    def _find_module(self) -> None:
        """Level by level, so that only packages are imported: `-m train.py` must not run the module `train`."""
        parts = self.name.split(".")
        for depth in range(1, len(parts) + 1):
            spec = importlib.util.find_spec(".".join(parts[:depth])) if all(parts) else None
            if spec is None or (depth < len(parts) and spec.submodule_search_locations is None):
                fix = "Leave out -m." if os.path.isfile(self.name) else "Give its name as you would after python -m."
                raise UsageError(f"There is no module {self.name!r}. {fix}")
        if spec and spec.submodule_search_locations and not importlib.util.find_spec(f"{self.name}.__main__"):
            raise UsageError(f"{self.name!r} is a package with no __main__.py. Give one of its modules.")


def say(*lines: str) -> None:
    """Writes to stderr, since stdout is the script's, and even if the script has redirected or closed its streams."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write("".join(f"{line}\n" for line in lines))
        sys.stderr.flush()


def on_sigterm(speak: Callable[[], None], undo: contextlib.ExitStack) -> None:
    """Calls `speak` on SIGTERM, with no change to what the script sees of that signal. The process still ends by it.

    A handler in Python would wait for the main thread, which may hang in CUDA, and libraries such as Lightning would
    find it and call it from their own. faulthandler's is in C and writes to a pipe, where a thread of ours waits. A
    script that sets a handler of its own simply replaces it.
    """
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
