"""Each operation in plain torch: the oracle for the kernels, the last fallback, and what CPU tensors use."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..thresholds import WINDOW_BYTES
from .shared import HASH_LENGTH, HASH_MIX, HASH_STEP, INTEGERS, SCALARS, require_alike, require_inside

_BATCHED = frozenset({*SCALARS, torch.int64, torch.uint8})  # for which torch copies a list in one launch, bit for bit
_METADATA: tuple[Any, ...] = (
    *map(operator.attrgetter, ("dtype", "shape")),
    Tensor.is_contiguous,
    Tensor.is_conj,
    Tensor.is_neg,
)
_data = operator.attrgetter("data")


class _Layout(NamedTuple):
    """Pieces that torch copies in one launch. Without a `dtype`, they cannot be seen in place, and go as bytes."""

    dtype: torch.dtype | None
    nbytes: int  # of the flat tensor, up to the end of the last
    cut: Callable[[Tensor], list[Tensor]] | None
    members: list[int]


# Here and below, inference mode permits writing to inference tensors, and `.data` leaves version counters alone.
def copy(targets: Sequence[Tensor], sources: Sequence[Tensor], overlap: bool) -> None:
    require_alike(targets, sources)
    with _torch.inference_mode():
        for target, source in zip(targets, sources, strict=True):
            target.data.copy_(source)


def pack(flat: Tensor, tensors: Sequence[Tensor], offsets: Sequence[int], overlap: bool, unpack: bool) -> None:
    start = int(flat.storage_offset()) * flat.itemsize
    layouts, end = _layout(*(tuple(map(getter, tensors)) for getter in _METADATA), tuple(offsets), start)
    if end > flat.nbytes or min(offsets) < 0:
        require_inside(flat, tensors, offsets)
    with _torch.inference_mode():
        for slots, pieces in _pairs(flat, tensors, offsets, layouts):
            _torch.copy_each(*((list(map(_data, pieces)), slots) if unpack else (slots, pieces)))


def sum_into(out: Tensor, sources: Sequence[Tensor], overlap: bool) -> None:
    with _torch.inference_mode():
        _sum_into(out, sources)


def _sum_into(out: Tensor, sources: Sequence[Tensor]) -> None:
    wide = torch.promote_types(out.dtype, torch.float32)
    if len(sources) == 2 and all(source.dtype is out.dtype and source.shape == out.shape for source in sources):
        torch.add(*sources, out=out.data)  # which adds 16-bit floats in float32, and rounds once
        return
    windows = [tensor.data.view(-1).split(WINDOW_BYTES // wide.itemsize) for tensor in (out, *sources)]
    for target, first, *rest in zip(*windows, strict=True):
        total = first.to(wide, copy=True)
        for source in rest:
            total += source
        target.copy_(total)


def fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    # Tensors of one length are hashed together, as the rows of a matrix: a model has few distinct lengths.
    by_length: dict[int, list[int]] = {}
    for position, tensor in enumerate(tensors):
        by_length.setdefault(tensor.nbytes, []).append(position)
    hashes: dict[int, Tensor] = {}
    for length, positions in by_length.items():
        rows = max(1, WINDOW_BYTES // max(8, length))
        for start in range(0, len(positions), rows):
            batch = positions[start : start + rows]
            hashes.update(zip(batch, _hash_rows([tensors[i] for i in batch], length).unbind(), strict=True))
    return torch.stack([hashes[position] for position in range(len(tensors))])


def take_rows(source: Tensor, index: Tensor) -> Tensor:
    return _bits(source)[index].view(source.dtype)


def place_rows(result: Tensor, source: Tensor, index: Tensor) -> None:
    _bits(result)[index] = _bits(source)


def _bits(tensor: Tensor) -> Tensor:
    """Indexing lacks kernels for some dtypes, such as uint16, but moving bits needs only the width."""
    return tensor.resolve_conj().resolve_neg().view(INTEGERS.get(tensor.itemsize, tensor.dtype))


def _hash_rows(tensors: Sequence[Tensor], length: int) -> Tensor:
    device = tensors[0].device
    totals = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    for start in range(0, length, WINDOW_BYTES):
        size = min(WINDOW_BYTES, length - start)
        width = -(-size // 8)
        words = torch.zeros(len(tensors), width, dtype=torch.int64, device=device)
        for row, tensor in enumerate(tensors):
            _bytes(words, row * width * 8, size).copy_(_bytes(tensor, start, size))
        words += torch.arange(start // 8, start // 8 + width, device=device).mul_(_signed(HASH_STEP))
        words += _signed(length * HASH_LENGTH)
        for shift, factor in zip((30, 27, 31), (*HASH_MIX, 1), strict=True):
            words ^= (words >> shift).bitwise_and_((1 << 64 - shift) - 1)  # torch's shift copies the sign bit
            words *= _signed(factor)
        totals += words.sum(1)
    return totals


def _signed(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


def _pairs(
    flat: Tensor, tensors: Sequence[Tensor], offsets: Sequence[int], layouts: Sequence[_Layout]
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Slots in `flat`, with the pieces for them."""
    for dtype, nbytes, cut, members in layouts:
        pieces = list(map(tensors.__getitem__, members))
        if dtype and cut:
            yield cut(_bytes(flat, 0, nbytes, dtype)), pieces
        else:
            raw = [_bytes(piece, 0, piece.nbytes) for piece in pieces]
            yield [_bytes(flat, offsets[member], len(piece)) for member, piece in zip(members, raw, strict=True)], raw


@functools.lru_cache(maxsize=1024)
def _layout(*columns: Any) -> tuple[list[_Layout], int]:
    """From `_METADATA`'s columns, the offsets and the flat tensor's start: the layouts, and the last piece's end."""
    *metadata, offsets, start = columns
    typed: dict[torch.dtype, list[int]] = {}
    ends: dict[torch.dtype, int] = {}
    raw, last = [], 0
    for member, (dtype, shape, contiguous, conj, neg, offset) in enumerate(zip(*metadata, offsets, strict=True)):
        end = offset + shape.numel() * dtype.itemsize
        last = max(last, end)
        in_place = contiguous and not (conj or neg) and dtype in _BATCHED and not (offset | start) % dtype.itemsize
        if end > offset and in_place and offset >= ends.get(dtype, 0):
            typed.setdefault(dtype, []).append(member)
            ends[dtype] = end
        elif end > offset:
            raw.append(member)
    layouts = [
        _Layout(dtype, ends[dtype], _torch.cutter([(metadata[1][i], offsets[i] // dtype.itemsize) for i in own]), own)
        for dtype, own in typed.items()
    ]
    return layouts + [_Layout(None, 0, None, raw)] * bool(raw), last


def _bytes(tensor: Tensor, start: int, size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Alias some of a tensor's memory. Unlike a view, this works for any layout and has its own version counter."""
    first = int(tensor.storage_offset()) * tensor.itemsize + start
    alias = torch.empty(0, dtype=dtype, device=tensor.device)
    return alias.set_(tensor.untyped_storage(), first // dtype.itemsize, (size // dtype.itemsize,), (1,))
