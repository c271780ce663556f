"""What users are told of outputs that cannot be joined as they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..findings import FindingLog
from ..tree import Path


def other_axis(pieces: Sequence[Tensor], rows: list[int], path: Path, dim: int) -> str:
    """The advice to join on an axis that does have the lanes' rows, if there is one."""
    for axis in range(pieces[0].ndim):
        if axis != dim and [piece.shape[axis] for piece in pieces] == rows:
            return f"If its batch is on axis {axis}, pass {path.entry(axis, 'out_dims')}. "
    return ""


def require_one_shape(terms: Sequence[Any], path: Path) -> None:
    if len({term.shape for term in terms}) > 1:
        raise ValueError(
            f'out_dims has "sum" for {path}, but its shapes in the lanes differ: {[list(t.shape) for t in terms]}. '
            "Give it one shape, as minlength does for bincount, or name its batch axis."
        )


def mismatch(path: Path, forms: Sequence[Any]) -> ValueError:
    return ValueError(
        f"{path} has another form in different lanes: {list(forms)}. Return the same structure from each. For a "
        f"list with one entry a sample, pass {path.entry('items', 'out_dims')}; for the first lane's value alone, "
        f"{path.entry(None, 'out_dims')}."
    )


def noting_joins(findings: FindingLog, from_bytes: int) -> Callable[[str, int], None]:
    def note(op: str, nbytes: int) -> None:
        if nbytes >= from_bytes:
            findings.note(
                "join",
                "Large outputs were joined on the output device, since {names} needed them whole.",
                "If an op works row by row, run it through dpfast.map_shards, or move it into forward.",
                names=[op],
            )

    return note
