"""The rules by the names of their ops, and the checks that hold for all of them.

One rule serves many ops and overloads, since it reads their arguments by the names that the schemas give them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import schema_of
from .layout import Call, Cut, Layout, MixesRows, Rule

RULES: dict[str, Rule] = {}  # a name stands for all overloads, in place or not, unless it is `name.overload`
POINTWISE = "pointwise"  # the entry for all ops that torch tags so

# These update their running statistics, though their schemas do not say so.
_KEEP_STATISTICS = frozenset(
    """batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm _batch_norm_impl_index instance_norm
    batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts""".split()  # noqa: SIM905
)


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All arguments by name, in the schema's order. A default dtype or memory format is the schema's number for it."""
    defaults = schema_of(op).defaults
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def operands(named: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    """The tensors in order. Those of a list all have its name."""
    return [
        (name, tensor)
        for name, value in named.items()
        for tensor in (value if isinstance(value, (list, tuple)) else (value,))
        if isinstance(tensor, Tensor)
    ]


def filled(values: Iterable[Any], tensors: Iterator[Tensor]) -> list[Any]:
    """The same arguments, with other tensors."""
    return [
        next(tensors)
        if isinstance(value, Tensor)
        else filled(value, tensors)
        if type(value) in (list, tuple)
        else value
        for value in values
    ]


def is_random(op: Any, named: Mapping[str, Any]) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and named.get("dropout_p", 1) != 0


def written(op: Any) -> tuple[str, ...]:
    """The arguments that the schema declares as written."""
    return schema_of(op).written


def hidden_writes(op: Any, named: Mapping[str, Any]) -> tuple[str, ...]:
    """The arguments that this call writes to, though the schema does not declare it."""
    name = name_of(op) if op.namespace == "aten" else ""
    names: tuple[str, ...] = ()
    if name in _KEEP_STATISTICS and named.get("training", named.get("use_input_stats", True)):
        names = ("running_mean", "running_var")
    elif name == "_cudnn_rnn" and named["train"] and named["dropout"]:
        names = ("dropout_state",)
    return tuple(name for name in names if named[name] is not None)


@functools.cache
def name_of(op: Any) -> str:
    """The name that all overloads share, without the underscore of an in-place form."""
    name: str = op.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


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


def is_elementwise(op: Any) -> bool:
    return RULES.get(entry_of(op) or "") is RULES[POINTWISE]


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
