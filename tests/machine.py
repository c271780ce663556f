"""What the tests run on: real GPUs, else virtual ones, else the CPU. Import this before torch.

DPFAST_TEST_MACHINE=real|virtual|cpu forces one. With CI=true there is no falling back to the CPU.
"""

import os
import sys

from tests import vgpu

VIRTUAL_DEVICES = 8
IN_CI = os.environ.get("CI", "").lower() == "true"


def _start() -> str:
    forced = os.environ.get("DPFAST_TEST_MACHINE") or None
    if forced not in (None, "real", "virtual", "cpu"):
        raise ValueError(f"DPFAST_TEST_MACHINE is {forced!r}. Set it to real, virtual or cpu.")
    if forced == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return "cpu"
    if vgpu.installed():
        return "virtual"
    if forced == "real" or (forced is None and vgpu.real_devices()):
        return "real"
    try:
        vgpu.install(devices=VIRTUAL_DEVICES)
    except vgpu.UnavailableError as error:
        if forced or IN_CI:
            raise
        sys.stderr.write(f"Testing on CPU lanes only: {error}\n")
        return "cpu"
    return "virtual"


KIND = _start()

import torch  # noqa: E402 - the virtual GPUs must be in place first

if KIND == "real" and not torch.cuda.is_available():
    raise RuntimeError("torch sees no GPU. Install a CUDA build of torch, or set DPFAST_TEST_MACHINE=cpu.")


def lanes(count: int) -> list[torch.device]:
    """Devices for `count` lanes: distinct GPUs, shared when there are too few, and the CPU when there are none."""
    if KIND == "cpu":
        return [torch.device("cpu")] * count
    return [torch.device("cuda", lane % torch.cuda.device_count()) for lane in range(count)]
