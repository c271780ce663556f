"""An op's arguments by name, the tensors among them, and those that it writes to."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._torch.operators import schema_of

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
    listed = ((name, value if isinstance(value, (list, tuple)) else (value,)) for name, value in named.items())
    return [(name, tensor) for name, values in listed for tensor in values if isinstance(tensor, Tensor)]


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
