"""Before 2.10, torch keeps the cuBLAS workspace of each thread and stream in a table that has no lock.

A thread's first matrix product adds to it, and may crash the process if another thread is in a product too. So before
the lanes start, their threads and autograd's each run a product, one after another.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Sequence

import torch
from torch.torch_version import TorchVersion

from .. import _torch, forks
from ..links import streams
from .modes import Modes

IS_UNLOCKED = TorchVersion(torch.__version__) < "2.10"
_MAX_KINDS = 64


def take_workspaces(device: torch.device) -> None:
    """Give this thread the workspaces of cuBLAS and of cuBLASLt, for the device's current stream."""
    with torch.no_grad():
        operand, result = torch.empty(2, 8, 8, dtype=torch.float32, device=device)
        torch.mm(operand, operand, out=result)
        torch.addmm(operand[0], operand, operand, out=result)


class Start:
    """One call's threads take their workspaces in turn, and none goes on until it is closed."""

    def __init__(self, modes: Modes) -> None:
        self._modes, self._released = modes, forks.event()

    def on_worker(self, device: torch.device, task: Callable[[], None], start: Callable[..., None]) -> None:
        """`start` runs a function on the thread that is to run `task`."""
        stream, ready = streams.of(device), forks.event()

        def first() -> None:
            try:
                with contextlib.suppress(RuntimeError), streams.using([stream]):
                    _take(device)
            finally:
                ready.set()
            self._released.wait()
            task()

        start(first)
        while not ready.wait(0.1):  # on Windows, only a wait that ends lets Ctrl-C through
            pass

    def on_caller(self, own: Sequence[torch.device], devices: Sequence[torch.device]) -> None:
        """The caller's thread is to run on `own`, and autograd's on `devices`."""
        take = functools.partial(_take, unseen=self._modes.observed)
        with contextlib.suppress(RuntimeError):  # a lane that lacks the memory says so itself, if it needs it
            for device in own:
                take(device)
            if self._modes.grad or self._modes.checkpointed:
                for device in devices:
                    _on_autograds_thread(device, take)

    def close(self) -> None:
        self._released.set()


class Workspaces:
    """The kinds of call of one wrapper whose threads have their workspaces."""

    clearings = 0  # Lightning and torch.compile empty the table

    def __init__(self) -> None:
        self._served: set[Hashable] = set()

    def lacking(self, devices: Sequence[torch.device], threads: int, modes: Modes) -> Hashable | None:
        """The kind of this call, if it needs a `Start`."""
        if not IS_UNLOCKED or devices[0].type != "cuda" or (threads == 1 and len(set(devices)) == 1):
            return None
        _count_clearings()
        backward = modes.grad or modes.checkpointed
        kind = Workspaces.clearings, threading.get_ident(), threads, backward, *streams.current(devices)
        return None if kind in self._served else kind

    def served(self, kind: Hashable) -> None:
        self._served = {kind, *(self._served if len(self._served) < _MAX_KINDS else ())}


@functools.cache
def _count_clearings() -> None:
    _torch.after_clearing_workspaces(lambda: setattr(Workspaces, "clearings", Workspaces.clearings + 1))


def _take(device: torch.device, unseen: bool = False) -> None:
    """If `unseen`, with no op, which a mode of the user's would count."""
    if device.type == "cuda":
        with torch.cuda.device(device.index):
            torch.cuda.current_blas_handle() if unseen else take_workspaces(device)


def _on_autograds_thread(device: torch.device, function: Callable[[torch.device], None]) -> None:
    with _torch.inference_mode(False), torch.enable_grad():
        leaf = torch.empty(0, device=device, requires_grad=True)
        end = leaf.view(0)
        end.register_hook(lambda _: function(device))
        torch.autograd.grad(end, leaf, end.detach())
