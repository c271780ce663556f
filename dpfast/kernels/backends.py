"""Chooses the best backend that works: the compiled extension, then Triton, then plain torch.

Each is first run on a little real data. A binary may import and still not run, as when the driver is older than nvcc.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from .. import forks
from ..errors import warn
from . import torch_backend

_NAMES = ("cuda", "triton", "torch")  # best first
_ROWS = "rows"  # Triton's kernels for rows, which are checked apart from its others
_IF_ABSENT = {
    "dpfast._C": "dpfast was installed without its CUDA extension; reinstall it with nvcc on PATH",
    "triton": "Triton is not installed",
}

_lock = forks.lock()
_override: str | None = None  # set by use()
_faults: dict[str, str] = {}  # why a backend cannot be used
_passed: set[tuple[str, tuple[int, int]]] = set()  # a binary can hold code for one architecture and not another
_chosen: dict[tuple[torch.device, bool], ModuleType] = {}  # all that a call looks at once the choice is made


def backend() -> str:
    """Name the kernels that GPU tensors use: "cuda", "triton" or "torch". Set DPFAST_BACKEND to pick one."""
    with _lock:
        if not torch.cuda.is_available():
            return _choose(None)
        # A device that is in use already, if there is one: the check would take memory on any other.
        return _choose(next((own.index for own, _ in list(_chosen) if own.type == "cuda"), torch.cuda.current_device()))


def describe() -> str:
    """Say which backend is in use, and why no better one is."""
    name = backend()
    if _requested():
        return f"{name} (chosen by {_requester()})"
    if not torch.cuda.is_available():
        return f"{name} (there is no GPU)"
    reasons = [f"not {better}: {_faults.get(better) or _why_not_triton()}" for better in _NAMES[: _NAMES.index(name)]]
    return f"{name} ({'. '.join(reasons) or 'the compiled extension passed its self-check'})"


@contextlib.contextmanager
def use(name: str) -> Iterator[None]:
    """Run on one backend, in every thread, inside a `with` block. For tests and benchmarks."""
    previous = _override
    try:
        _set_override(name)
        backend()
        yield
    finally:
        _set_override(previous)


def backend_for(device: torch.device, rows: bool = False) -> ModuleType:
    """The module whose functions serve a device. With `rows`, for taking and placing those."""
    return _chosen.get((device, rows)) or _remember(device, rows)


def extension_for(device: torch.device) -> ModuleType | None:
    """`dpfast._C`, if its kernels serve this device."""
    return getattr(backend_for(device), "extension", None)


def hashes_quickly(device: torch.device) -> bool:
    """Whether a fingerprint is one pass over the memory. In plain torch it costs more than sending the bytes."""
    return backend_for(device) is not torch_backend


def choice() -> tuple[str | None, int]:
    """Changes whenever the backend of some device may have."""
    return _override, len(_faults)


def _set_override(name: str | None) -> None:
    global _override
    with _lock:
        _override = name
        _chosen.clear()


def _requested() -> str | None:
    return _override if _override is not None else os.environ.get("DPFAST_BACKEND") or None


def _requester() -> str:
    return "dpfast.kernels.use" if _override is not None else "DPFAST_BACKEND"


def _remember(device: torch.device, rows: bool) -> ModuleType:
    if device.type != "cuda":
        return _chosen.setdefault((device, rows), torch_backend)
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():  # a self-check syncs, which would break the capture
            return torch_backend
    with _lock:
        name = _choose(device.index)
        if rows and name != "torch":
            name = _ROWS if (name == "triton" or _has_gil()) and _works(_ROWS, device.index, warns=False) else "torch"
        return _chosen.setdefault((device, rows), _module(name))


def _choose(index: int | None) -> str:
    name = _requested()
    if name is None:
        names = (name for name in _NAMES if name != "triton" or not _why_not_triton())
        return "torch" if index is None else next(name for name in names if _works(name, index, warns=True))
    if name not in _NAMES:
        raise ValueError(f'{_requester()} asks for the backend {name!r}. Choose "cuda", "triton" or "torch".')
    if name != "torch" and (index is None or not _works(name, index, warns=False)):
        reason = "there is no GPU" if index is None else _faults[name]
        raise RuntimeError(f'{_requester()} asks for the backend {name!r}, but {reason}. "torch" works everywhere.')
    return name


def _why_not_triton() -> str | None:
    """Unless it is asked for. Its interpreter runs on the host, where following a GPU's addresses would crash."""
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "on", "true", "y", "yes"):
        return "TRITON_INTERPRET is set"
    return None if _has_gil() else "importing it would turn the GIL on"


def _has_gil() -> bool:
    return getattr(sys, "_is_gil_enabled", lambda: True)()


def _works(name: str, index: int, *, warns: bool) -> bool:
    if name == "torch":
        return True
    key = name, torch.cuda.get_device_capability(index)
    if name in _faults or key in _passed:
        return name not in _faults
    try:
        self_check(_module(name), torch.device("cuda", index), rows=name == _ROWS)
    except torch.OutOfMemoryError:
        raise  # says nothing about the backend
    except Exception as error:  # noqa: BLE001 - drivers, loaders and Triton's compiler fail in ways of their own
        if isinstance(error, ModuleNotFoundError) and error.name in _IF_ABSENT:
            _faults[name] = _IF_ABSENT[error.name]
            return False
        _faults[name] = f"its self-check failed on cuda:{index} ({type(error).__name__}: {error})"
        _chosen.clear()
        if warns:
            warn(
                f"The {name} backend is not used, because {_faults[name]}. Results are the same without it, but "
                "slower. Run `python -m dpfast doctor` for details, or set DPFAST_BACKEND=torch to skip the check."
            )
        return False
    _passed.add(key)
    return True


def _module(name: str) -> ModuleType:
    return importlib.import_module(f".{'triton' if name == _ROWS else name}_backend", __package__)


def self_check(module: ModuleType, device: torch.device, rows: bool = False) -> None:
    """Raise unless a backend gives torch's results on `device`. It waits for the current stream, once."""
    with torch.no_grad():
        expected, actual = _samples(torch_backend, device, rows), _samples(module, device, rows)
        agree = torch.stack([(actual[name] == expected[name]).all() for name in actual]).tolist()
    wrong = [name for name, right in zip(actual, agree, strict=True) if not right]
    if wrong:
        raise RuntimeError(f"wrong results from {', '.join(wrong)}")


def _samples(module: ModuleType, device: torch.device, rows: bool) -> dict[str, Tensor]:
    data = torch.arange(1, 36, dtype=torch.float32, device=device).view(5, 7)
    if rows:
        return {"take_rows": module.take_rows(data, torch.arange(4, 0, -2, device=device))}
    results = {name: torch.zeros_like(data) for name in ("copy", "pack", "sum")}
    module.copy([results["copy"][:, :5]], [data[:, 2:].t()], False)
    module.pack(results["pack"], [data[1], data[3:]], [0, 48], False, False)
    module.sum_into(results["sum"], [data, data.half()], False)
    return results | {"fingerprint": module.fingerprint([data, data[1]])}
