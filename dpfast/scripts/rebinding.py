"""How a patch or the sandbox changes another library, and changes it back.

A function or a class may have many names by now, and a library may not be loaded yet.
"""

from __future__ import annotations

import contextlib
import importlib.abc
import importlib.machinery
import inspect
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any


def rebind(pairs: Iterable[tuple[Any, Any]], undo: contextlib.ExitStack) -> None:
    """Puts the second of each pair for the first in every loaded module, since `from ... import` may have run."""
    pairs = list(pairs)
    _swap({id(old): new for old, new in pairs})
    undo.callback(lambda: _swap({id(new): old for old, new in pairs}))


def replace(owner: Any, name: str, value: Any, undo: contextlib.ExitStack) -> None:
    """One attribute."""
    undo.callback(setattr, owner, name, inspect.getattr_static(owner, name))
    setattr(owner, name, value)


def is_ours(module: str) -> bool:
    return module.partition(".")[0] == __name__.partition(".")[0]


def _swap(replacements: dict[int, Any]) -> None:
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType) and not is_ours(name):
            names = ModuleType.__getattribute__(module, "__dict__")  # a lazy module would load itself on `vars`
            names.update({key: replacements[id(v)] for key, v in names.copy().items() if id(v) in replacements})


class ImportHook(importlib.abc.MetaPathFinder):
    """Calls `action` with the module `name`: now if it is loaded, else right after its import, unless cancelled."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action
        if sys.modules.get(name) is None:
            sys.meta_path.insert(0, self)
        else:
            action(sys.modules[name])

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._loaded)
        return spec

    def _loaded(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            self.cancel()
            self._action(module)


class _Loader(importlib.abc.Loader):
    """Leaves the work, and its place on the module, to the real loader."""

    def __init__(self, loader: Any, then: Callable[[ModuleType], None]) -> None:
        self._loader, self._then = loader, then

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)
