"""The followers' binary. It is tied to torch's release, so it is built on this machine, once, in the background."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from .. import forks

_HERE = Path(__file__).parent
ADVICE = "Results are the same, but small steps take longer. Install a C++ compiler, and start Python again."
_BUILDING = "their binary is still being built"


class _State:
    """This process's. `lack` is None once the binary is loaded."""

    lack: str | None = "their binary has not been built yet"
    is_final = False
    may_build = not getattr(sys, "frozen", False)  # there, `sys.executable` is the user's own program
    builder: subprocess.Popen[bytes] | None = None
    lock = forks.lock()


@functools.cache
def path() -> Path:
    """Processes with the same torch and the same source share it."""
    release = f"{torch.__version__} {torch.version.git_version} {platform.machine()}"
    sources = b"".join((_HERE / name).read_bytes() for name in ("tape.cpp", "packs.h"))
    key = hashlib.sha256(release.encode() + sources).hexdigest()[:16]
    cache = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or os.path.expanduser("~/.cache/torch_extensions"), "dpfast")
    return cache / f"tape-{key}{'.dll' if os.name == 'nt' else '.so'}"


def lack(wait: bool = False) -> str | None:
    """Why there are no followers now, or None if there are. It starts the build, and waits for that only if told."""
    if os.environ.get("DPFAST_FOLLOW") == "0":
        return "DPFAST_FOLLOW is 0"
    if not _State.is_final:
        with _State.lock:
            try:
                _advance(wait)
            except (OSError, RuntimeError) as error:
                _State.lack, _State.is_final = f"their binary cannot be had: {error}", True
    return _State.lack


def is_ready() -> bool:
    """Whether the binary is loaded and wanted. It starts nothing."""
    return _State.lack is None and os.environ.get("DPFAST_FOLLOW") != "0"


def has_failed() -> bool:
    return _State.is_final and _State.lack is not None


@contextlib.contextmanager
def no_building() -> Iterator[None]:
    """For a program that must leave no process or file behind."""
    before, _State.may_build = _State.may_build, False
    try:
        yield
    finally:
        _State.may_build = before


def _advance(wait: bool) -> None:
    if _State.is_final:
        return
    if _State.builder is None and _State.may_build and not path().exists():
        _State.builder, _State.lack = _start(), _BUILDING
    if _State.builder is not None and (_State.builder.wait() if wait else _State.builder.poll()) is None:
        return
    if path().exists():
        _load()
    elif _State.builder is not None:
        _State.lack, _State.is_final = f"their binary did not build, as {path().with_suffix('.log')} shows", True


def _load() -> None:
    try:
        torch.ops.load_library(str(path()))
    except OSError:
        path().unlink()  # it is damaged, so the next process builds it anew
        raise
    _State.lack, _State.is_final = None, True


def _start() -> subprocess.Popen[bytes]:
    """It outlives a short program, and Ctrl-C does not reach it."""
    path().parent.mkdir(parents=True, exist_ok=True)
    with path().with_suffix(".log").open("wb") as log:
        command = [sys.executable, str(_HERE / "build.py"), str(path())]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
