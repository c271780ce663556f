"""An ATen operator on a sharded tensor: a view if it only relabels, or beside the shards, or else after a join.

An operator of a torch function comes to `record` first, above autograd. Views, writes and joins go on through autograd
to `dispatch`, as do the operators that backward and C++ call.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .. import _torch
from ..links.transfer import gather_many
from ..rules import MixesRows, require
from . import execution
from .execution import Operation, Stage
from .overrides import OPERATORS
from .tensor import ShardedTensor, alias, fill, layout_of, placement, plain, twin, unwrap, view_of

aten = torch.ops.aten

_VALUE_FREE_NAMES = """new_empty new_empty_strided new_zeros new_ones new_full empty_like zeros_like ones_like full_like
    rand_like randn_like is_same_size"""
_VALUE_FREE = {getattr(aten, name) for name in _VALUE_FREE_NAMES.split()}
_UNDECLARED_VIEWS = _torch.aten_operators("_unsafe_view.default")
_RESHAPES = _torch.aten_operators(
    "t_.default transpose_.default squeeze_.default squeeze_.dim squeeze_.dims unsqueeze_.default"
)
_COMPLEX_VIEWS = (aten.view_as_real.default, aten.view_as_complex.default)


class _Caller(threading.local):
    """The function that the user called, to name in place of the operator under it."""

    op: str | None = None


caller = _Caller()


def record(func: Any, args: Any, kwargs: Any, is_step: bool) -> Any:
    """Let autograd record an operator on each shard if that can be done, and else on the whole."""
    kind = _kind(func)
    is_fused = kind == "composite" and func.namespace == "aten" and not func.is_view  # or it would be in steps by now
    if kind == "read" or is_fused or func in OPERATORS:
        try:
            operation = Operation(func, args, kwargs, caller.op or "", Stage.STEP if is_step else Stage.CALLED)
            return OPERATORS.get(func, execution.run)(operation)
        except MixesRows:
            pass
    elif kind == "write" and isinstance(args[0], ShardedTensor) and not args[0]._filled:
        args, kwargs = replace_tensors((args, kwargs), _with_plain_gradient)
    return func(*args, **kwargs)


@_torch.never_compiled
def dispatch(_: type, func: Any, classes: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    op, kind, ours = caller.op or func.overloadpacket.__name__, _kind(func), sharded_in(args, kwargs)
    with _torch.no_subclass_function():
        if kind == "composite":
            return _torch.decompose(func, args, kwargs)
        if set(classes) - {ShardedTensor}:
            given = replace_sharded((args, kwargs), lambda tensor: alias(tensor, op))
            result = func(*given[0], **given[1])
            return args[0] if kind == "write" and result is given[0][0] else result
        if kind == "view" and ours[0] is args[0]:
            return _view(func, args, kwargs, ours, op)
        if kind in ("read", "write"):
            with contextlib.suppress(MixesRows), torch.no_grad():
                return OPERATORS.get(func, execution.run)(Operation(func, args, kwargs, op, Stage.BELOW))
        if func.overloadpacket in _VALUE_FREE or func in _RESHAPES:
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
        with contextlib.suppress(MixesRows):
            return _hollow_view(func, args, kwargs)
    result = _joined(func, args, kwargs, ours, op, copies_do=False)
    # The user's views stay of this class, for `t_` and its like. So must `detach`'s, as torch expects in
    # nn.Parameter(x). Only those that the engine takes for itself are plain.
    if caller.op is None and _torch.backward_id() != -1 and func is not aten.detach.default:
        return result
    with _torch.like_inference(base):
        return replace_tensors(result, lambda view: twin(view, base._store))


def _hollow_view(func: Any, args: Any, kwargs: Any) -> Any:
    """Views read no memory, so torch can work out their strides from the hollow tensor."""
    base, store = args[0], args[0]._store
    with _torch.no_dispatch():
        result = base if func is aten.detach.default else func(*args, **kwargs)
    if func in _COMPLEX_VIEWS:
        store = store.reinterpreted(result.dtype)
        require(store is not None)
    for view in tensors_in([result]):
        require(view.dtype == store.dtype and view.layout == torch.strided)
        require(not view.is_conj() and not view.is_neg())
    with _torch.like_inference(base):
        return replace_tensors(result, lambda view: view_of(store, layout_of(view)))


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
    if lent and any(made.layout == torch.strided and _torch.storage_id(made) in lent for made in tensors_in([result])):
        return _joined(func, args, kwargs, ours, op, copies_do=False)  # a view that its schema does not declare
    return result


def sharded_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[ShardedTensor]:
    return [tensor for tensor in tensors_in((*args, *kwargs.values())) if isinstance(tensor, ShardedTensor)]


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def replace_tensors(value: Any, replace: Callable[[Tensor], Any]) -> Any:
    """`tree_map_only` for an op's arguments or results, in a fraction of its time."""
    if isinstance(value, Tensor):
        return replace(value)
    if isinstance(value, (list, tuple)) and type(value) is not torch.Size:
        items = [replace_tensors(item, replace) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if type(value) is dict:
        return {key: replace_tensors(item, replace) for key, item in value.items()}
    return value


def replace_sharded(value: Any, replace: Callable[[ShardedTensor], Tensor]) -> Any:
    return replace_tensors(value, lambda tensor: replace(tensor) if isinstance(tensor, ShardedTensor) else tensor)


def _with_plain_gradient(operand: Tensor) -> Tensor:
    tracked = operand.requires_grad and torch.is_grad_enabled() and operand.layout == torch.strided
    return _PlainGradient.apply(operand) if tracked and not isinstance(operand, ShardedTensor) else operand


class _PlainGradient(torch.autograd.Function):
    """An identity for the plain operand of a write, to which torch would hand a sharded gradient."""

    @staticmethod
    def forward(ctx: Any, operand: Tensor) -> Tensor:
        return operand.view_as(operand)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Tensor:
        if (where := placement(grad)) is None:
            return plain(grad, "backward")
        # Not a join, since the tensor that was written to may have been given this very gradient.
        return gather_many([unwrap(grad)], [where.dim], grad.device, grad._store.origin.route)[0]
