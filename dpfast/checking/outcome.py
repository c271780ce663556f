"""One run's outputs, gradients and state, and the first of them that differs from another run's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..findings import Finding
from .values import Tolerance, gap, largest, wide

_SUBJECTS = {
    "output": "{}",
    "state": "After the call, {}",
    "gradient": "The gradient of {}",
    "loss gradient": "The gradient that the script's loss gives {}",
}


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
        yield _compare("output", name, actual.outputs.get(name), wanted, largest(wanted), tolerance)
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
    greatest = max(map(largest, expected.values()), default=0.0)
    for name, wanted in expected.items():
        floor = max(1e-3, 3 * tolerance.of(wanted.dtype)) * greatest
        yield _compare(kind, name, actual.get(name), wanted, max(largest(wanted), floor), tolerance)


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _state_scale(name: str, wanted: Tensor, earlier: Tensor | None, expected: Outcome, tolerance: Tolerance) -> float:
    """The size of the update, since a slow average hides a wrong one in its value, but no less than rounding needs."""
    if earlier is None or earlier.shape != wanted.shape or not wanted.is_floating_point():
        return largest(wanted)
    beside = [own for other, own in expected.state.items() if _owner(other) == _owner(name) and own.is_floating_point()]
    rounding = 2 * torch.finfo(wanted.dtype).eps * largest(wanted) / tolerance.of(wanted.dtype)
    return max(largest(wide(wanted) - wide(earlier)), 1e-2 * max(map(largest, beside), default=0.0), rounding)


def _compare(
    kind: str, name: str, got: Tensor | None, wanted: Tensor, scale: float, tolerance: Tolerance
) -> Difference:
    subject = _SUBJECTS[kind].format(name)
    if got is None or got.shape != wanted.shape:
        found = "is missing" if got is None else f"has shape {list(got.shape)}"
        words = f"{subject} {found}, but on one device it has shape {list(wanted.shape)}."
        return Difference(kind, name, math.inf, words)
    size = gap(got, wanted) / max(scale, 1e-300)
    if size <= tolerance.of(wanted.dtype):
        return Difference(kind, name, size, None)
    measure = f" by {size:.2g} of its {'update' if kind == 'state' else 'largest value'}"
    is_measured = scale and (wanted.is_floating_point() or wanted.is_complex())
    return Difference(kind, name, size, f"{subject} differs from one device's{measure if is_measured else ''}.")
