"""What torch knows of an operator: its schema, which tells its arguments apart, and its kernels."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from .fallback import splitting

__all__ = [
    "aten_operators", "cached_for_aten", "count_results", "counting_writes", "decompose", "has_kernel", "is_composite",
    "schema_of", "written_arguments",
]  # fmt: skip

_R = TypeVar("_R")
_C: Any = torch._C

splitting.need(
    "redispatching",
    "torch._C.DispatchKey",
    "torch._C._DisableTorchDispatch",
    "torch._C._dispatch_has_kernel",
    "torch._ops.OpOverload.has_kernel_for_dispatch_key",
    probe=lambda: callable(torch.ops.aten.t.default._op_dk),
)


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


splitting.need(
    "schemas", "torch._C.FunctionSchema", probe=lambda: schema_of(torch.ops.aten.add_.Tensor).written == ("self",)
)


def count_results(op: Any) -> int:
    return len(op._schema.returns)


def aten_operators(names: str) -> list[Any]:
    """Those ATen operators that this release has, given as `name.overload`."""
    pairs = (name.split(".") for name in names.split())
    found = (getattr(getattr(torch.ops.aten, name, None), overload, None) for name, overload in pairs)
    return [op for op in found if op is not None]


def cached_for_aten(function: Callable[[Any], _R]) -> Callable[[Any], _R]:
    """`functools.cache` for a function of an operator, which keeps no user's operator, or its kernels, alive."""
    cached = functools.cache(function)

    @functools.wraps(function)
    def call(op: Any) -> _R:
        return cached(op) if op.namespace == "aten" else function(op)

    return call


@cached_for_aten
def is_composite(op: Any) -> bool:
    """Whether an operator is written in terms of others. Only inference mode lets these reach a subclass."""
    if not _C._dispatch_has_kernel(op.name()):  # only TorchScript knows it, as with `sym_size`
        return False
    has = op.has_kernel_for_dispatch_key
    return has(_C.DispatchKey.CompositeImplicitAutograd) and not has(_C.DispatchKey.CPU)


def decompose(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def has_kernel(op: Any, device: torch.device) -> bool:
    return _C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), device.type.upper())


def written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(i, argument.name) for i, argument in arguments if argument.alias_info and argument.alias_info.is_write]


def counting_writes(op: Any) -> contextlib.AbstractContextManager[None]:
    """From `__torch_dispatch__`: let the writes of `op` reach the version counters, as they do with plain tensors.

    An operator that returns nothing, such as `_foreach_add_`, may leave that to those which it calls.
    """
    key = _C.DispatchKey.ADInplaceOrView
    if op._schema.returns or op.has_kernel_for_dispatch_key(key):
        return contextlib.nullcontext()
    return _C._SetExcludeDispatchKeyGuard(key, False)
