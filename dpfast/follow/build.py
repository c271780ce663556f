"""A program that compiles `tape.cpp` into the file that its first argument names. Any others are the compiler's.

The file appears in one step, so a build that fails or is killed leaves nothing that a later one would trust.
"""

from __future__ import annotations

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

        source = str(Path(__file__).with_name("tape.cpp"))
        flags = ["/O2" if os.name == "nt" else "-O2", "-DNDEBUG", *sys.argv[2:]]
        cpp_extension.load(
            "tape", [source], flags, extra_ldflags=sys.argv[2:], build_directory=str(folder), is_python_module=False
        )
        shutil.copy(folder / f"tape{cpp_extension.LIB_EXT}", folder / "whole")  # Windows cannot move a loaded library
        os.replace(folder / "whole", target)
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
