"""Puts Python's own file functions on the overlay. pathlib, shutil, logging, numpy and the like all go through them.

Where the kernel cannot hold the rest to the overlay, an audit hook refuses what would get past these functions.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import os
import pathlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..rebinding import rebind, replace
from .overlay import WRITES, Overlay, locate
from .writers import Writers

_CHANGES = ("chmod", "fchmod", "lchmod", "chown", "fchown", "lchown", "utime", "chflags", "setxattr", "removexattr")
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
    from dpfast.scripts.sandbox.redirects import guard_worker
    del sys.path[0]
    guard_worker({folder!r}, {programs!r})
except BaseException:
    sys.excepthook(*sys.exc_info())
    os._exit(2)
"""


class _Thread(threading.local):
    is_opening = False  # in `open`, which has announced a path that it will leave to `os.open`


_thread = _Thread()


class _Redirected:
    """Like the built-in that it replaces, it binds as no method, pickles by name, and is in `os.supports_fd`."""

    def __init__(self, real: Callable[..., Any], action: Callable[..., Any]) -> None:
        functools.update_wrapper(self, real)
        self._real, self._action = real, action

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._action(self._real, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._real

    def __hash__(self) -> int:
        return hash(self._real)

    def __reduce__(self) -> str:
        return self._real.__name__


def redirect(overlay: Overlay, undo: contextlib.ExitStack) -> None:
    calls = _FileCalls(overlay)
    actions: dict[str, Callable[..., Any]] = {
        **{name: getattr(calls, name) for name in ("open", "stat", "truncate", "mkdir", "symlink", "link")},
        **dict.fromkeys(("rename", "replace"), calls.rename),
        **dict.fromkeys(("remove", "unlink", "rmdir"), calls.remove),
        **dict.fromkeys(_CHANGES, calls.change),
    }
    reals = {getattr(os, name): action for name, action in actions.items() if hasattr(os, name)}
    pairs = [(real, _Redirected(real, action)) for real, action in (reals | {builtins.open: _open}).items()]
    rebind(pairs, undo)
    if sys.version_info < (3, 11):  # its pathlib keeps the functions in a class
        accessor = type(vars(pathlib)["_normal_accessor"])
        for real, stand_in in pairs:
            for name in [name for name, value in vars(accessor).items() if value is real]:
                replace(accessor, name, stand_in, undo)


def _open(
    real: Any,
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    """With an opener, the file object keeps the name that the script gave."""
    before, _thread.is_opening = _thread.is_opening, True
    try:
        opener = opener or functools.partial(os.open, mode=0o666)
        return real(file, mode, buffering, encoding, errors, newline, closefd, opener)
    finally:
        _thread.is_opening = before


class _FileCalls:
    """Each method takes the real function, and then that function's arguments."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def open(self, real: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        named = locate(path, dir_fd)
        chosen = self._overlay.open(named, flags)
        if chosen == named and not (flags & WRITES and dir_fd is not None):
            return real(path, flags, mode, dir_fd=dir_fd)
        return real(chosen, flags, mode)

    def stat(self, real: Any, path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> Any:
        try:
            return real(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
        except FileNotFoundError:
            named = locate(path, dir_fd, follow_symlinks)
            if (hidden := self._overlay.read(named)) == named:
                raise
            return real(hidden)

    def truncate(self, real: Any, path: Any, length: int) -> None:
        real(path if isinstance(path, int) else self._overlay.open(locate(path), os.O_WRONLY), length)

    def mkdir(self, real: Any, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        if self._overlay.create(locate(path, dir_fd, follow=False)):
            real(path, mode, dir_fd=dir_fd)

    def symlink(self, real: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if self._overlay.create(locate(dst, kwargs.get("dir_fd"), follow=False)):
            real(src, dst, *args, **kwargs)

    def remove(self, real: Any, path: Any, *, dir_fd: int | None = None) -> None:
        if self._overlay.remove(locate(path, dir_fd, follow=False)):
            real(path, dir_fd=dir_fd)

    def link(self, real: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        if self._overlay.link(locate(src, kwargs.get("src_dir_fd")), locate(dst, kwargs.get("dst_dir_fd"), False)):
            real(src, dst, **kwargs)

    def rename(self, real: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = locate(src, kwargs.get("src_dir_fd"), False), locate(dst, kwargs.get("dst_dir_fd"), False)
        if self._overlay.rename(source, target):
            real(src, dst, **kwargs)

    def change(self, real: Any, *args: Any, **kwargs: Any) -> None:
        """A file's mode, owner, times or attributes."""
        path = args[0] if args else kwargs.get("path", kwargs.get("fd"))
        named = [locate(path, kwargs.get("dir_fd"), follow) for follow in (True, False)]
        if self._overlay.read(named[0]) == named[0] and not any(map(self._overlay.protects, named)):
            real(*args, **kwargs)


def refuse_other_writes(overlay: Overlay, programs: bool) -> None:
    """For good, here and in the workers of multiprocessing. With `programs`, other programs may be started."""
    _add_hook(overlay, programs)
    start_up = os.path.join(overlay.folder, "start-up")
    os.mkdir(start_up)
    package = str(pathlib.Path(__file__).parents[3])  # the folder that holds dpfast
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
        if event == "open" and (_thread.is_opening or not arguments[2] & WRITES):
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
