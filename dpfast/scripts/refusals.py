"""Where the kernel cannot put a script on the overlay, an audit hook refuses what would get past Python's redirects."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from typing import Any

from .overlay import WRITES, Overlay
from .redirects import locate, redirect, thread
from .writers import Writers

# For each audit event, where its arguments have each path and that path's dir_fd.
_PATHS: dict[str, tuple[tuple[int, int | None], ...]] = {
    **dict.fromkeys(("os.remove", "os.rmdir"), ((0, 1),)),
    **dict.fromkeys(("os.rename", "os.link"), ((0, 2), (1, 3))),
    **dict.fromkeys(("os.chown", "os.utime"), ((0, 3),)),
    **dict.fromkeys(("os.truncate", "os.chflags", "os.setxattr", "os.removexattr", "sqlite3.connect"), ((0, None),)),
    "os.chmod": ((0, 2),),
    "open": ((0, None),),
}
_PROGRAMS = ("subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.startfile")
_START_UP = """\
import os, sys
try:
    sys.path[:] = [{package!r}, *(folder for folder in sys.path if folder != os.path.dirname(__file__))]
    from dpfast.scripts.refusals import guard_worker
    del sys.path[0]
    guard_worker({folder!r}, {programs!r})
except BaseException:
    sys.excepthook(*sys.exc_info())
    os._exit(2)
"""


def refuse(overlay: Overlay, programs: bool) -> None:
    """For good, here and in the workers of multiprocessing. With `programs`, other programs may be started."""
    _add_hook(overlay, programs)
    start_up = os.path.join(overlay.folder, "start-up")
    os.mkdir(start_up)
    package = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    with open(os.path.join(start_up, "sitecustomize.py"), "w", encoding="utf-8") as file:
        file.write(_START_UP.format(package=package, folder=overlay.folder, programs=programs))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (start_up, os.environ.get("PYTHONPATH"))))


def guard_worker(folder: str, programs: bool) -> None:
    """A spawned worker runs the script's top level again, with whatever that writes."""
    overlay, forever = Overlay(folder), contextlib.ExitStack()
    redirect(overlay, forever)
    Writers(overlay, forever)
    _add_hook(overlay, programs)


def _add_hook(overlay: Overlay, programs: bool) -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _PROGRAMS and not programs:
            raise PermissionError(
                errno.EACCES,
                "On this system, check cannot keep another program from changing files, and so starts none. "
                "If those that the script starts are harmless, pass --trust-programs before the script's name",
            )
        if event == "open" and (thread.is_opening or not arguments[2] & WRITES):
            return
        for at, dir_fd in _PATHS.get(event, ()):
            if isinstance(arguments[at], int) and event in ("open", "os.truncate"):
                continue  # it was judged when it was opened
            folder = None if dir_fd is None or arguments[dir_fd] in (None, -1) else arguments[dir_fd]
            path = locate(arguments[at], folder, follow=event not in ("os.remove", "os.rmdir", "os.rename"))
            if overlay.protects(path) and (event != "open" or os.path.isfile(path)):
                raise PermissionError(errno.EACCES, "check leaves every existing file as it is", path)

    sys.addaudithook(hook)
    if sys.platform == "win32":  # without this function, shutil opens the files that it copies
        vars(sys.modules["_winapi"]).pop("CopyFile2", None)
