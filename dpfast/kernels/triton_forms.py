"""The batched operations on Triton, for installs that have no nvcc."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from . import torch_forms, triton_kernels
from .shared import SCALARS, copy_lazy_pairs, few_sources, require_alike, require_inside, widest
from .triton_kernels import TILE, WORDS, launch

_MAX_SOURCES = 8  # each count and mix of dtypes is compiled apart

Axis = tuple[int, int, int]  # a size, and the target's and the source's stride in bytes


class _Table:
    """The pieces of one launch, as rows of integers that the kernel searches by tile."""

    def __init__(self) -> None:
        self.cells: list[int] = []
        self.count = self.tiles = 0

    def add(self, units: int, *columns: int) -> None:
        self.cells += (self.tiles, *columns)
        self.count += 1
        self.tiles += -(-units // TILE)

    def arguments(self, device: torch.device) -> tuple[Tensor, int, int]:
        cells = torch.tensor(self.cells, dtype=torch.int64, device="cpu")
        with contextlib.suppress(RuntimeError):  # the system may pin no more, and the copy is as right without
            cells = cells.pin_memory()
        return cells.to(device, non_blocking=True), self.count, self.tiles


class _Copies:
    """Pieces to copy, in one table for each rank and width of access, since the kernel is compiled for those."""

    def __init__(self) -> None:
        self._tables: defaultdict[tuple[int, int], _Table] = defaultdict(_Table)

    def add_run(self, target: int, source: int, length: int) -> None:
        width = widest(target | source)
        tail = length % width
        for start, size, step in ((0, length - tail, width), (length - tail, tail, 1)):
            if size:
                units = size // step
                self._tables[1, step].add(units, target + start, source + start, units, units, step, step)

    def add_strided(self, target: int, source: int, run: int, axes: list[Axis]) -> None:
        width = widest(math.gcd(target, source, run, *(stride for axis in axes for stride in axis[1:])))
        if run > width:
            axes = [(run // width, width, width), *axes]
        units = math.prod(size for size, _, _ in axes)
        self._tables[len(axes), width].add(units, target, source, units, *(cell for axis in axes for cell in axis))

    def run(self, device: torch.device, overlap: bool) -> None:
        for (rank, width), table in self._tables.items():
            arguments = *table.arguments(device), rank, WORDS[min(width, 8)], width
            launch(triton_kernels.copy, device, table.tiles, overlap, *arguments)


def copy(targets: Sequence[Tensor], sources: Sequence[Tensor], overlap: bool) -> None:
    device = targets[0].device
    if _capturing(device):
        torch_forms.copy(targets, sources, overlap)
        return
    require_alike(targets, sources)
    copies = _Copies()
    for target, source in zip(*copy_lazy_pairs(targets, sources), strict=True):
        if not target.numel():
            continue
        (run, _, _), *axes = _simplify(target, source)
        if axes:
            copies.add_strided(target.data_ptr(), source.data_ptr(), run, axes)
        else:
            copies.add_run(target.data_ptr(), source.data_ptr(), run)
    copies.run(device, overlap)


def pack(flat: Tensor, tensors: Sequence[Tensor], offsets: Sequence[int], overlap: bool, reverse: bool = False) -> None:
    if _capturing(flat.device):
        (torch_forms.unpack if reverse else torch_forms.pack)(flat, tensors, offsets, overlap)
        return
    require_inside(flat, tensors, offsets)
    copies, base = _Copies(), flat.data_ptr()
    for tensor, offset in zip(tensors, offsets, strict=True):
        target, source = (tensor.data_ptr(), base + offset) if reverse else (base + offset, tensor.data_ptr())
        copies.add_run(target, source, tensor.nbytes)
    copies.run(flat.device, overlap)


def unpack(flat: Tensor, tensors: Sequence[Tensor], offsets: Sequence[int], overlap: bool) -> None:
    pack(flat, tensors, offsets, overlap, reverse=True)


def sum_into(out: Tensor, sources: Sequence[Tensor], overlap: bool) -> None:
    for total, terms in few_sources(out, sources, _MAX_SOURCES):
        scalars = sum(SCALARS[tensor.dtype] << 2 * i for i, tensor in enumerate((total, *terms)))
        addresses = tuple(map(Tensor.data_ptr, terms))
        alignment = 16 if math.gcd(total.data_ptr(), *addresses) % 16 == 0 else 2
        arguments = total.data_ptr(), addresses, out.numel(), scalars, alignment
        launch(triton_kernels.sum_sources, out.device, -(-out.numel() // TILE), overlap, *arguments)


def fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    device = tensors[0].device
    if _capturing(device):
        return torch_forms.fingerprint(tensors)
    table = _Table()
    for tensor in tensors:
        table.add(-(-tensor.nbytes // 8), tensor.data_ptr(), tensor.nbytes)
    hashes = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    if table.tiles:
        launch(triton_kernels.fingerprint, device, table.tiles, False, *table.arguments(device), hashes)
    return hashes


def _simplify(target: Tensor, source: Tensor) -> list[Axis]:
    """Order the axes as the target lies in memory, and merge those that both sides can. The first counts bytes."""
    itemsize = target.itemsize
    axes = [(itemsize, 1, 1)]
    for target_stride, source_stride, size in sorted(zip(target.stride(), source.stride(), target.shape, strict=True)):
        if size == 1:
            continue
        if not target_stride:
            raise ValueError("A target has a stride of 0. Pass targets that are not expanded.")
        strides = target_stride * itemsize, source_stride * itemsize
        inner, inner_target, inner_source = axes[-1]
        if strides == (inner * inner_target, inner * inner_source):
            axes[-1] = inner * size, inner_target, inner_source
        else:
            axes.append((size, *strides))
    return axes


def _capturing(device: torch.device) -> bool:
    """A graph would read a table from pinned memory at each replay, long after that memory was given back."""
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
