"""Where a pass is cut, so that weights arrive during a replayed forward and gradients leave during its backward."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ...pystate.guards import Refusal
from ...thresholds import SEGMENT_BYTES
from .audit import Audit
from .recorder import Recorder

_LAUNCHES = 24  # of full segments in one pass, over all lanes: each costs time on the one host
_RAMP = 4
INPUTS = -1  # stands for the inputs among the numbers of the gradient groups


class Cutter:
    """Cuts by the bytes that travel. Segments are short at both ends, where the link and the GPU cannot overlap."""

    def __init__(self, recorder: Recorder, audit: Audit, total: int, lanes: int) -> None:
        """With no `lanes`, it never cuts."""
        self.notes: list[list[Any]] = [[]]  # for each segment
        self.bytes = 0  # of the open segment
        self._recorder, self._audit, self._total = recorder, audit, total if lanes else 0
        self._full = total * max(lanes, 3) // _LAUNCHES
        self._done, self._launches = 0, audit.launches

    @property
    def budget(self) -> int:
        left = self._total - self._done
        return max(SEGMENT_BYTES, self._full // _RAMP, min(_RAMP * self._done, left - left // _RAMP, self._full))

    def cut(self) -> bool:
        """Begin a segment, unless the open one is empty or next to nothing is left to travel."""
        if self._audit.launches == self._launches or self._total - self._done - self.bytes < SEGMENT_BYTES // _RAMP + 1:
            return False
        ops = self._audit.ops.copy()
        self._recorder.cut()
        self._audit.ops = ops  # those that begin a graph are not the module's
        self.notes.append([])
        self._done, self.bytes, self._launches = self._done + self.bytes, 0, self._audit.launches
        return True


class FirstReads:
    """Stands in for a lane's `WeightEvents` in a capture, and notes the weights that each segment is first to read."""

    slots = ()

    def __init__(self, cutter: Cutter, sizes: Sequence[int]) -> None:
        self._cutter: Cutter | None = cutter
        self._unread = dict(enumerate(sizes))

    def wait_for(self, position: int) -> None:
        if self._cutter is not None and position in self._unread:
            size = self._unread.pop(position)
            if size and self._cutter.bytes and self._cutter.bytes + size > self._cutter.budget:
                self._cutter.cut()
            self._cutter.bytes += size
            self._cutter.notes[-1].append(position)

    def wait_all(self) -> None:
        for position in list(self._unread):
            self.wait_for(position)

    def close(self) -> None:
        self._cutter = None


@dataclasses.dataclass
class GroupGradients:
    """One group's gradients, at addresses that the next segment may overwrite."""

    group: int
    tensors: list[Tensor | None]
    fit: bool = False  # they are known to lie as the exchange packs them


class Taps:
    """Catches each group's gradients as soon as backward has made them, as the exchange does in an eager step."""

    def __init__(self, device: torch.device, differentiated: bool) -> None:
        self._token = torch.empty(0, device=device, requires_grad=differentiated)
        self._like: dict[int, Sequence[Tensor]] = {}
        self._cutter: Cutter | None = None
        self._held: list[Any] = []
        self.reached: set[int] | None = None  # the groups of the latest backward
        self.visited: set[int] = set()  # those that any backward came to, with gradients or without
        self._caught: list[GroupGradients] | None = None

    def attach(self, group: int, tensors: list[Tensor], indices: Sequence[int]) -> None:
        """Replace these of `tensors` by ones whose gradients are caught as `group`."""
        if indices:
            self._like[group] = [tensors[index] for index in indices]
            for index, tensor in zip(indices, _Tap.apply(self, group, self._like[group], self._token), strict=True):
                tensors[index] = tensor
            _torch.set_priority(tensors[indices[0]].grad_fn, _torch.FIRST)

    def differentiate(self, outputs: Sequence[Tensor], seeds: Sequence[Tensor], cutter: Cutter | None) -> None:
        """The graph is retained: that keeps the activations' memory from backward's own, so it can run twice."""
        self._cutter, self.reached = cutter, set()
        try:
            with torch.autocast("cuda", enabled=False):
                torch.autograd.grad(outputs, self._token, seeds, retain_graph=True, allow_unused=True)
        finally:
            self._cutter, self._held = None, []

    def gradients(self, outputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[GroupGradients]:
        """Differentiate outside a capture."""
        caught = self._caught = []
        try:
            self.differentiate(outputs, seeds, None)
        finally:
            self._caught = None
        return caught

    def catch(self, group: int, grads: Sequence[Tensor | None]) -> None:
        if self.reached is None or group in self.reached:
            raise Refusal("it runs a backward pass of its own through its weights")
        self.visited.add(group)
        if all(grad is None for grad in grads):
            return
        self.reached.add(group)
        if self._caught is not None:
            self._caught.append(GroupGradients(group, list(map(_laid_out, grads, self._like[group]))))
        elif (cutter := self._cutter) is not None:
            dense = [_laid_out(grad, like) for grad, like in zip(grads, self._like[group], strict=True)]
            self._held.append(dense)
            cutter.notes[-1].append(GroupGradients(group, [g if g is None else _torch.borrowed(g) for g in dense]))
            cutter.bytes += 0 if group == INPUTS else sum(like.nbytes for like in self._like[group])
            if cutter.bytes >= cutter.budget and cutter.cut():
                self._held.clear()  # a replay has deposited them by now, so later segments may reuse their memory


class _Tap(torch.autograd.Function):
    """Gives tensors over the same memory, whose gradients go to `Taps.catch`."""

    @staticmethod
    def forward(ctx: Any, taps: Taps, group: int, tensors: Sequence[Tensor], _: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.taps, ctx.group = taps, group
        return tuple(tensor.data for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        ctx.taps.catch(ctx.group, grads)
        return None, None, None, None


def _laid_out(grad: Tensor | None, like: Tensor) -> Tensor | None:
    """With the weight's strides. Inside the graph, the copy costs no host time."""
    if grad is None or (grad.stride() == like.stride() and not _torch.is_lazy_value(grad)):
        return grad
    return torch.empty_like(like).copy_(grad)
