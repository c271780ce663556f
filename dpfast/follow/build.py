"""A program that compiles `tape.cpp` into the file that its first argument names. Any others are the compiler's.

The file appears in one step, so a build that fails or is killed leaves nothing that a later one would trust.
"""

from __future__ import annotations

import importlib
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import filelock


def build(target: Path) -> None:
    with filelock.FileLock(target.with_suffix(".lock")):  # the system frees it when its holder dies
        if target.exists():
            return
        folder = target.with_suffix(".build")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # ninja's place, if no venv is active
        from torch.utils import cpp_extension

        if os.name == "nt" and not shutil.which("cl"):  # torch looks for it before it activates Visual Studio
            os.environ["PATH"] += os.pathsep + _visual_studio()

        source = str(Path(__file__).with_name("tape.cpp"))
        # Without the second, a mutex from Visual Studio 17.10 crashes an older runtime, such as Anaconda's.
        flags = ["/O2", "/D_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR"] if os.name == "nt" else ["-O2"]
        flags += ["-DNDEBUG", *sys.argv[2:]]
        cpp_extension.load(
            "tape", [source], flags, extra_ldflags=sys.argv[2:], build_directory=str(folder), is_python_module=False
        )
        shutil.copy(folder / f"tape{cpp_extension.LIB_EXT}", folder / "whole")  # Windows cannot move a loaded library
        os.replace(folder / "whole", target)
        shutil.rmtree(folder, ignore_errors=True)


def _visual_studio() -> str:
    """The folder of its compiler. setuptools, which torch has imported, provides distutils."""
    compiler = importlib.import_module("distutils.ccompiler").new_compiler()
    compiler.initialize()
    return str(Path(compiler.cc).parent)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
