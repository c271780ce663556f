"""An ATen operator on a sharded tensor, below autograd: a view if it only relabels, or a rule, or else a join."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .. import _torch
from . import table
from .rules import operator_rule
from .tensor import ShardedTensor, alias, fill, layout_of, twin, view_of

aten = torch.ops.aten

_VALUE_FREE_NAMES = """new_empty new_empty_strided new_zeros new_ones new_full empty_like zeros_like ones_like full_like
    rand_like randn_like is_same_size"""
_VALUE_FREE = {getattr(aten, name) for name in _VALUE_FREE_NAMES.split()}
_UNDECLARED_VIEWS = _torch.operators("_unsafe_view.default")
_COMPLEX_VIEWS = (aten.view_as_real.default, aten.view_as_complex.default)


class _Caller(threading.local):
    """The function that the user called, to name in place of the operator under it."""

    op: str | None = None


caller = _Caller()


@_torch.never_compiled
def dispatch(_: type, func: Any, classes: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    op, kind, ours = caller.op or func.overloadpacket.__name__, _kind(func), sharded_in(args, kwargs)
    with _torch.no_subclass_function():
        if kind == "composite":
            return _torch.decompose(func, args, kwargs)
        if any(cls is not ShardedTensor for cls in classes):
            given = replace_sharded((args, kwargs), lambda tensor: alias(tensor, op))
            result = func(*given[0], **given[1])
            return args[0] if kind == "write" and result is given[0][0] else result
        if kind == "view" and ours[0] is args[0]:
            return _view(func, args, kwargs, ours, op)
        if kind in ("read", "write") and (rule := operator_rule(func)) is not None:
            with contextlib.suppress(table.DeclinedError), torch.no_grad():
                return rule(table.Call(func, args, kwargs, op))
        if func.overloadpacket in _VALUE_FREE:
            with _torch.no_dispatch():
                return func(*args, **kwargs)
        return _joined(func, args, kwargs, ours, op, copies_do=kind in ("read", "write"))


@_torch.cached_for_aten
def _kind(func: Any) -> Literal["composite", "view", "read", "write", "unknown"]:
    if _torch.is_composite(func):
        return "composite"
    # Other libraries' schemas may hide a write, as c10d's do, and `set_` keeps the memory that it is shown.
    if func.namespace != "aten" or torch.Tag.inplace_view in func.tags or func.overloadpacket is aten.set_:
        return "unknown"
    if _torch.written_arguments(func):
        return "write"
    return "view" if func.is_view or func in _UNDECLARED_VIEWS else "read"


def _view(func: Any, args: Any, kwargs: Any, ours: Sequence[ShardedTensor], op: str) -> Any:
    base = args[0]
    base._viewed |= func is not aten.detach.default
    if base._store.memory is None:
        with contextlib.suppress(table.DeclinedError):
            return _hollow_view(func, args, kwargs)
    result = _joined(func, args, kwargs, ours, op, copies_do=False)
    # The user's views stay of this class, for `reshaping.py`. So must `detach`'s, as torch expects in nn.Parameter(x).
    # Only those that the engine takes for itself are plain.
    if caller.op is None and _torch.backward_id() != -1 and func is not aten.detach.default:
        return result
    with _torch.like_inference(base):
        return table.replace_tensors(result, lambda view: twin(view, base._store))


def _hollow_view(func: Any, args: Any, kwargs: Any) -> Any:
    """Views read no memory, so torch can work out their strides from the hollow tensor."""
    base, store = args[0], args[0]._store
    with _torch.no_dispatch():
        result = base if func is aten.detach.default else func(*args, **kwargs)
    if func in _COMPLEX_VIEWS:
        store = store.reinterpreted(result.dtype)
        table.require(store is not None)
    for view in table.tensors_in([result]):
        table.require(view.dtype == store.dtype and view.layout == torch.strided)
        table.require(not view.is_conj() and not view.is_neg())
    with _torch.like_inference(base):
        return table.replace_tensors(result, lambda view: view_of(store, layout_of(view)))


def _joined(func: Any, args: Any, kwargs: Any, ours: Sequence[ShardedTensor], op: str, copies_do: bool) -> Any:
    """Run an operator on the output device. It reads a small view from a copy, and everything else is joined."""
    for position, name in _torch.written_arguments(func):
        for tensor in sharded_in([args[position] if position < len(args) else kwargs.get(name)], {}):
            fill(tensor, op)
    copies = {id(t): t._store.copy(layout_of(t), op) for t in ours if copies_do and not t._filled}
    usable: dict[int, Tensor] = {}
    for tensor in sorted(ours, key=lambda tensor: copies.get(id(tensor)) is not None):
        if (copy := copies.get(id(tensor))) is None or tensor._store.memory is not None:
            fill(tensor, op)
        else:
            usable[id(tensor)] = copy
    given = replace_sharded((args, kwargs), lambda tensor: usable.get(id(tensor), tensor)) if usable else (args, kwargs)
    with _torch.no_dispatch(), _torch.counting_writes(func):
        result = func(*given[0], **given[1])
    lent = set(map(_torch.storage_id, usable.values()))
    if lent and any(
        made.layout == torch.strided and _torch.storage_id(made) in lent for made in table.tensors_in([result])
    ):
        return _joined(func, args, kwargs, ours, op, copies_do=False)  # a view that its schema does not declare
    return result


def sharded_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[ShardedTensor]:
    return [tensor for tensor in table.tensors_in((*args, *kwargs.values())) if isinstance(tensor, ShardedTensor)]


def replace_sharded(value: Any, replace: Callable[[ShardedTensor], Tensor]) -> Any:
    return table.replace_tensors(value, lambda tensor: replace(tensor) if isinstance(tensor, ShardedTensor) else tensor)
