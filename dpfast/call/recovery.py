"""What a call puts right when it ends in an error or in Ctrl-C."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from .. import _torch
from ..errors import free_frames
from ..links import streams
from ..options import Options
from .balance import Balance
from .diagnosis import diagnose, full_device, is_out_of_memory


@contextlib.contextmanager
def recovering(options: Options, balance: Balance, *pipelines: object) -> Iterator[None]:
    own, grad = streams.current(options.devices), torch.is_grad_enabled()
    device = _torch.current_device() if options.home.type == "cuda" else None
    try:
        yield
    except KeyboardInterrupt as error:
        free_frames(error)  # they may hold a mode that was never left, which restores the grad mode as it is freed
        torch.set_grad_enabled(grad)
        if device is not None:
            streams.recover(own, device)
        raise
    except Exception as error:
        if is_out_of_memory(error):
            balance.ran_out(full_device(error))
            diagnose(error, pipelines)
        free_frames(error)
        raise
