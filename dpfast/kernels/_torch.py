"""Private torch calls. Their public forms build Python objects, which costs more than a small launch does."""

from __future__ import annotations

from collections.abc import Callable

import torch


def launch_on(index: int, function: Callable[..., None], arguments: tuple[object, ...], max_blocks: int) -> None:
    """Call `function(*arguments, stream, max_blocks)` with device `index` current, and its current stream's handle."""
    previous = torch._C._cuda_exchangeDevice(index)
    try:
        function(*arguments, torch._C._cuda_getCurrentRawStream(index), max_blocks)
    finally:
        torch._C._cuda_maybeExchangeDevice(previous)  # unlike cudaSetDevice, this makes no context on an idle GPU
