"""The operations on Triton, for installs that have no nvcc. The extension leaves rows to these too."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from . import torch_backend, triton_kernels
from .shared import INTEGERS, SCALARS, copy_lazy_pairs, few_sources, require_alike, require_inside, widest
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
        torch_backend.copy(targets, sources, overlap)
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


def pack(flat: Tensor, tensors: Sequence[Tensor], offsets: Sequence[int], overlap: bool, unpack: bool) -> None:
    if _capturing(flat.device):
        torch_backend.pack(flat, tensors, offsets, overlap, unpack)
        return
    require_inside(flat, tensors, offsets)
    copies, base = _Copies(), flat.data_ptr()
    for tensor, offset in zip(tensors, offsets, strict=True):
        target, source = (tensor.data_ptr(), base + offset) if unpack else (base + offset, tensor.data_ptr())
        copies.add_run(target, source, tensor.nbytes)
    copies.run(flat.device, overlap)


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
        return torch_backend.fingerprint(tensors)
    table = _Table()
    for tensor in tensors:
        table.add(-(-tensor.nbytes // 8), tensor.data_ptr(), tensor.nbytes)
    hashes = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    if table.tiles:
        launch(triton_kernels.fingerprint, device, table.tiles, False, *table.arguments(device), hashes)
    return hashes


def take_rows(source: Tensor, index: Tensor) -> Tensor:
    result = source.new_empty((len(index), *source.shape[1:]))
    _move_rows(result, _plain(source), index, place=False)
    return result


def place_rows(result: Tensor, source: Tensor, index: Tensor) -> None:
    _move_rows(_plain(source), result, index, place=True)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


def _move_rows(dense: Tensor, indexed: Tensor, index: Tensor, *, place: bool) -> None:
    if not dense.numel():
        return
    if not len(indexed):
        raise IndexError(f"index has {len(index)} entries, but there are no rows to index.")
    row_bytes = dense.nbytes // len(dense)
    # Moving bits needs no dtype, so rows go as the widest integers that they are aligned for.
    offsets = (int(tensor.storage_offset()) * tensor.itemsize for tensor in (dense, indexed))
    width = min(widest(math.gcd(row_bytes, dense.data_ptr(), indexed.data_ptr(), *offsets)), 8)
    words = [tensor.as_strided((tensor.numel(),), (1,)).view(INTEGERS[width]) for tensor in (dense, indexed)]
    count = len(words[0])
    arguments = *words, index.contiguous(), count, row_bytes // width, len(indexed), place
    launch(triton_kernels.move_rows, dense.device, -(-count // TILE), False, *arguments)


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
