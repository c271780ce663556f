"""One lane's weights and buffers, as each of its micro-batches found them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _torch, forks, kernels
from ...replicas import ModuleSnapshot

_SMALL = 1 << 16  # elements. A smaller buffer is copied without asking whether it has changed


class LaneTensors:
    """Writes are found by fingerprint, because those through `.data`, and BatchNorm's, change no version."""

    def __init__(self, snapshot: ModuleSnapshot, tensors: list[Tensor], written: Sequence[int]) -> None:
        """Weights that forward is known to have `written` count as buffers."""
        self.current = tensors
        strided = [i for i, tensor in enumerate(tensors) if tensor.layout is torch.strided]
        self._buffers = [i for i in strided if i >= snapshot.bounds[0] and not tensors[i].requires_grad]
        self._buffers = sorted({*self._buffers, *written})
        self._weights = sorted(set(strided).difference(self._buffers))
        self._large = [i for i in self._buffers if tensors[i].numel() > _SMALL]
        self._kept: dict[int, tuple[int, Tensor]] = {}
        self._hashes = [self._fingerprint(self._weights)]
        self._versions: list[int] = []

    def buffers(self) -> dict[int, Tensor]:
        """Before a micro-batch: copies of the buffers, by position. Large ones are shared until they change."""
        for index, value in zip(self._large, self._fingerprint(self._large).tolist(), strict=True):
            if index not in self._kept or self._kept[index][0] != value:
                self._kept[index] = value, self.current[index].detach().clone()
        return {i: self._kept[i][1] if i in self._kept else self.current[i].detach().clone() for i in self._buffers}

    def close(self) -> None:
        """After the last micro-batch."""
        self._hashes.append(self._fingerprint(self._weights))
        self._versions = self._read_versions()

    @forks.cached_property
    def written(self) -> list[int]:
        """The other weights that forward has written to. They are too large to copy beforehand."""
        before, after = torch.stack(self._hashes).tolist()
        return [index for index, old, new in zip(self._weights, before, after, strict=True) if old != new]

    def again(self, buffers: dict[int, Tensor]) -> list[Tensor]:
        """The tensors for a recomputation, which may write to them."""
        if self._read_versions() != self._versions:
            raise RuntimeError(
                "A weight was modified by an inplace operation between forward and backward, so micro_batch cannot "
                "recompute the same activations. Step the optimizer after backward."
            )
        tensors = list(self.current)
        for index, buffer in buffers.items():
            tensors[index] = buffer.clone().requires_grad_(tensors[index].requires_grad)
        for index in self.written:
            tensors[index] = tensors[index].detach().clone().requires_grad_(tensors[index].requires_grad)
        return tensors

    def _read_versions(self) -> list[int]:
        return _torch.versions([self.current[index] for index in self._weights])

    def _fingerprint(self, indices: Sequence[int]) -> Tensor:
        tensors = (self.current[index].detach() for index in indices)
        return kernels.fingerprint([tensor if _torch.is_dense(tensor) else tensor.contiguous() for tensor in tensors])
