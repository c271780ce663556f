"""The schemas of operators, which a dispatch mode needs to tell their arguments apart."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from .fallback import ONE_DEVICE, Feature


class Schema(NamedTuple):
    defaults: dict[str, Any]  # of all arguments, in order, with None for those that have none
    written: tuple[str, ...]
    has_out: bool
    overload: str


@functools.cache
def schema_of(op: Any) -> Schema:
    arguments = op._schema.arguments
    written = [argument for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    return Schema(
        {argument.name: argument.default_value for argument in arguments},
        tuple(argument.name for argument in written),
        any(argument.kwarg_only for argument in written),
        op._schema.overload_name or "default",
    )


schemas = Feature(
    "schemas",
    "torch._C.FunctionSchema",
    without=ONE_DEVICE,
    probe=lambda: schema_of(torch.ops.aten.add_.Tensor).written == ("self",),
)
