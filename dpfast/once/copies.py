"""Plain tensors that meet rows are needed on every lane. The module's are there already, and others are sent once."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..links import Route, move

_WHOLE = "whole"


class Copies:
    """The lanes' copies of one call's plain tensors, for as long as their memory lives and is not written."""

    def __init__(self, devices: Sequence[torch.device], route: Route) -> None:
        self._devices, self._route = devices, route
        self._known: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def lend(self, tensor: Tensor, copies: Sequence[Tensor]) -> None:
        """Serve a tensor and all its views from copies that the lanes have."""
        fills = _torch.is_strided(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes() > 0
        if fills and _torch.is_dense(tensor) and all(copy.stride() == tensor.stride() for copy in copies):
            self._known[tensor.untyped_storage()] = {_WHOLE: (_version(tensor), copies)}

    def of(self, tensor: Tensor) -> Sequence[Tensor]:
        if tensor.is_cpu or all(device == tensor.device for device in self._devices):
            return [tensor] * len(self._devices)
        known = self._known.setdefault(tensor.untyped_storage(), {})
        layout, version = (tensor.shape, tensor.stride(), tensor.storage_offset()), _version(tensor)
        key = layout, tensor.dtype, tensor.is_conj(), tensor.is_neg()
        found = known.get(key)
        if found is None or found[0] != version:
            then, whole = known.get(_WHOLE, (None, ()))
            if then == version and whole[0].dtype == tensor.dtype and not _torch.is_lazy_value(tensor):
                copies = [copy.as_strided(*layout[:2], copy.storage_offset() + layout[2]) for copy in whole]
            else:
                copies = sent([tensor] * len(self._devices), self._devices, self._route)
            # An entry must not keep its own key alive.
            found = known[key] = version, [None if copy.device == tensor.device else copy for copy in copies]
        return [tensor if copy is None else copy for copy in found[1]]

    def forget(self, tensor: Tensor) -> None:
        """It is about to be written, perhaps through `.data`, which no version counter shows."""
        if _torch.is_strided(tensor):
            self._known.pop(tensor.untyped_storage(), None)

    def clear(self) -> None:
        self._known.clear()


def sent(tensors: Sequence[Tensor], devices: Sequence[torch.device], route: Route) -> list[Tensor]:
    """Each tensor on its device. An expanded one, such as the gradient of a sum, travels small."""
    away = [at for at, tensor in enumerate(tensors) if tensor.device != devices[at]]
    arrived = move([_compact(tensors[at]) for at in away], [devices[at] for at in away], route) if away else []
    results = list(tensors)
    for at, tensor in zip(away, arrived, strict=True):
        results[at] = tensor if tensor.shape == tensors[at].shape else tensor.expand(tensors[at].shape)
    return results


def _compact(tensor: Tensor) -> Tensor:
    if 0 not in tensor.stride():
        return tensor
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else _torch.version(tensor)
