"""Undoes what a try at a call has written to tensors that were there before it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _torch, rules
from .tags import storage_of

SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Journal:
    """Told of what each op will write, and of what it has made. Old values wait on the host, off the GPUs."""

    def __init__(self) -> None:
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._entries: list[tuple[Tensor, Tensor, Tensor | None]] = []  # the tensor, its memory then, and the values
        self._saved: set[Any] = set()

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _, _ in self._entries]

    def is_new(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        return storage is None or storage in self._made

    def made(self, tensor: Tensor) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._made.add(storage)

    def after(self, op: Any, results: Iterable[Tensor]) -> None:
        if op is torch.ops.aten.lift_fresh.default or not (op.is_view or rules.written(op)):
            for tensor in results:
                self.made(tensor)

    def save(self, tensors: Iterable[Tensor], on_host: bool = True) -> None:
        with _torch.no_functions(), _torch.no_dispatch():
            for tensor in tensors:
                if not self.is_new(tensor):
                    key = id(storage_of(tensor)), tensor.storage_offset(), tensor.shape, tensor.stride()
                    if key not in self._saved:
                        self._saved.add(key)
                        memory = tensor.data
                        self._entries.append(
                            (tensor, memory, memory.to("cpu" if on_host else memory.device, copy=True))
                        )

    def rebinding(self, tensor: Tensor) -> None:
        """Before `tensor.data = ...`, which is no op."""
        with _torch.no_functions(), _torch.no_dispatch():
            self._entries.append((tensor, tensor.data, None))

    def undo(self) -> None:
        while self._entries:
            tensor, memory, values = self._entries.pop()
            with _torch.like_inference(memory), torch.no_grad():
                if values is not None:
                    memory.copy_(values)
                if not tensor.is_set_to(memory) or tensor.dtype != memory.dtype:
                    tensor.data = memory
        self.clear()

    def clear(self) -> None:
        self._entries.clear()
        self._saved.clear()
