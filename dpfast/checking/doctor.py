"""What this machine has, and whether a split works on it."""

from __future__ import annotations

import importlib.metadata
import itertools
import os
import sys
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from .. import _torch, devices, kernels
from ..errors import DpfastWarning
from ..follow import binary
from ..lanes import FREE_THREADED
from ..links import probe
from ..wrapper import FastDataParallel
from .verdict import check

_LINKS = {
    "peer": "peer access, tested with data",
    "absent": "through host memory (no peer access)",
    "corrupt": "through host memory (peer access corrupts data: turn off PCIe ACS or the IOMMU)",
}


def examine() -> Iterator[tuple[str, bool]]:
    """Lines to print, each with whether it shows a fault."""
    yield f"dpfast {_version()}, torch {torch.__version__}, CUDA {torch.version.cuda or 'not in this build'}", False
    yield from ((str(feature), False) for feature in _torch.FEATURES if feature.fault)
    working = []
    for device in devices.visible():
        try:
            free, total = torch.cuda.mem_get_info(device)
            yield (
                f"{device}: {torch.cuda.get_device_name(device)}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free",
                False,
            )
            working.append(device)
        except RuntimeError as error:
            yield f"{device}: cannot be used: {error}", True
    if not devices.visible():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        cause = "check the driver with nvidia-smi" if hidden is None else f"CUDA_VISIBLE_DEVICES is {hidden!r}"
        cause = cause if torch.version.cuda else "install a CUDA build of torch"
        yield f"no GPU is visible ({cause}), so the wrapper runs the module as it is", False
    lanes = working if len(working) > 1 else (working or [devices.CPU]) * 2
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DpfastWarning)  # the lines below say the same
            links = [(a, b, probe(a, b)) for a, b in itertools.permutations(working, 2)]
            yield from ((f"{a} -> {b}: {_LINKS[state]}", False) for a, b, state in links)
            yield f"kernels: {kernels.describe()}", False
            if len(working) > 1:
                yield _followers(), False
            model = FastDataParallel(nn.Linear(8, 4).double().to(lanes[0]), lanes, balance="even")
            result = check(model, torch.randn(2 * len(lanes) + 1, 8, dtype=torch.float64))
        yield f"trial on {', '.join(map(str, lanes))}: {result}", not result.ok
    except (RuntimeError, ValueError) as error:
        yield f"trial on {', '.join(map(str, lanes))}: failed: {error}", True
    if FREE_THREADED:  # last, since any import may turn it on
        yield f"free-threaded Python: {_gil()}", False


def _followers() -> str:
    """The first time, this waits a minute for the compiler."""
    if (lack := binary.lack(wait=True)) is None:
        return "followers: ready, so the model's Python runs once a step"
    return f"followers: none, since {lack}. {binary.ADVICE if binary.has_failed() else 'Small steps take longer.'}"


def _gil() -> str:
    if not sys._is_gil_enabled():  # type: ignore[attr-defined]
        return "the GIL is off, so the lanes' Python runs at the same time"
    if getattr(sys.flags, "gil", None):
        return "the GIL is on, because PYTHON_GIL=1 or -X gil=1 asks for it"
    return (
        "the GIL is on, because an extension asked for it. Python's RuntimeWarning names it; PYTHON_GIL=0 overrules it"
    )


def _version() -> str:
    try:
        return importlib.metadata.version("dpfast")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
