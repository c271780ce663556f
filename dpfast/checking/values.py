"""What a run gave, as tensors on the CPU, and how far two of those may lie apart."""

from __future__ import annotations

import numbers
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import sharded, tree
from ..devices import CPU
from ..links import Route, place
from ..tree import Kind, Node, Path

# Of the largest value. Another cut changes the order of sums and the choice of kernels; a wrong row changes far more.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
OUTPUT = Path("output")


class Tolerance:
    """The limits for a module that computes in these dtypes. The least precise one decides them."""

    def __init__(self, dtypes: Iterable[torch.dtype]) -> None:
        self._dtypes = _TOLERANCES.keys() & dtypes

    @classmethod
    def of_weights(cls, weights: Iterable[Tensor], home: torch.device) -> Tolerance:
        lowered = [torch.get_autocast_dtype(home.type)] if torch.is_autocast_enabled(home.type) else []
        return cls([*(weight.dtype for weight in weights), *lowered])

    def of(self, dtype: torch.dtype) -> float:
        if not (dtype.is_floating_point or dtype.is_complex):
            return 0.0
        return max(_TOLERANCES.get(own, 1e-1) for own in {dtype.to_real(), *self._dtypes})


def gap(got: Tensor, wanted: Tensor) -> float:
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    gaps = torch.where(same, 0, (wide(got) - wide(wanted)).abs().nan_to_num(float("inf")))
    return float(gaps.max()) if gaps.numel() else 0.0


def largest(tensor: Tensor) -> float:
    return float(wide(tensor).abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def on_cpu(tensor: Tensor) -> Tensor:
    """A dense copy, which later writes to `tensor` do not reach."""
    tensor = tensor.detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    tensor = tensor.to_padded_tensor(0.0) if tensor.is_nested else tensor
    return (tensor.clone() if tensor.device == CPU else place(tensor, CPU, Route())).to_dense()


def as_tensor(leaf: Any) -> Tensor | None:
    """Any leaf that can be compared. A string becomes a checksum."""
    if isinstance(leaf, (Tensor, PackedSequence)):
        return sharded.plain(leaf if isinstance(leaf, Tensor) else leaf.data)
    if isinstance(leaf, str):
        return torch.tensor(zlib.crc32(leaf.encode(errors="replace")), device=CPU)
    if isinstance(leaf, numbers.Integral) and abs(int(leaf)) < 2**63:
        return torch.tensor(int(leaf), device=CPU)
    if isinstance(leaf, numbers.Real):
        return torch.tensor(float(leaf), dtype=torch.float32 if abs(float(leaf)) < 1e38 else torch.float64, device=CPU)
    if type(leaf).__module__ == "numpy" and hasattr(leaf, "dtype"):
        if leaf.dtype.kind in "biufc":
            return torch.tensor(leaf.copy(), device=CPU)
        if leaf.dtype.kind == "U":
            return torch.tensor([as_tensor(str(text)) for text in leaf.flat], device=CPU).view(leaf.shape)
    return None


def named_outputs(output: Any, expected: Mapping[str, Tensor] | None, root: Path = OUTPUT) -> dict[str, Tensor]:
    """An output's leaves by name. Given the bare module's, one number a lane stands for their mean, sum or extreme."""
    named: dict[str, Tensor] = {}
    seen: set[Node] = set()

    def visit(value: Any, path: Path, is_entry: bool) -> None:
        wanted = expected.get(path.text) if expected else None
        is_number = wanted is not None and wanted.numel() == 1
        tensor = None if type(value) is Node else as_tensor(value)
        if type(value) is Node and is_number and not is_entry and value.kind is Kind.SEQUENCE:
            by_lane = [as_tensor(child) for child in value.children]
            tensor = torch.stack(by_lane) if all(own is not None and not own.ndim for own in by_lane) else None  # type: ignore[arg-type]
        if tensor is not None:
            is_by_lane = is_number and tensor.ndim and tensor.numel() == len(tensor) and tensor.shape != wanted.shape  # type: ignore[union-attr]
            named[path.text] = _nearest(tensor, wanted) if is_by_lane else tensor  # type: ignore[arg-type]
        elif type(value) is Node and value not in seen:
            seen.add(value)
            for key, child in zip(value.keys, value.children, strict=True):
                visit(child, value.path(path, key), type(value.source) is list)

    visit(tree.opened(output, "The output"), root, False)
    return named


def _nearest(by_lane: Tensor, wanted: Tensor) -> Tensor:
    """An extreme stands for them only if it is clearly meant: the entries of a mean may all be nearly equal."""

    def miss(choice: Tensor) -> float:
        return abs(choice.item() - wanted.item())

    best = min(wide(by_lane).mean(), by_lane.sum(), key=miss)
    if not by_lane.is_complex() and miss(best) > 1e-2 * abs(wanted.item()):
        extreme = min(by_lane.max(), by_lane.min(), key=miss)
        best = extreme if miss(extreme) < 1e-3 * miss(best) else best
    return best.reshape(wanted.shape)
