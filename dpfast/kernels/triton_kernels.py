"""The Triton kernels. `triton_backend` launches them.

The batched ones read a table with a row for each piece, whose first column is the piece's first tile, and programs
stride over the tiles. Block sizes are fixed, because Triton's autotuner is not thread-safe.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from .. import forks
from . import shared

TILE = 1024  # units, elements or words that a program handles at once
WARPS = 8
WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}

_TILE = tl.constexpr(TILE)
_STEP, _LENGTH = tl.constexpr(shared.HASH_STEP), tl.constexpr(shared.HASH_LENGTH)
_MIX_A, _MIX_B = map(tl.constexpr, shared.HASH_MIX)
_lock = forks.lock()  # lanes launch from several threads; Triton's compile cache and interpreter expect one


def launch(kernel: Any, device: torch.device, tiles: int, overlap: bool, *arguments: object) -> None:
    with _lock, torch.cuda.device(device):
        kernel[(min(tiles, shared.block_budget(overlap)),)](*arguments, num_warps=WARPS)


@triton.jit
def _find(table: tl.tensor, count: tl.tensor, tile: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """The number of the last piece that starts at or before `tile`."""
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        started = tl.load(table + middle * COLUMNS) <= tile
        low = tl.where(started, middle, low)
        high = tl.where(started, high, middle)
    return low


@triton.jit(do_not_specialize=["count", "tiles"])
def copy(
    table: tl.tensor, count: tl.tensor, tiles: tl.tensor, RANK: tl.constexpr, WORD: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Rows: first tile, target, source, units, then each axis's size and two strides in bytes, the fastest first."""
    words = tl.arange(0, (WIDTH + 7) // 8)[None, :]  # a 16-byte unit is two words, which compile to one access
    tile = tl.program_id(0).to(tl.int64)
    while tile < tiles:
        row = table + _find(table, count, tile, 4 + 3 * RANK) * (4 + 3 * RANK)
        unit = (tile - tl.load(row)) * _TILE + tl.arange(0, _TILE)
        inside = (unit < tl.load(row + 3))[:, None]
        target, source = tl.load(row + 1), tl.load(row + 2)
        for axis in tl.static_range(RANK):
            position = unit
            if axis < RANK - 1:
                size = tl.load(row + 4 + 3 * axis)
                unit = unit // size
                position -= unit * size
            target += position * tl.load(row + 5 + 3 * axis)
            source += position * tl.load(row + 6 + 3 * axis)
        values = tl.load(tl.multiple_of(source.to(tl.pointer_type(WORD)), WIDTH)[:, None] + words, inside)
        tl.store(tl.multiple_of(target.to(tl.pointer_type(WORD)), WIDTH)[:, None] + words, values, inside)
        tile += tl.num_programs(0)


@triton.jit
def _pointer(address: tl.tensor, SCALAR: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    address = address.to(tl.int64)
    if SCALAR == 0:
        pointer = address.to(tl.pointer_type(tl.float16))
    elif SCALAR == 1:  # bfloat16 goes by its bits, which also serves GPUs that have no such type
        pointer = address.to(tl.pointer_type(tl.uint16))
    elif SCALAR == 2:
        pointer = address.to(tl.pointer_type(tl.float32))
    else:
        pointer = address.to(tl.pointer_type(tl.float64))
    return tl.multiple_of(pointer, ALIGNMENT)


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    value = tl.load(pointers, inside)
    if value.dtype == tl.uint16:
        value = (value.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif value.dtype == tl.float16:
        value = value.to(tl.float32)
    return value


@triton.jit
def _store(pointers: tl.tensor, value: tl.tensor, inside: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.uint16:  # round to the nearest bfloat16, ties to even
        bits = value.to(tl.uint32, bitcast=True)
        value = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    tl.store(pointers, value.to(pointers.dtype.element_ty), inside)


@triton.jit
def sum_sources(
    out: tl.tensor, sources: tl.tuple, count: tl.tensor, SCALARS: tl.constexpr, ALIGNMENT: tl.constexpr
) -> None:
    """`out` and `sources` are addresses. `SCALARS` has two bits for the dtype of each, those of `out` lowest."""
    start = tl.program_id(0).to(tl.int64) * _TILE
    while start < count:
        at = start + tl.arange(0, _TILE)
        total = _load(_pointer(sources[0], (SCALARS >> 2) & 3, ALIGNMENT) + at, at < count)
        for i in tl.static_range(1, len(sources)):
            total += _load(_pointer(sources[i], (SCALARS >> (2 * i + 2)) & 3, ALIGNMENT) + at, at < count)
        _store(_pointer(out, SCALARS & 3, ALIGNMENT) + at, total, at < count)
        start += tl.num_programs(0) * _TILE


@triton.jit(do_not_specialize=["count", "tiles"])
def fingerprint(table: tl.tensor, count: tl.tensor, tiles: tl.tensor, out: tl.tensor) -> None:
    """Rows: first tile, address, length in bytes. `out` starts as zeros."""
    tile = tl.program_id(0).to(tl.int64)
    while tile < tiles:
        piece = _find(table, count, tile, 3)
        address, length = tl.load(table + 3 * piece + 1), tl.load(table + 3 * piece + 2)
        first = (tile - tl.load(table + 3 * piece)) * _TILE
        at = first + tl.arange(0, _TILE)
        if (address % 8 == 0) & ((length % 8 == 0) | (8 * (first + _TILE) <= length)):
            x = tl.load(address.to(tl.pointer_type(tl.uint64)) + at, 8 * at < length)
        else:
            x = tl.zeros([_TILE], tl.uint64)
            for i in tl.static_range(8):
                byte = tl.load(address.to(tl.pointer_type(tl.uint8)) + 8 * at + i, 8 * at + i < length, other=0)
                x |= byte.to(tl.uint64) << (8 * i)
        x += at.to(tl.uint64) * _STEP + length.to(tl.uint64) * _LENGTH
        x = (x ^ (x >> 30)) * _MIX_A
        x = (x ^ (x >> 27)) * _MIX_B
        x = (x ^ (x >> 31)).to(tl.int64, bitcast=True)
        tl.atomic_add(out + piece, tl.sum(tl.where(8 * at < length, x, 0)), sem="relaxed")
        tile += tl.num_programs(0)


@triton.jit(debug=True, do_not_specialize=["count", "rows"])  # without debug, Triton drops the assertion
def move_rows(
    dense: tl.tensor,
    indexed: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    PLACE: tl.constexpr,
) -> None:
    """Move `count` words between `dense[i]` and `indexed[index[i]]`, whose `rows` rows have `width` words each."""
    start = tl.program_id(0).to(tl.int64) * _TILE
    while start < count:
        at = start + tl.arange(0, _TILE)
        row = tl.load(index + at // width, at < count, other=0)
        row = tl.where(row < 0, row + rows, row)
        valid = (row >= 0) & (row < rows)
        tl.device_assert(valid, "index out of range")
        there, inside = indexed + row * width + at % width, (at < count) & valid
        if PLACE:
            tl.store(there, tl.load(dense + at, inside), inside)
        else:
            tl.store(dense + at, tl.load(there, inside), inside)
        start += tl.num_programs(0).to(tl.int64) * _TILE
