"""Looks at each op of a warm-up or a capture, for the tensors that it uses beyond the lane's own."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ...links import streams
from ...pystate import Refusal
from ...watch import Journal

_WAITING = frozenset({"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2"})


class Audit:
    """Follows one run on `device`. `given` are the tensors that the run starts from."""

    def __init__(self, device: torch.device, given: Iterable[Tensor], differentiated: bool) -> None:
        self.foreign: dict[int, Tensor] = {}  # from outside the run, such as globals; a graph holds their addresses
        self.launches = 0
        self.ops: collections.Counter[str] = collections.Counter()
        self.drops_attention = False
        self.forked = False  # whether an op ran on a stream of the module's own
        self._device, self._differentiated = device, differentiated
        self._given = set(map(_torch.storage_address, given))
        self._made: set[int] = set()
        self._journal: Journal | None = None
        self._refusal: Refusal | None = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        self._stream = streams.of(self._device)
        with _torch.each_op(self._run):
            yield
        if self._refusal is not None:  # the module has caught it
            raise self._refusal

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Put back all that the block writes to tensors which were there before it."""
        journal = self._journal = Journal()
        try:
            yield
        finally:
            self._journal = None
            journal.undo()

    def _run(self, operator: _torch.Operator, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        if operator.name != "lift_fresh":  # whose argument `torch.tensor` has just made
            for name, value in arguments.items():
                if isinstance(value, torch.Generator):
                    self._refuse("it draws from a generator of its own", "Leave out the generator argument.")
                for tensor in _tensors(value):
                    self._use(tensor, name in operator.written)
        if (
            operator.name in _WAITING
            and any(map(_is_on_gpu, arguments.values()))
            and torch.cuda.is_current_stream_capturing()
        ):
            # CUDA would refuse it too, but an invalid capture leaves more of torch to be put right.
            waits = f"{operator.name.replace('_local_scalar_dense', 'item')}() waits for the GPU"
            self._refusal = Refusal(waits)
            raise RuntimeError(waits)
        result = run()
        for tensor in _tensors(result):
            self._check(tensor)
            if (key := _torch.storage_address(tensor)) not in self._given and key not in self.foreign:
                self._made.add(key)
        if operator.computes:
            self.launches += 1
            self.ops[operator.name] += 1
            self.drops_attention |= "attention" in operator.name and bool(arguments.get("dropout_p"))
            self.forked |= streams.of(self._device) != self._stream
        return result

    def _use(self, tensor: Tensor, written: bool) -> None:
        self._check(tensor)
        key = _torch.storage_address(tensor)
        if key in self._made:
            return
        if key not in self._given:
            if tensor.requires_grad and self._differentiated:
                reason = "it uses a tensor that needs a gradient, and that is neither an argument nor the module's"
                self._refuse(reason, "Register it on the module, or pass it as an argument.")
            if written and tensor.is_cpu:
                self._refuse("it writes to a CPU tensor, which a replay would not do again", "Make it a buffer.")
            self.foreign.setdefault(key, tensor)
        if written and self._journal is not None:
            self._journal.save([tensor], on_host=False)

    def _check(self, tensor: Tensor) -> None:
        if not _torch.is_strided(tensor):
            self._refuse("it has sparse or nested tensors or gradients, whose size varies", "Make them dense.")
        if tensor.device != self._device and (tensor.is_cuda or (tensor.is_cpu and tensor.is_pinned())):
            self._refuse("it uses pinned memory or another GPU", "Keep forward on its lane's device.")

    def _refuse(self, reason: str, fix: str) -> None:
        self._refusal = Refusal(reason, fix)
        raise Refusal(reason, fix)


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _tensors(value: Any) -> Iterable[Tensor]:
    members = value if isinstance(value, (list, tuple)) else (value,)
    return [member for member in members if isinstance(member, Tensor)]
