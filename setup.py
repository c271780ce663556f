"""Build dpfast._C with nvcc and ninja. It needs neither torch nor a GPU, and the package installs without it.

DPFAST_BUILD_CUDA=0 skips the extension and =1 insists on it. TORCH_CUDA_ARCH_LIST names the architectures.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

WINDOWS = sys.platform == "win32"
SOURCES = sorted(path.as_posix() for path in Path("csrc").iterdir() if path.suffix in (".cu", ".cpp"))
HEADERS = sorted(path.as_posix() for path in Path("csrc").iterdir() if path.suffix in (".cuh", ".h"))


def find_nvcc() -> str:
    """Find nvcc where CUDA_HOME or CUDA_PATH says, or else on PATH or in the usual place."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [os.path.join(home, "bin")] if home else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(places))
    if nvcc is None:
        raise CompileError(f"there is no nvcc in {places[0] if home else 'PATH'}; set CUDA_HOME to a CUDA toolkit")
    return nvcc


def architecture_flags() -> list[str]:
    """Never ask the local GPU: the machine that builds is often not the one that runs."""
    flags = []
    for name in os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", name)
        if match is None:  # a family such as "Ampere", which the default covers
            return ["-arch=all-major"]
        number = match[1] + match[2]
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if match[3]:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags or ["-arch=all-major"]


def command_line(*words: str) -> str:
    return (subprocess.list2cmdline(words) if WINDOWS else shlex.join(words)).replace("$", "$$")


class BuildWithNvcc(build_ext):
    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name)).resolve()
        target.unlink(missing_ok=True)  # a failed build must not ship the one before it
        try:
            directory = Path(self.build_temp).resolve()
            directory.mkdir(parents=True, exist_ok=True)
            target.parent.mkdir(parents=True, exist_ok=True)
            self.write_rules(directory / "build.ninja", find_nvcc(), target.name)
            jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
            subprocess.run([sys.executable, "-m", "ninja", "-C", str(directory), *jobs], check=True)
            shutil.copy(directory / target.name, target)
        except (CompileError, ImportError, OSError, subprocess.CalledProcessError) as error:
            # setuptools turns a CompileError into a warning when the extension is optional.
            raise CompileError(f"{error}. Without its CUDA extension, dpfast runs on Triton or torch ops.") from error

    def write_rules(self, path: Path, nvcc: str, library: str) -> None:
        import pybind11
        from ninja import ninja_syntax

        common = [nvcc, *architecture_flags()]
        if WINDOWS:
            self.compiler.initialize()  # finds Visual Studio, which is on PATH only in a developer prompt
            common += ["-ccbin", self.compiler.cc, "-Xcompiler=/MD,/EHsc"]
            # Or else a mutex from Visual Studio 17.10 crashes an older runtime, such as Anaconda's.
            common += ["-D_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR"]
            if sysconfig.get_config_var("Py_GIL_DISABLED"):
                common += ["-DPy_GIL_DISABLED=1"]  # both kinds of Python share their headers here
            linking = [f"-L{Path(sys.base_prefix, 'libs')}"]
        else:
            common += ["-Xcompiler=-fPIC,-fvisibility=hidden"]
            linking = ["-Xlinker=--exclude-libs=ALL"]  # our cudart and torch's must not see each other
        includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        headers = [str(Path(header).resolve()) for header in HEADERS]
        with path.open("w", encoding="utf-8") as file:
            rules = ninja_syntax.Writer(file)
            rules.rule("compile", command_line(*common, "-std=c++17", "-O3", *includes) + " -c $in -o $out")
            rules.rule("link", command_line(*common, "-shared", "-cudart=static", *linking) + " $in -o $out")
            objects = [Path(source).stem + (".obj" if WINDOWS else ".o") for source in SOURCES]
            for source, output in zip(SOURCES, objects, strict=True):
                rules.build(output, "compile", str(Path(source).resolve()), implicit=headers)
            rules.build(library, "link", objects)


def extensions() -> list[Extension]:
    choice = os.environ.get("DPFAST_BUILD_CUDA", "")
    if choice not in ("", "0", "1"):
        raise SystemExit(f"DPFAST_BUILD_CUDA is {choice!r}. Set it to 0 to skip the extension, or 1 to insist on it.")
    return [] if choice == "0" else [Extension("dpfast._C", SOURCES, depends=HEADERS, optional=choice != "1")]


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildWithNvcc})
