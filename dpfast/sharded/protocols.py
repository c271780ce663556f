"""A torch function on a sharded tensor, above autograd: its rule if there is one, or else torch's own operators."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..links.transfer import gather_many
from . import reshaping, table
from .geometry import Placement
from .interrupts import interruptible
from .operators import caller, dispatch, replace_sharded, sharded_in
from .store import NO_SHARDS, Origin
from .tensor import ShardedTensor, assemble, fill, layout_of, placement, plain, spread, stand_in, unwrap, view_of


def _getters(names: str) -> set[Any]:
    return {getattr(Tensor, name).__get__ for name in names.split()}


# The commonest calls that read no values. Others are right too, by the longer way.
_METADATA = _getters("shape dtype device ndim requires_grad grad_fn is_cuda is_leaf layout") | {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_floating_point, Tensor.__len__, Tensor.__hash__)
}
# These run the user's hooks and recomputations, which must see `__torch_function__` as the forward pass did.
_ENGINE = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_OWN_METHODS = {Tensor.tolist, Tensor.numpy, Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__}
_ADDRESS_NAMES = """data_ptr const_data_ptr untyped_storage storage share_memory_ is_shared apply_ map_ map2_
    __dlpack__ __array__"""
_ADDRESSES = {getattr(Tensor, name) for name in _ADDRESS_NAMES.split() if hasattr(Tensor, name)} | {
    *(Tensor.data.__set__, Tensor.__cuda_array_interface__.__get__)  # type: ignore[attr-defined]
}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_ASSIGNMENTS = {"setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "imod"}


def function(_: type, func: Any, classes: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if func in _METADATA:
        with _torch.no_subclass_function():
            return func(*args, **kwargs)
    return (_engine if func in _ENGINE else _function)(func, classes, args, kwargs)


@interruptible
def _engine(func: Any, classes: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for seed in sharded_in([kwargs.get(name) for name in ("gradient", "grad_tensors", "grad_outputs")], {}):
        with seed._store.lock, _torch.no_subclass_function(), _torch.like_inference(seed), _torch.no_dispatch():
            if not seed._filled:  # a tensor from the forward pass is about to serve as a gradient
                seed.data = view_of(seed._store, layout_of(seed), is_gradient=True)
    return _torch.redispatch(func, classes, args, kwargs)


@_torch.never_compiled
@interruptible
def _function(func: Any, classes: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    op = _name(func)
    if func in _OWN_METHODS:
        return getattr(args[0], func.__name__)(*args[1:], **kwargs)
    if func is torch.nn.functional.l1_loss and "weight" not in kwargs:
        kwargs = kwargs | {"weight": _torch.l1_loss_weight()}
    ours = sharded_in(args, kwargs)
    # A plain tensor whose `__class__` was assigned sends us no operators, so its views could not be of this class.
    if relabelled := [t for t in ours if t._store is NO_SHARDS and not _torch.dispatches_to_python(t)]:
        for tensor in relabelled:
            tensor.__class__ = Tensor  # type: ignore[assignment]
        return func(*args, **kwargs)
    if ours and any(cls is not ShardedTensor and cls is not Tensor for cls in classes):
        args, kwargs = replace_sharded((args, kwargs), lambda tensor: stand_in(tensor, op))
        return func(*args, **kwargs)  # another subclass has its own rules, and knows only plain tensors
    with _torch.no_subclass_function():
        for tensor in ours:
            tensor._store.note_checkpoint()
            if func in _ADDRESSES or tensor._store.memory is not None:
                fill(tensor, op)
        outer, caller.op = caller.op, op
        try:
            with contextlib.suppress(table.DeclinedError):
                if func in reshaping.OUT_OF_PLACE:
                    return reshaping.reshape_in_place(table.Call(func, args, kwargs, op))
                # An operator's rule may record no graph, so it must wait until autograd has seen the call.
                if func in table.RULES and not hasattr(func, "overloadpacket") and _may_use_rule(ours, kwargs):
                    spelled = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
                    return table.RULES[func](table.Call(func, args, spelled, op))
            return _natively(func, args, kwargs, ours, op)
        finally:
            caller.op = outer


def _may_use_rule(ours: Sequence[ShardedTensor], kwargs: dict[str, Any]) -> bool:
    if kwargs.get("out") is not None or kwargs.get("inplace") or _torch.in_transform():
        return False
    # Autocast goes by the kind of device, and would treat shards on a GPU unlike an output on the CPU.
    kinds = {device.type for tensor in ours for device in (tensor.device, *tensor._store.placement.devices)}
    return len(kinds) == 1 or not any(map(torch.is_autocast_enabled, kinds))


def _natively(func: Any, args: Any, kwargs: Any, ours: Sequence[ShardedTensor], op: str) -> Any:
    """Let torch run the call, autograd and all. The operators under it come to `dispatch`."""
    if (op.endswith("_") or op in _ASSIGNMENTS) and args and placement(args[0]) and not _torch.in_transform():
        args, kwargs = table.replace_tensors((args, kwargs), _with_plain_gradient)
    try:
        result = func(*args, **kwargs)
    except RuntimeError as error:
        # A few of torch's own functions read an argument's memory directly, as tensor_split does its indices.
        if all(tensor._filled for tensor in ours) or not _torch.is_refusal(error):
            raise
        for tensor in ours:
            fill(tensor, op)
        result = func(*args, **kwargs)
    if isinstance(result, ShardedTensor) and result.requires_grad and all(result is not t for t in ours):
        where = placement(result)
        if where is not None and result.numel() < result._store.layout.numel and result.grad_fn is not None:
            result.grad_fn.register_prehook(functools.partial(_shard_gradient, where, result._store.origin))
    return result


def _shard_gradient(where: Placement, origin: Origin, grads: tuple[Tensor | None, ...]) -> tuple[Tensor] | None:
    """Scatter a slice's gradient while it is small: its node pads it to the full size of what was sliced."""
    grad = grads[0]
    if len(grads) > 1 or type(grad) is not Tensor or grad.layout != torch.strided or _torch.in_transform():
        return None
    (pieces,) = spread([(grad, where.dim)], where, origin.route, "backward")
    return (assemble(pieces, where.dim, origin),)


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


def _name(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", name)
    return name.strip("_") if name.startswith("__") else name


ShardedTensor.__torch_function__ = classmethod(function)  # type: ignore[assignment]
ShardedTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
