"""The user's script or module, run as `python` would run it."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types
from collections.abc import Sequence


class UsageError(ValueError):
    """The command line names no program, or has an option that does not suit a wrapper. One line says so."""


@dataclasses.dataclass(frozen=True)
class Program:
    """`name` is a script's path, or a module's name."""

    name: str
    arguments: Sequence[str]
    is_module: bool

    def __post_init__(self) -> None:
        if not self.is_module and not os.path.isfile(self.name):
            raise UsageError(f"There is no script {self.name!r}. Give a Python file's path, or -m and a module.")

    def run(self, undo: contextlib.ExitStack) -> None:
        """`undo` gets what would put `sys` back. Until then the script's threads and exit handlers see their own."""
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
