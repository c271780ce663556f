"""Replaces a function or a class under every name that it has, and puts it back."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterable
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
