"""Many tensors in one run of memory: where each lies, and views of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..devices import CPU


class Spec(NamedTuple):
    """A tensor's form, without its place."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """The bytes from its first element to the end of its last."""
        steps = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (steps + 1) * self.dtype.itemsize if all(self.shape) else 0

    def dense(self) -> Spec:
        """Without gaps, in its own order of axes, so that channels_last survives a trip."""
        strides, run = [0] * len(self.shape), 1
        keeps_order = all(stride or size == 1 for size, stride in zip(self.shape, self.strides, strict=True))
        axes = range(len(self.shape))[::-1]
        if keeps_order and all(self.shape) and not self._fills(axes):
            axes = sorted(axes, key=lambda axis: (self.strides[axis], self.shape[axis]))  # type: ignore[assignment]
        for axis in axes:
            strides[axis], run = run, run * max(1, self.shape[axis])
        return self._replace(strides=tuple(strides))

    def lies_like(self, other: Spec) -> bool:
        """Whether the elements have the same places. The stride of an axis of size 1 means nothing."""
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(size == 1 or own == theirs for size, own, theirs in axes)

    @property
    def is_dense(self) -> bool:
        return self.lies_like(self.dense())

    def _fills(self, axes: Sequence[int]) -> bool:
        run = 1
        for axis in axes:
            if self.shape[axis] != 1 and self.strides[axis] != run:
                return False
            run *= self.shape[axis]
        return True

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def staging(spec: Spec) -> Tensor:
    """Host memory for copies to and from GPUs: pinned, unless the system allows no more of that, as WSL2 soon does.

    Copies with pageable memory are as right, but the host may wait for them.
    """
    try:
        return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=CPU, pin_memory=True)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        return spec.empty(CPU)


def byte_spec(nbytes: int) -> Spec:
    return Spec(torch.uint8, (nbytes,), (1,))


class Tiling:
    """Dense tensors one after another. cuBLAS picks its best kernels for addresses of 256 bytes; ours need 16."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self.specs, self.sizes = specs, [spec.nbytes for spec in specs]
        self.offsets, end = [], 0
        for size in self.sizes:
            end += -end % (256 if size >= 4096 else 16)
            self.offsets.append(end)
            end += size
        self.nbytes = end + -end % 16
        self._cutters: list[_Cutter] | None = None

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each tensor as a view of `flat`, which starts its storage."""
        if self._cutters is None:
            runs = itertools.groupby(zip(self.specs, self.offsets, strict=True), lambda pair: pair[0].dtype)
            self._cutters = [_Cutter(list(run)) for _, run in runs]
        return list(itertools.chain.from_iterable(cutter.cut(flat) for cutter in self._cutters))


class _Cutter:
    """Makes the views of neighbours of one dtype: in one call, unless they differ and one is permuted or empty."""

    def __init__(self, members: list[tuple[Spec, int]]) -> None:
        self._members, self._dtype = members, members[0][0].dtype
        self._cut: Callable[[Tensor], list[Tensor]] | None = None
        self._stack: tuple[Any, ...] | None = None  # if they are all alike: one tensor that has them as its rows
        (dtype, shape, strides), start = members[0]
        if len(members) > 1 and len({spec for spec, _ in members}) == 1:
            step = (members[1][1] - start) // dtype.itemsize
            self._stack = (len(members), *shape), (step, *strides), start // dtype.itemsize
        elif all(
            spec.nbytes and spec.strides == torch.empty(spec.shape, device="meta").stride() for spec, _ in members
        ):
            self._cut = _torch.cutter([(spec.shape, offset // dtype.itemsize) for spec, offset in members])

    def cut(self, flat: Tensor) -> list[Tensor]:
        typed = flat if flat.dtype is self._dtype else flat.view(self._dtype)
        if self._stack:
            return list(typed.as_strided(*self._stack).unbind())
        if self._cut:
            return self._cut(typed)
        return [typed.as_strided(spec.shape, spec.strides, at // spec.dtype.itemsize) for spec, at in self._members]
