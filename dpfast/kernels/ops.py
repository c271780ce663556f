"""The operations: what each promises, and the checks that all backends share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .backends import backend_for

_SINGLE = frozenset({torch.float16, torch.bfloat16, torch.float32})


def copy(targets: Sequence[Tensor], sources: Sequence[Tensor], *, overlap: bool = False) -> None:
    """Copy each source into its target. A pair has one shape and dtype, any strides, and no bytes in common."""
    if len(targets) != len(sources):
        raise ValueError(f"copy got {len(targets)} targets and {len(sources)} sources. Pass one source a target.")
    if targets:
        backend_for(targets[0].device).copy(targets, sources, overlap)


def pack(flat: Tensor, tensors: Sequence[Tensor], offsets: Sequence[int], *, overlap: bool = False) -> None:
    """Write each tensor's bytes, in memory order, into `flat` at its byte offset.

    For speed the tensors are taken on trust: they must be on `flat`'s device, non-overlapping and dense. The bytes
    are raw, so a lazy conjugate or negation is the caller's to resolve.
    """
    if _has_pieces(flat, tensors, offsets):
        backend_for(flat.device).pack(flat, tensors, offsets, overlap, False)


def unpack(flat: Tensor, tensors: Sequence[Tensor], offsets: Sequence[int], *, overlap: bool = False) -> None:
    """Fill each tensor with the bytes at its offset in `flat`: the reverse of `pack`, on the same terms."""
    if _has_pieces(flat, tensors, offsets):
        backend_for(flat.device).pack(flat, tensors, offsets, overlap, True)


def sum_into(out: Tensor, sources: Sequence[Tensor], *, overlap: bool = False) -> None:
    """Set `out` to the sum of `sources`, added in order in float32 (float64 for doubles) and rounded once.

    All are contiguous and of one length, and `out` may be among the sources. 16-bit and 32-bit floats may be mixed.
    """
    if not sources:
        raise ValueError("sum_into got no sources. Pass at least one.")
    if out.is_complex():
        out, sources = torch.view_as_real(out), [torch.view_as_real(source.resolve_conj()) for source in sources]
    dtypes = (torch.float64,) if out.dtype is torch.float64 else _SINGLE
    count, device = out.numel(), out.device
    for tensor in (out, *sources):
        if tensor.dtype not in dtypes:
            raise TypeError(
                f"sum_into cannot add {tensor.dtype} into {out.dtype}. "
                "Pass float64 throughout, or any mix of float16, bfloat16 and float32."
            )
        if tensor.numel() != count or tensor.device != device or not tensor.is_contiguous():
            raise ValueError(
                f"sum_into got a tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()} on "
                f"{tensor.device}. Pass contiguous tensors of {count} elements on {device}, like out."
            )
    if out.is_neg():
        raise ValueError("sum_into got an out that is a lazy negation. Pass a plain tensor.")
    if count:
        backend_for(device).sum_into(out, [source.resolve_neg() for source in sources], overlap)


def fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    """Hash each tensor's bytes, in memory order, to one int64. The tensors are taken on trust, as in `pack`.

    The hash depends on the bytes and their positions alone, so it can be compared across devices and backends.
    """
    if not tensors:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    return backend_for(tensors[0].device).fingerprint(tensors)


def refresh(targets: Sequence[Tensor], sources: Sequence[Tensor], target_hashes: Tensor, source_hashes: Tensor) -> None:
    """Copy the bytes of each source whose fingerprint differs from its target's. The device decides, not the host.

    Only the extension has it: ask `extension_for` first. The sources alone may lie on a peer whose memory is mapped.
    """
    if not len(targets) == len(sources) == len(target_hashes) == len(source_hashes):
        raise ValueError(f"refresh got {len(targets)} targets. Pass a source and two hashes for each.")
    backend_for(target_hashes.device).refresh(targets, sources, target_hashes, source_hashes)


def take_rows(source: Tensor, index: Tensor) -> Tensor:
    """Return `source[index]`. `index` is a vector of int64 on the same device, which names no row twice."""
    _require_index(source, index)
    return _Take.apply(source, index)


def place_rows(source: Tensor, index: Tensor, rows: int, fill: complex = 0) -> Tensor:
    """Return `rows` rows of `fill` in which `result[index] = source`. `index` is as for `take_rows`."""
    _require_index(source, index)
    if len(index) != len(source):
        raise ValueError(f"source has {len(source)} rows but index has {len(index)}. Pass one index a row.")
    return _Place.apply(source, index, rows, fill)


def _has_pieces(flat: Tensor, tensors: Sequence[Tensor], offsets: Sequence[int]) -> bool:
    if len(tensors) != len(offsets):
        raise ValueError(f"Got {len(tensors)} tensors and {len(offsets)} offsets. Pass one offset a tensor.")
    if not flat.is_contiguous():
        raise ValueError(f"flat has strides {flat.stride()}. Pass a contiguous tensor.")
    return bool(tensors)


def _require_index(source: Tensor, index: Tensor) -> None:
    if source.dim() == 0:
        raise ValueError("source is a 0-dim tensor, which has no rows. Pass a tensor with at least one axis.")
    if index.dtype != torch.int64 or index.dim() != 1 or index.device != source.device:
        raise ValueError(
            f"index is {index.dtype} {tuple(index.shape)} on {index.device}. Pass a vector of int64 on {source.device}."
        )


class _Take(torch.autograd.Function):
    """`take_rows`. It and `_Place` are each other's backward, so both are differentiable to any order."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.rows = len(source)
        return backend_for(source.device, rows=True).take_rows(source, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Place.apply(grad, *ctx.saved_tensors, ctx.rows, 0), None


class _Place(torch.autograd.Function):
    """`place_rows`."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor, rows: int, fill: complex) -> Tensor:
        ctx.save_for_backward(index)
        result = source.new_full((rows, *source.shape[1:]), fill)
        backend_for(source.device, rows=True).place_rows(result, source, index)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Take.apply(grad, *ctx.saved_tensors), None, None, None
