"""The rules by the names of their ops, and the checks that hold for all of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._torch.operators import schema_of
from .arguments import name_of, operands, written
from .layout import Call, Cut, Layout, MixesRows, Rule

RULES: dict[str, Rule] = {}  # a name stands for all overloads, in place or not, unless it is `name.overload`
POINTWISE = "pointwise"  # the entry for all ops that torch tags so


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the ops with these names."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


@functools.cache
def entry_of(op: Any) -> str | None:
    """The op's key in `RULES`."""
    if op.namespace != "aten" or (schema := schema_of(op)).has_out:  # an `out` may be resized
        return None
    name = name_of(op)
    if found := next((key for key in (f"{name}.{schema.overload}", name) if key in RULES), None):
        return found
    twin = getattr(getattr(torch.ops.aten, name, None), schema.overload, op)  # in-place forms often lack the tag
    tags = {*op.tags, *twin.tags}
    return POINTWISE if torch.Tag.pointwise in tags and torch.Tag.data_dependent_output not in tags else None


def find(
    op: Any, named: Mapping[str, Any], cut_of: Callable[[Tensor], Cut | None], rows: int, *, addends: bool = False
) -> Layout | None:
    """How to run a call shard by shard, or None if it may mix rows. No tensor's values are read.

    Args:
        named: The arguments, from `bind`.
        cut_of: Gives an operand's cut, or None if it has no rows.
        rows: How many rows the operands have: those of one shard, or of the whole batch.
        addends: Whether the caller heeds `Layout.addend`, with which rows can be added into a table.
    """
    if (entry := entry_of(op)) is None:
        return None
    given = operands(named)
    if any(tensor.layout != torch.strided or tensor.is_nested for _, tensor in given):
        return None
    for position, (role, lead) in enumerate(given):
        if (cut := cut_of(lead)) is None:
            continue
        call = Call(name_of(op), named, given, position, role, lead, cut.axis, cut.outer, rows, cut_of)
        try:
            layout = RULES[entry](call)
            if _fits(layout, call, "self" in written(op)) and (addends or layout.addend is None):
                return layout
        except (MixesRows, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            continue  # of bad arguments, torch's own error says more
    return None


def _fits(layout: Layout, call: Call, in_place: bool) -> bool:
    """Whether the lead stays as it is, the others can be cut as the rule wants, and written rows have a place."""
    if call.length == 0 or layout.operands[call.position] != (call.axis, call.outer):
        return False
    if in_place and layout.operands[0] is None and layout.addend != 0:
        return False
    return all(
        cut is None or (0 <= cut.axis < tensor.ndim and tensor.shape[cut.axis] % (cut.outer * call.rows) == 0)
        for cut, (_, tensor) in zip(layout.operands, call.operands, strict=True)
    )
