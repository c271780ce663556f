"""What the backends agree on: the constants of the hash, the block budget, and which pieces are valid."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import _torch

# A fingerprint is the sum, modulo 2**64, of mix(word[i] + i * HASH_STEP + length * HASH_LENGTH) over the tensor's
# little-endian 8-byte words, the last padded with zeros. `mix` is SplitMix64's finaliser: a bijection, so a change
# within one word always shows, and non-linear, so changes in several do not cancel. A sum can be taken in any order.
# csrc/fingerprint.cu has the same numbers.
HASH_STEP = 0x9E3779B97F4A7C15
HASH_LENGTH = 0xD1B54A32D192ED03
HASH_MIX = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by width
SCALARS = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}  # as Scalar in csrc/kernels.h


def block_budget(overlap: bool) -> int:
    """The most blocks in a launch: a few beside the model's kernels, else enough to fill the largest GPU."""
    return 32 if overlap else 2048


def widest(bits: int) -> int:
    """The widest access, up to 16 bytes, that divides `bits`."""
    bits |= 16
    return bits & -bits


def few_sources(out: Tensor, sources: Sequence[Tensor], limit: int) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
    """Split a sum into sums of at most `limit` sources, joined by a wide partial sum, so it is still rounded once."""
    if len(sources) > limit:
        partial = torch.empty_like(out, dtype=torch.promote_types(out.dtype, torch.float32))
        while len(sources) > limit:
            yield partial, sources[:limit]
            sources = [partial, *sources[limit:]]
    yield out, sources


def copy_lazy_pairs(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Let torch copy the pairs whose values are not their bytes, and return the rest, which a kernel can move."""
    tensors = (*targets, *sources)
    if not any(map(Tensor.is_conj, tensors)) and not any(map(Tensor.is_neg, tensors)):
        return targets, sources
    require_alike(targets, sources)
    plain_targets, plain_sources = [], []
    for target, source in zip(targets, sources, strict=True):
        if target.is_conj() == source.is_conj() and target.is_neg() == source.is_neg():
            plain_targets.append(target)
            plain_sources.append(source)
        else:
            with _torch.inference_mode():
                target.data.copy_(source)
    return plain_targets, plain_sources


def require_alike(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    device = targets[0].device
    for position, (target, source) in enumerate(zip(targets, sources, strict=True)):
        if target.shape != source.shape or target.dtype != source.dtype or not target.device == source.device == device:
            raise ValueError(
                f"targets[{position}] is {_summary(target)} but sources[{position}] is {_summary(source)}. "
                f"Pass pairs of one shape and dtype, all on {device}."
            )


def require_inside(flat: Tensor, tensors: Sequence[Tensor], offsets: Sequence[int]) -> None:
    capacity = flat.nbytes
    for position, (tensor, offset) in enumerate(zip(tensors, offsets, strict=True)):
        if not 0 <= offset <= capacity - tensor.nbytes:
            raise ValueError(
                f"tensors[{position}] has {tensor.nbytes} bytes, which do not fit at offset {offset} "
                f"of flat's {capacity}. Pass a larger flat."
            )


def _summary(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
