"""What one run gave, and how far it lies from another run's.

Outputs, gradients and state become tensors on the CPU, by name. Each gap is measured against that tensor's own scale,
and is rounding if it is within the limit of the least precise dtype that the module computes in.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import sharded, tree
from ..devices import CPU
from ..findings import Finding
from ..links import Route, place
from ..tree import Kind, Node, Path

# Of the largest value. Another cut changes the order of sums and the choice of kernels; a wrong row changes far more.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_SUBJECTS = {
    "output": "{}",
    "state": "After the call, {}",
    "gradient": "The gradient of {}",
    "loss gradient": "The gradient that the script's loss gives {}",
}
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


def _gap(got: Tensor, wanted: Tensor) -> float:
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    gaps = torch.where(same, 0, (wide(got) - wide(wanted)).abs().nan_to_num(float("inf")))
    return float(gaps.max()) if gaps.numel() else 0.0


def _largest(tensor: Tensor) -> float:
    return float(wide(tensor).abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def on_cpu(tensor: Tensor) -> Tensor:
    """A dense copy, which later writes to `tensor` do not reach."""
    tensor = tensor.detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    tensor = tensor.to_padded_tensor(0.0) if tensor.is_nested else tensor
    return (tensor.clone() if tensor.device == CPU else place(tensor, CPU, Route())).to_dense()


def _as_tensor(leaf: Any) -> Tensor | None:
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
            return torch.tensor([_as_tensor(str(text)) for text in leaf.flat], device=CPU).view(leaf.shape)
    return None


def named_outputs(output: Any, expected: Mapping[str, Tensor] | None, root: Path = OUTPUT) -> dict[str, Tensor]:
    """An output's leaves by name. Given the bare module's, one number a lane stands for their mean, sum or extreme."""
    named: dict[str, Tensor] = {}
    seen: set[Node] = set()

    def visit(value: Any, path: Path, is_entry: bool) -> None:
        wanted = expected.get(path.text) if expected else None
        is_number = wanted is not None and wanted.numel() == 1
        tensor = None if type(value) is Node else _as_tensor(value)
        if type(value) is Node and is_number and not is_entry and value.kind is Kind.SEQUENCE:
            by_lane = [_as_tensor(child) for child in value.children]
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


@dataclasses.dataclass
class Outcome:
    """All tensors are on the CPU, by name. `state` has those that the run changed, and `earlier` what they were."""

    outputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    gradients: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    state: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    earlier: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    scratch: set[str] = dataclasses.field(default_factory=set)
    numbers: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # the small outputs, as they were returned
    loss_gradients: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # from the caller's own loss
    warnings: list[Finding] = dataclasses.field(default_factory=list)
    ran_once: list[str] = dataclasses.field(default_factory=list)  # the reasons, with the user's line
    peak_bytes: int = 0  # of the fullest GPU, if that was measured
    error: str | None = None
    differences: list[Difference] | None = None  # from one device's, once they are known


class Difference(NamedTuple):
    """One tensor of two runs. `size` is their gap as a share of its scale; `words` is None if that is rounding."""

    kind: str  # "error", "output", "state", "gradient" or "loss gradient"
    name: str
    size: float
    words: str | None


def differences(actual: Outcome, expected: Outcome, tolerance: Tolerance) -> Iterator[Difference]:
    if actual.error is not None:
        yield Difference("error", "", math.inf, actual.error)
        return
    for name, wanted in expected.outputs.items():
        yield _compare("output", name, actual.outputs.get(name), wanted, _largest(wanted), tolerance)
    for name in sorted(actual.outputs.keys() - expected.outputs.keys()):
        yield Difference("output", name, math.inf, f"{name} is there, but not on one device.")
    for name in {**expected.state, **actual.state}:
        if name not in expected.scratch and (name in expected.state or name in actual.earlier):
            earlier = expected.earlier.get(name, actual.earlier.get(name))
            wanted = expected.state[name] if name in expected.state else actual.earlier[name]
            scale = _state_scale(name, wanted, earlier, expected, tolerance)
            yield _compare("state", name, actual.state.get(name, earlier), wanted, scale, tolerance)
    yield from _gradients("loss gradient", actual.loss_gradients, expected.loss_gradients, tolerance)
    yield from _gradients("gradient", actual.gradients, expected.gradients, tolerance)


def _gradients(
    kind: str, actual: dict[str, Tensor], expected: dict[str, Tensor], tolerance: Tolerance
) -> Iterator[Difference]:
    """One that is rounding noise in both, as a bias before BatchNorm has, is judged by the others' scale."""
    greatest = max(map(_largest, expected.values()), default=0.0)
    for name, wanted in expected.items():
        floor = max(1e-3, 3 * tolerance.of(wanted.dtype)) * greatest
        yield _compare(kind, name, actual.get(name), wanted, max(_largest(wanted), floor), tolerance)


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _state_scale(name: str, wanted: Tensor, earlier: Tensor | None, expected: Outcome, tolerance: Tolerance) -> float:
    """The size of the update, since a slow average hides a wrong one in its value, but no less than rounding needs."""
    if earlier is None or earlier.shape != wanted.shape or not wanted.is_floating_point():
        return _largest(wanted)
    beside = [own for other, own in expected.state.items() if _owner(other) == _owner(name) and own.is_floating_point()]
    rounding = 2 * torch.finfo(wanted.dtype).eps * _largest(wanted) / tolerance.of(wanted.dtype)
    return max(_largest(wide(wanted) - wide(earlier)), 1e-2 * max(map(_largest, beside), default=0.0), rounding)


def _compare(
    kind: str, name: str, got: Tensor | None, wanted: Tensor, scale: float, tolerance: Tolerance
) -> Difference:
    subject = _SUBJECTS[kind].format(name)
    if got is None or got.shape != wanted.shape:
        found = "is missing" if got is None else f"has shape {list(got.shape)}"
        words = f"{subject} {found}, but on one device it has shape {list(wanted.shape)}."
        return Difference(kind, name, math.inf, words)
    size = _gap(got, wanted) / max(scale, 1e-300)
    if size <= tolerance.of(wanted.dtype):
        return Difference(kind, name, size, None)
    measure = f" by {size:.2g} of its {'update' if kind == 'state' else 'largest value'}"
    is_measured = scale and (wanted.is_floating_point() or wanted.is_complex())
    return Difference(kind, name, size, f"{subject} differs from one device's{measure if is_measured else ''}.")
