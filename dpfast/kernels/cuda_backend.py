"""The operations on the compiled kernels in `csrc/`.

A call may carry hundreds of tensors, so their properties are read with `map`, which runs no Python for each.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter

import torch
from torch import Tensor

import dpfast._C as extension

from .._torch import launch_on, raw_stream
from .shared import SCALARS, block_budget, copy_lazy_pairs, few_sources, require_alike, require_inside

_nbytes, _shape, _dtype, _itemsize = map(attrgetter, ("nbytes", "shape", "dtype", "itemsize"))


def copy(targets: Sequence[Tensor], sources: Sequence[Tensor], overlap: bool) -> None:
    index = targets[0].get_device()
    targets, sources = copy_lazy_pairs(targets, sources)
    shapes, dtypes = list(map(_shape, targets)), list(map(_dtype, targets))
    devices = {*map(Tensor.get_device, targets), *map(Tensor.get_device, sources)}
    if shapes != list(map(_shape, sources)) or dtypes != list(map(_dtype, sources)) or len(devices) > 1:
        require_alike(targets, sources)
    strides = list(map(Tensor.stride, targets)), list(map(Tensor.stride, sources))
    arguments = _addresses(targets), _addresses(sources), list(map(_itemsize, dtypes)), shapes, *strides
    _launch(extension.copy, index, overlap, *arguments)


def pack(flat: Tensor, tensors: Sequence[Tensor], offsets: Sequence[int], overlap: bool, unpack: bool) -> None:
    arguments = flat.data_ptr(), flat.nbytes, _addresses(tensors), list(map(_nbytes, tensors)), offsets, unpack
    try:
        _launch(extension.pack, flat.get_device(), overlap, *arguments)
    except ValueError:
        require_inside(flat, tensors, offsets)  # the same check, with a message that names the piece
        raise


def sum_into(out: Tensor, sources: Sequence[Tensor], overlap: bool) -> None:
    for total, terms in few_sources(out, sources, extension.MAX_SOURCES):
        types = [SCALARS[term.dtype] for term in terms]
        arguments = total.data_ptr(), SCALARS[total.dtype], _addresses(terms), types, out.numel()
        _launch(extension.sum, out.get_device(), overlap, *arguments)


def fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    hashes = torch.empty(len(tensors), dtype=torch.int64, device=tensors[0].device)
    arguments = hashes.data_ptr(), _addresses(tensors), list(map(_nbytes, tensors))
    _launch(extension.fingerprint, hashes.get_device(), False, *arguments)
    return hashes


def refresh(targets: Sequence[Tensor], sources: Sequence[Tensor], target_hashes: Tensor, source_hashes: Tensor) -> None:
    pieces = _addresses(targets), _addresses(sources), list(map(_nbytes, targets))
    hashes = target_hashes.data_ptr(), source_hashes.data_ptr()
    _launch(extension.refresh, target_hashes.get_device(), False, *pieces, *hashes)


def _launch(kernel: Callable[..., None], index: int, overlap: bool, *arguments: object) -> None:
    launch_on(index, kernel, *arguments, raw_stream(index), block_budget(overlap))


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))
