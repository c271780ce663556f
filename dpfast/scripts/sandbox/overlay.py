"""Which writes of a script under `check` really happen, and where the others go.

What the script has made is its own. Any other file is only read: a write goes to a copy in a scratch folder, and a
removal is only noted. All this is recorded in that folder, so that every process of the script sees the same.

Paths here are absolute, with their links resolved. A method for a call returns whether the real call may go ahead.
If not, it has done what stands in for the call.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import stat
import sys
import uuid
from pathlib import PurePath
from typing import Any

WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
REWRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
JOURNALS = ("-journal", "-wal", "-shm")  # SQLite applies these to the database beside them when it next opens it


def resolve(path: str, follow: bool = True) -> str:
    """With `follow` off, a link at the end of the path stands for itself."""
    folder, name = os.path.split(path.rstrip(os.sep) or path)
    if follow or name in ("", os.curdir, os.pardir):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)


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


class Overlay:
    """`folder` is the scratch folder."""

    def __init__(self, folder: str) -> None:
        self.folder = os.path.realpath(folder)

    def protects(self, path: str) -> bool:
        """Whether there is something at `path` that the script has not made."""
        if not os.path.lexists(path):
            return False
        places = path, *map(str, PurePath(path).parents)
        return self.folder not in places and not any(self._has("made", place) for place in places)

    def read(self, path: str) -> str:
        """The file that has what the script last wrote to `path`."""
        return self._entry("copy", path) if self._has("copy", path) else path

    def open(self, path: str, flags: int) -> str:
        """The file to open in place of `path`."""
        if not flags & WRITES or self._has("copy", path):
            return self.read(path)
        if not os.path.lexists(path):
            if path.endswith(JOURNALS) and self._has("copy", path.rpartition("-")[0]):
                return self.hide(path)
            self._note("made", path)
            return path
        if not _is_file(path) or not self.protects(path):
            return path
        if not self._has("gone", path):
            if flags & os.O_CREAT and flags & os.O_EXCL:
                return path  # the call fails, as it should
            self._copy(path, empty=bool(flags & os.O_TRUNC))
        return self._entry("copy", path)

    def hide(self, path: str) -> str:
        """The file to write in place of `path`, even if that is new. What the script has put there moves to it."""
        if self.folder in map(str, PurePath(path).parents):
            return path
        if not os.path.isdir(os.path.dirname(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if _is_file(path) and not self.protects(path):
            with contextlib.suppress(PermissionError):  # Windows moves no open file
                shutil.move(path, self._entry("copy", path))
        return self._entry("copy", path)

    def create(self, path: str) -> bool:
        """A folder, a symbolic link or a pipe."""
        if self._forget("gone", path):
            return False
        if not os.path.lexists(path):
            self._note("made", path)
        return True

    def remove(self, path: str) -> bool:
        had_copy = self._forget("copy", path)
        if not self.protects(path):
            return os.path.lexists(path) or not had_copy
        members = os.listdir(path) if stat.S_ISDIR(os.lstat(path).st_mode) else ()
        if not all(self._has("gone", os.path.join(path, name)) for name in members):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        self._note("gone", path)
        return False

    def link(self, source: str, target: str) -> bool:
        """A second name for a protected file would be a way to write to it, so the script gets a copy."""
        content = self.read(source)
        if not os.path.lexists(content) or (content == source and not any(map(self.protects, (source, target)))):
            if os.path.lexists(source):
                self._forget("copy", target)
                self._note("made", target)
            elif self.protects(target):  # a file with no name, or none at all
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), source)
            return True
        if _is_file(content) and source != target:
            kept = self.open(resolve(target), REWRITE) if content == source else self.hide(target)
            _copy_bytes(content, kept)
        return False

    def rename(self, source: str, target: str) -> bool:
        if self.link(source, target):
            return True
        if source != target:
            self._forget("copy", source)
            if self.protects(source):
                self._note("gone", source)
            elif _is_file(source) or os.path.islink(source):
                os.unlink(source)
        return False

    def has_made(self, path: str, since: str) -> bool:
        """Whether the script made it after the moment `since` was marked."""
        entries = self._entry("made", path), self._entry("mark", since)
        return all(map(os.path.lexists, entries)) and os.lstat(entries[0]).st_mtime >= os.lstat(entries[1]).st_mtime

    def mark(self, moment: str) -> None:
        if not self._has("mark", moment):
            self._note("mark", moment)

    def take_back(self, folder: str, since: str) -> None:
        """Removes a folder that the script has made since then, as far as it holds only what the script has made."""
        for parent, _, names in os.walk(folder, topdown=False) if self.has_made(folder, since) else ():
            with contextlib.suppress(OSError):
                for path in (os.path.join(parent, name) for name in names):
                    if self.has_made(path, since):
                        os.unlink(path)
                os.rmdir(parent)

    def _copy(self, path: str, empty: bool) -> None:
        if not empty and os.lstat(path).st_size > shutil.disk_usage(self.folder).free:
            reason = f"check lets the script write only to a copy, and {self.folder} has no room for one. Set TMPDIR"
            raise OSError(errno.ENOSPC, reason, path)
        partial = os.path.join(self.folder, uuid.uuid4().hex)  # no other process may see half a copy
        _copy_bytes(os.devnull if empty else path, partial)
        os.replace(partial, self._entry("copy", path))

    def _entry(self, kind: str, path: str) -> str:
        """It keeps the path's ending, by which some writers choose a format."""
        digest = hashlib.sha256(os.fsencode(os.path.normcase(path))).hexdigest()[:32]
        return os.path.join(self.folder, f"{kind}-{digest}{os.path.splitext(path)[1][:16]}")

    def _has(self, kind: str, path: str) -> bool:
        return os.path.lexists(self._entry(kind, path))

    def _note(self, kind: str, path: str) -> None:
        if not path.startswith(self.folder + os.sep):
            os.close(os.open(self._entry(kind, path), os.O_WRONLY | os.O_CREAT, 0o600))

    def _forget(self, kind: str, path: str) -> bool:
        if found := self._has(kind, path):
            os.unlink(self._entry(kind, path))
        return found


def _is_file(path: str) -> bool:
    """Devices, pipes and the kernel's own files hold nobody's data."""
    return os.path.lexists(path) and stat.S_ISREG(os.lstat(path).st_mode) and not path.startswith(("/proc/", "/sys/"))


def _copy_bytes(source: str, target: str) -> None:
    with open(source, "rb") as reader, open(target, "wb") as writer:
        shutil.copyfileobj(reader, writer)
