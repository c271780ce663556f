"""The ops that stay on the shards. Importing a module adds its rules to the table."""

from __future__ import annotations

from typing import Any

from ... import _torch
from ..table import RULES, Rule
from . import axiswise, elementwise, indexing, layers, losses, reductions, rows, writes  # noqa: F401


@_torch.cached_for_aten
def operator_rule(op: Any) -> Rule | None:
    """The rule for an ATen operator that is no view."""
    if op in RULES or not elementwise.is_elementwise(op):
        return RULES.get(op)
    written = [position for position, _ in _torch.written_arguments(op)]
    return writes.write if written == [0] else None if written else elementwise.elementwise
