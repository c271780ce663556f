"""Compile every Triton kernel ahead of time, which needs no GPU, and print what each loads and stores with.

Each is given arguments such as a launch has, so that Triton specialises it as it would then.
"""

import json
import re
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from dpfast.kernels import triton_kernels as kernels

WORDS, ADDRESS = torch.zeros(16, dtype=torch.int64), 1 << 40
CASES = {
    "copy runs": (kernels.copy, WORDS, 1, 1, 1, kernels.WORDS[8], 16),
    "copy strided": (kernels.copy, WORDS, 5, 1 << 33, 3, kernels.WORDS[1], 1),
    "sum to float16": (kernels.sum_sources, ADDRESS + 2, (ADDRESS, 4098, ADDRESS + 4), 1, 0b10_01_00_00, 2),
    "sum to bfloat16": (kernels.sum_sources, ADDRESS, (ADDRESS,), 7, 0b10_01, 16),
    "sum floats": (kernels.sum_sources, ADDRESS, (ADDRESS,) * 3, 4096, 0b10_10_10_10, 16),
    "sum doubles": (kernels.sum_sources, ADDRESS, (ADDRESS,) * 2, 1 << 33, 0b11_11_11, 16),
    "fingerprint": (kernels.fingerprint, WORDS, 1, 1, WORDS),
    "take": (kernels.move_rows, WORDS, WORDS, WORDS, 1, 1, 1, False),
    "place": (kernels.move_rows, WORDS.byte(), WORDS.byte(), WORDS, 6, 3, 4, True),
}


def driver_for(capability):
    return types.SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps what it has compiled by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )


accesses = {}
for capability in (80, 90):
    triton.runtime.driver.set_active(driver_for(capability))
    for name, (kernel, *arguments) in CASES.items():
        compiled = kernel.warmup(*arguments, grid=(1,), num_warps=kernels.WARPS)
        assert compiled.asm["cubin"]
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        accesses[f"{name} sm_{capability}"] = sorted(set(re.findall(r"(?:ld|st)\.global\S*", compiled.asm["ptx"])))
print(json.dumps(accesses))
