"""Make imports fit the virtual GPUs, so that programs run on them unchanged."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder


class Finder:
    """Gives any copy of dpfast the host build of its kernels, and moves torchvision's ops to their CPU kernels."""

    def __init__(self, extension: str, replace_kernels: Callable[[str], None]) -> None:
        self._extension = extension
        self._replace_kernels = replace_kernels

    def find_spec(self, name, path=None, target=None) -> ModuleSpec | None:
        if name == "dpfast._C":
            return importlib.util.spec_from_file_location(name, self._extension)
        if name != "torchvision.extension":  # the module that loads torchvision's library
            return None
        spec = PathFinder.find_spec(name, path, target)
        execute = spec.loader.exec_module

        def execute_and_replace(module):
            execute(module)
            self._replace_kernels("torchvision")

        spec.loader.exec_module = execute_and_replace
        return spec
