"""What a call puts right when it ends in an error or in Ctrl-C."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from .. import _torch
from ..errors import free_frames
from ..links import streams
from ..options import Options
from . import explain
from .balance import Balance


@contextlib.contextmanager
def recovering(options: Options, balance: Balance) -> Iterator[None]:
    own, grad = streams.current(options.devices), torch.is_grad_enabled()
    device = _torch.current_device() if options.home.type == "cuda" else None
    try:
        yield
    except KeyboardInterrupt:
        torch.set_grad_enabled(grad)
        if device is not None:
            streams.recover(own, device)
        raise
    except Exception as error:
        if is_out_of_memory(error):
            balance.ran_out(explain.full_device(error))
            explain.explain_out_of_memory(error, options)
        free_frames(error)
        raise


def is_out_of_memory(error: Exception) -> bool:
    """cuBLAS, cuDNN and the driver take memory outside torch's allocator, and fail with errors of their own."""
    texts = ("_ALLOC_FAILED", "ALLOCATION_FAILED", "CUDA error: out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in texts)
