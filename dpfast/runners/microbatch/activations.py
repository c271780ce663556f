"""What one run of forward saves for backward: dropped as the run ends, and made again on demand.

`torch.utils.checkpoint` would run forward again for each backward inside it, and cannot retry a recomputation.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import checkpoint

from ... import _torch, forks

_R = TypeVar("_R")


class DivergedError(Exception):
    """A second run did not save what the first one did."""


class _Complete(BaseException):
    """Ends a second run that has saved all that backward needs. Not an Exception, so that forward does not catch it."""


class _Slot:
    """One saved tensor. It lives as long as the autograd node that needs it."""

    __slots__ = ("__weakref__", "overwritten", "spec", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.spec, self.version, self.overwritten = _spec(tensor), _torch.version(tensor), False


class Activations:
    """`recompute` is called with this object when backward needs a tensor, and must call `refill`."""

    def __init__(self, recompute: Callable[[Activations], None]) -> None:
        self._recompute = recompute
        self._slots: list[weakref.ref[_Slot]] = []
        self._running = False
        self._lock = forks.lock()  # a forward with steps on the CPU is differentiated by two threads

    def record(self, forward: Callable[[], _R]) -> _R:
        self._running = True
        try:
            with _saving(self._pack, self._unpack):
                return forward()
        finally:
            self._running = False
            for slot in self._live():
                slot.overwritten, slot.tensor = _torch.version(slot.tensor) != slot.version, None  # type: ignore[arg-type]

    def refill(self, forward: Callable[[], _R], to_the_end: bool) -> _R | None:
        """Run `forward`, and give the slots what it saves. Unless `to_the_end`, stop it once they all have theirs."""
        self._empty()  # of an attempt that was rejected
        slots = [reference() for reference in self._slots]
        needed = max((i + 1 for i, slot in enumerate(slots) if slot is not None), default=0)
        saved: list[Tensor] = []

        def pack(tensor: Tensor) -> Tensor:
            saved.append(tensor.detach())
            if len(saved) >= needed and not to_the_end:
                raise _Complete
            return saved[-1]

        result = None
        try:
            with _saving(pack, lambda tensor: tensor):
                result = forward()
        except (_Complete, RuntimeError):  # TorchScript turns the first into the second
            if len(saved) < needed or to_the_end:
                raise
        pairs = [(slot, tensor) for slot, tensor in zip(slots, saved, strict=False) if slot is not None]
        count = len(saved)
        saved.clear()  # the second run's own graph holds `pack`
        if count < needed or any(slot.spec != _spec(tensor) for slot, tensor in pairs):
            raise DivergedError
        for slot, tensor in pairs:
            slot.tensor = tensor
        return result

    def _empty(self) -> None:
        for slot in self._live():
            slot.tensor = None

    def _live(self) -> list[_Slot]:
        return [slot for reference in self._slots if (slot := reference()) is not None]

    def _pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot(tensor)
        self._slots.append(weakref.ref(slot))
        return slot

    def _unpack(self, slot: _Slot) -> Any:
        if self._running:
            return slot.tensor
        if slot.overwritten:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {list(slot.spec[0])}, in forward. Use the form of that op which makes a new tensor."
            )
        with self._lock:
            try:
                if slot.tensor is None:
                    self._recompute(self)
            except BaseException:
                self._empty()
                raise
            tensor, slot.tensor = slot.tensor, None  # or else `retain_graph` would keep every micro-batch's
        return tensor


@contextlib.contextmanager
def _saving(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Iterator[None]:
    """A backward inside forward stays on this thread, so that its order is fixed and it waits for no other."""
    hook = _torch.never_compiled(pack)
    hook.__module__ = checkpoint.__name__  # by which a wrapper inside forward knows that it will be run again
    vars(hook)["keeps_agreement"] = True  # the second run gets the same answers and draws as the other shards
    with torch.autograd.graph.saved_tensors_hooks(hook, unpack), torch.autograd.set_multithreading_enabled(False):
        yield


def _spec(tensor: Tensor) -> tuple[Any, ...]:
    return () if tensor.is_nested else tensor.shape, tensor.dtype, tensor.device
