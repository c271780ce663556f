"""Puts on the overlay the functions that hand a path to C++ or Rust, where Python's file functions never see it."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import urllib.parse
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from ..rebinding import ImportHook, rebind, replace
from .overlay import JOURNALS, REWRITE, Overlay, locate

_Divert = Callable[[str, Any], str]  # from a path and the argument after it, to the path that is used


class _Writer(NamedTuple):
    module: str
    name: str
    position: int  # of the path
    keywords: tuple[str, ...]  # of the path, and of the argument after it if that tells whether the file is written
    kind: str


_WRITERS = (
    _Writer("torch", "save", 1, ("f",), "checkpoint"),
    _Writer("torch.jit", "save", 1, ("f",), "weights"),
    _Writer("torch", "ScriptModule.save", 1, ("filename",), "weights"),
    _Writer("torch.jit", "ScriptFunction.save", 1, ("filename",), "weights"),
    _Writer("torch.jit", "save_jit_module_to_flatbuffer", 1, ("f",), "weights"),
    _Writer("torch.export", "save", 1, ("f",), "weights"),
    _Writer("torch.package", "PackageExporter.__init__", 1, ("f",), "weights"),
    _Writer("safetensors", "serialize_file", 1, ("filename",), "weights"),
    _Writer("torch", "from_file", 0, ("filename", "shared"), "mapping"),
    _Writer("torch", "UntypedStorage.from_file", 0, ("filename", "shared"), "mapping"),
    _Writer("torch.autograd.profiler", "profile.export_chrome_trace", 1, ("path",), "output"),
    _Writer("cv2", "imwrite", 0, ("filename",), "output"),
    _Writer("h5py", "File.__init__", 1, ("name", "mode"), "hdf5"),
    _Writer("sqlite3", "connect", 0, ("database",), "database"),
)


class Writers:
    """`has_begun` says whether training has. `withheld` is told of each path to which weights were not saved."""

    def __init__(
        self,
        overlay: Overlay,
        undo: contextlib.ExitStack,
        has_begun: Callable[[], bool] = bool,
        withheld: Callable[[str], Any] = str,
    ) -> None:
        self._overlay, self._undo, self._has_begun, self._withheld = overlay, undo, has_begun, withheld
        for writer in _WRITERS:
            undo.callback(ImportHook(writer.module, functools.partial(self._wrap, writer)).cancel)

    def _wrap(self, writer: _Writer, module: ModuleType) -> None:
        holder, _, name = writer.name.rpartition(".")
        owner = getattr(module, holder, None) if holder else module
        if (real := getattr(owner, name, None)) is None:  # a script's own module may have a library's name
            return
        divert: _Divert = getattr(self, f"_{writer.kind}")

        @functools.wraps(real)
        def diverted(*args: Any, **kwargs: Any) -> Any:
            at = writer.position
            path, extra = [*args[at:], *(kwargs.get(key) for key in writer.keywords[len(args[at:]) :]), None][:2]
            if isinstance(path, (str, bytes, os.PathLike)):
                chosen = divert(os.fsdecode(path), extra)
                if len(args) > at:
                    return real(*args[:at], chosen, *args[at + 1 :], **kwargs)
                return real(*args, **kwargs | {writer.keywords[0]: chosen})
            result = real(*args, **kwargs)
            if writer.kind == "checkpoint" and isinstance(file := getattr(path, "name", 0), str) and self._has_begun():
                self._checkpoint(file, None)  # takes back the file that the script has opened for it
            return result

        if holder:
            replace(owner, name, diverted if writer.position else staticmethod(diverted), self._undo)
        else:
            rebind([(real, diverted)], self._undo)

    def _checkpoint(self, path: str, _: Any) -> str:
        """Not even a new file is made: the real run might resume from it."""
        hidden = self._overlay.hide(named := locate(path))
        if hidden != named:
            self._withheld(path)
        return hidden

    def _weights(self, path: str, extra: Any) -> str:
        """Their readers are native too, so a file that is converted before training must really be there."""
        return (self._checkpoint if self._has_begun() else self._output)(path, extra)

    def _output(self, path: str, _: Any) -> str:
        return self._overlay.open(locate(path), REWRITE)

    def _mapping(self, path: str, shared: Any) -> str:
        return self._overlay.open(locate(path), os.O_RDWR if shared else os.O_RDONLY)

    def _hdf5(self, path: str, mode: Any) -> str:
        return self._overlay.open(
            locate(path), {None: os.O_RDONLY, "r": os.O_RDONLY, "w": REWRITE}.get(mode, os.O_RDWR)
        )

    def _database(self, name: str, _: Any) -> str:
        uri = urllib.parse.urlsplit(name) if name.startswith("file:") else None
        path = name if uri is None else urllib.parse.unquote(uri.path).removeprefix("/" if os.name == "nt" else "")
        if path in ("", ":memory:") or (uri is not None and ("mode=ro" in uri.query or "mode=memory" in uri.query)):
            return name
        path = locate(path)
        is_first, chosen = self._overlay.read(path) == path, self._overlay.open(path, os.O_RDWR)
        if chosen == path:
            return name
        for ending in JOURNALS if is_first else ():
            if os.path.exists(path + ending):
                shutil.copyfile(path + ending, chosen + ending)
        return chosen if uri is None else f"file:{urllib.parse.quote(chosen)}?{uri.query}"
