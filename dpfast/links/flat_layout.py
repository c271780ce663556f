"""Many tensors in one run of memory: which of them share it, where each lies, and views of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import _torch
from ..devices import CPU

_T = TypeVar("_T")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Spec(NamedTuple):
    """A tensor's metadata, without its device. A plan asks the same of each lane's piece, so answers are cached."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    @functools.lru_cache(256)  # noqa: B019
    def extent(self) -> int:
        """The bytes from its first element to the end of its last."""
        steps = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (steps + 1) * self.dtype.itemsize if all(self.shape) else 0

    @functools.lru_cache(256)  # noqa: B019
    def dense(self) -> Spec:
        """Without gaps, in its own order of axes, so that channels_last survives a copy."""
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


def cat_format(pieces: Sequence[Tensor]) -> torch.memory_format:
    """How their concatenation is laid out: channels_last if every piece that has elements is, as in `torch.cat`."""
    last, filled = _CHANNELS_LAST.get(pieces[0].ndim), list(filter(Tensor.numel, pieces))
    if last is None or all(map(Tensor.is_contiguous, filled)):
        return torch.contiguous_format
    return last if all(piece.is_contiguous(memory_format=last) for piece in filled) else torch.contiguous_format


def runs(
    items: Iterable[_T], size_of: Callable[[_T], int], limit: int, grown: Callable[[int], int] | None = None
) -> Iterator[list[_T]]:
    """Neighbours whose sizes add up to at most `limit`. A larger item is a run of its own.

    `grown` gives each later run's limit, from the last one's limit or size, whichever is greater.
    """
    run: list[_T] = []
    size = 0
    for item in items:
        own = size_of(item)
        if run and size + own > limit:
            yield run
            run, size, limit = [], 0, grown(max(limit, size)) if grown else limit
        run.append(item)
        size += own
    if run:
        yield run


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
            alike = itertools.groupby(zip(self.specs, self.offsets, strict=True), lambda pair: pair[0].dtype)
            self._cutters = [_Cutter(list(run)) for _, run in alike]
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
