"""Puts Python's own file functions on the overlay. pathlib, shutil, logging, numpy and the like all go through them."""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import pathlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from .overlay import WRITES, Overlay, resolve
from .rebinding import rebind, replace

_CHANGES = ("chmod", "fchmod", "lchmod", "chown", "fchown", "lchown", "utime", "chflags", "setxattr", "removexattr")


class _Thread(threading.local):
    is_opening = False  # in `open`, which has announced a path that it will leave to `os.open`


thread = _Thread()


class _StandIn:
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
    calls = _Calls(overlay)
    actions: dict[str, Callable[..., Any]] = {
        **{name: getattr(calls, name) for name in ("open", "stat", "truncate", "mkdir", "symlink", "link")},
        **dict.fromkeys(("rename", "replace"), calls.rename),
        **dict.fromkeys(("remove", "unlink", "rmdir"), calls.remove),
        **dict.fromkeys(_CHANGES, calls.change),
    }
    reals = {getattr(os, name): action for name, action in actions.items() if hasattr(os, name)}
    pairs = [(real, _StandIn(real, action)) for real, action in (reals | {builtins.open: _open}).items()]
    rebind(pairs, undo)
    if sys.version_info < (3, 11):  # its pathlib keeps the functions in a class
        accessor = type(vars(pathlib)["_normal_accessor"])
        for real, stand_in in pairs:
            for name in [name for name, value in vars(accessor).items() if value is real]:
                replace(accessor, name, stand_in, undo)


def locate(path: Any, dir_fd: int | None = None, follow: bool = True) -> str:
    """What the overlay calls the file that these arguments of an `os` function name."""
    if isinstance(path, int):
        return _named_by(path)
    name = os.fsdecode(path)
    return resolve(name if dir_fd is None else os.path.join(_named_by(dir_fd), name), follow)


def _named_by(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    if sys.platform == "win32":
        return ""  # it has no dir_fd, and changes a file only through a descriptor that is open for writing
    return resolve(f"/proc/self/fd/{descriptor}")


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
    before, thread.is_opening = thread.is_opening, True
    try:
        opener = opener or functools.partial(os.open, mode=0o666)
        return real(file, mode, buffering, encoding, errors, newline, closefd, opener)
    finally:
        thread.is_opening = before


class _Calls:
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
